"""Any value has a text, which is all that the rules and the vocabulary see of it."""

import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prectr.pipeline.data.sql import LIST_MARK
from prectr.pipeline.errors import UserError, quoted

MAX_CELL_BYTES = 1 << 18
_SPACES = " \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
"""These are Unicode's space separators, which SQL's trim takes off too."""
_LARGEST_WHOLE = 1e30


def same_name(name: str) -> str:
    """Return the form in which column names are compared."""
    return name.strip().casefold()


def find(names: Sequence[str], name: str, place: str) -> int | None:
    found = [i for i, other in enumerate(names) if same_name(other) == same_name(name)]
    if len(found) > 1:
        raise UserError(f"{place}: two columns are named {quoted(name)}. Rename one.")
    return found[0] if found else None


def lacks(names: Sequence[str], name: str, place: str, what: str = "column") -> UserError:
    shown = ", ".join(map(quoted, names[:30])) + ", ..." * (len(names) > 30)
    return UserError(f"{place} has no {what} {quoted(name)}. Its columns are {shown}.")


def sql_text(value: str, kind: str) -> str:
    """Return SQL for the text of a value of this SQL type."""
    if kind.endswith("]"):
        each = sql_text("x", kind[: kind.rindex("[")])
        return f"{LIST_MARK} || array_to_string([{each} FOR x IN {value}], {LIST_MARK})"
    if kind in ("FLOAT", "DOUBLE") or kind.startswith("DECIMAL"):
        # An integer column with gaps is often stored as floats. 1e16 must read as its digits.
        return (
            f"CASE WHEN isnan({value}) THEN NULL"
            f" WHEN {value} = trunc({value}) AND abs({value}) < {_LARGEST_WHOLE}"
            f" THEN {value}::HUGEINT::VARCHAR ELSE {value}::VARCHAR END"
        )
    return f"{value}::VARCHAR"


def python_text(value: object) -> str | None:
    """Return the text of a Python or NumPy value."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list | tuple | set | frozenset | np.ndarray):
        return "\x1f" + "\x1f".join(filter(None, map(python_text, value)))
    if isinstance(value, float | np.floating | Decimal):
        if math.isnan(value):
            return None
        if abs(float(value)) < _LARGEST_WHOLE and value == int(value):
            return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    text = str(value)
    return None if text in ("NaT", "<NA>") else text


def as_dictionary(text: pa.Array | pa.ChunkedArray, name: str, place: str) -> pa.DictionaryArray:
    """An empty cell is a null. Only distinct values are trimmed, after which two may be equal."""
    cells = text.dictionary_encode(null_encoding="encode")
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    values = pc.utf8_trim(cells.dictionary, _SPACES)
    lengths = pc.binary_length(values)
    bounds = pc.min_max(lengths).as_py()
    if (bounds["max"] or 0) > MAX_CELL_BYTES:
        raise UserError(
            f"{place}: column {quoted(name)} has a cell of {bounds['max']:,} bytes. The limit is"
            f" {MAX_CELL_BYTES:,}."
        )
    if bounds["min"] == 0:
        values = pc.if_else(pc.equal(lengths, 0), None, values)
    return pa.DictionaryArray.from_arrays(cells.indices, values, safe=False)
