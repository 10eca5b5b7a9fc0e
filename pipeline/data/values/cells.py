"""A cell is a value's trimmed text, or None. This module makes the cells of a named column."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from types import NoneType
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from prectr.pipeline.data.values.arrays import TEXT, distinct_texts, values_of
from prectr.pipeline.data.values.text import text_of
from prectr.pipeline.errors import UserError, quoted

Cells: TypeAlias = list[str | None] | pa.DictionaryArray
"""A few cells are a list. Many are a dictionary, so that only distinct ones need to be read."""

FEW_ROWS = 128
"""Up to so many rows, Python is quicker than calls to Arrow."""
MAX_CELL_BYTES = 1 << 18
SPACES = " \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
"""Unicode's space separators, which are trimmed from a cell."""
_ARROW_TYPES = {
    frozenset([int]): pa.int64(),
    frozenset([str]): TEXT,
    frozenset([float]): pa.float64(),
    frozenset([float, int]): pa.float64(),
}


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


def cells_of(values: Any, name: str, place: str) -> Cells:
    """Return the cells of a list of Python values, or of an Arrow array."""
    try:
        if len(values) > FEW_ROWS:
            return as_dictionary(_as_array(values), name, place)
        cells = []
        for value in values if isinstance(values, list) else values_of(values):
            cell = (text_of(value) or "").strip(SPACES)
            if (size := len(cell.encode())) > MAX_CELL_BYTES:
                raise _too_long(size, name, place)
            cells.append(cell or None)
    except (ValueError, RecursionError, NotImplementedError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"{place}: column {quoted(name)} has a value that cannot be written as text: {cause}."
        ) from error
    return cells


def _as_array(values: Any) -> pa.Array:
    """Return Python's values in their type, if they have one that Arrow holds exactly."""
    if not isinstance(values, list):
        return values
    kinds = set(map(type, values)) - {NoneType}
    if is_listed := kinds == {list}:
        kinds = set(map(type, chain.from_iterable(filter(None, values)))) - {NoneType}
    if kind := _ARROW_TYPES.get(frozenset(kinds)):
        with suppress(pa.ArrowException, OverflowError):  # An integer would lose digits.
            return pa.array(values, pa.large_list(kind) if is_listed else kind)
    return pa.array(list(map(text_of, values)), TEXT)


def as_dictionary(values: pa.Array | pa.ChunkedArray, name: str, place: str) -> pa.DictionaryArray:
    """Return the cells of an array. Its distinct values are trimmed, so two may become equal."""
    indices, texts = distinct_texts(values)
    cells = pc.utf8_trim(texts, SPACES)
    lengths = pc.binary_length(cells)
    bounds = pc.min_max(lengths).as_py()
    if (bounds["max"] or 0) > MAX_CELL_BYTES:
        raise _too_long(bounds["max"], name, place)
    if bounds["min"] == 0:
        cells = pc.if_else(pc.equal(lengths, 0), None, cells)
    return pa.DictionaryArray.from_arrays(indices, cells, safe=False)


def _too_long(size: int, name: str, place: str) -> UserError:
    return UserError(
        f"{place}: column {quoted(name)} has a cell of {size:,} bytes. The limit is"
        f" {MAX_CELL_BYTES:,}."
    )
