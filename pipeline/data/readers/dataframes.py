"""The reader of rows in memory: an Arrow table, a pandas frame or a list of dicts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from operator import length_hint
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from prectr.pipeline.data.readers import files
from prectr.pipeline.data.values.arrays import TEXT, texts_of
from prectr.pipeline.data.values.cells import cells_of, find, lacks, same_name, stays_typed
from prectr.pipeline.errors import UserError

PLACE = "rows"
_CHUNK_ROWS = 1 << 16
_PROBED_ROWS = 16

Values: TypeAlias = list[Any] | pa.Array | pa.ChunkedArray
"""A column's values are Python's, or else typed as in a file."""


def names_of(rows: Any) -> list[str]:
    """Return the names of the columns, or refuse what holds no rows."""
    if _are_dicts(rows):
        return list({same_name(str(key)): str(key) for key in _keys(rows)}.values())
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return list(rows.column_names)
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        return list(map(str, rows.columns))
    kind = type(rows).__name__
    raise UserError(
        f"Rows must be an Arrow table, a pandas frame or a list of dicts, not this {kind}."
    )


def chunks(rows: Any, names: tuple[str, ...]) -> Iterator[list[Values]]:
    """Yield the named columns' values. A key that only some dicts lack is a missing value."""
    if _are_dicts(rows):
        keys = tuple(_keys(rows))
        if not rows:
            return
        if (wanted := _keys_of(keys, names)) is None:
            rows, wanted = _with_one_spelling(rows, names), tuple(map(same_name, names))
        for start in range(0, len(rows), step := _chunk_rows(rows)):
            part = rows[start : start + step]
            yield list(map(list, zip(*(map(row.get, wanted) for row in part), strict=True)))
        return
    present = tuple(names_of(rows))
    for start in range(0, len(rows), step := _chunk_rows(rows)):
        stop, places = start + step, _places(present, names)
        if isinstance(rows, pa.Table | pa.RecordBatch):
            yield [rows.column(place)[start:stop] for place in places]
        else:
            series = [column for _, column in rows.iloc[start:stop].items()]
            yield [_of_series(series[place]) for place in places]


def write_parquet(rows: Any, path: str) -> None:
    """Write typed numbers, times and vectors as they are, and all else as text.

    A list keeps its marks, by which it is known again.
    """
    names = tuple(names_of(rows))
    tables = (
        pa.table(list(map(_stored, columns, names)), names) for columns in chunks(rows, names)
    )
    first = next(tables, pa.schema(dict.fromkeys(names, TEXT)).empty_table())
    with pq.ParquetWriter(path, first.schema) as file:
        for table in chain([first], tables):
            file.write_table(table)


def _stored(values: Values, name: str) -> Values:
    if not isinstance(values, list) and stays_typed(values.type):
        return values
    cells = cells_of(values, name, PLACE)
    return pa.array(cells, TEXT) if isinstance(cells, list) else texts_of(cells)


def _chunk_rows(rows: Any) -> int:
    """Return how many rows fit in a chunk's bytes, judging Python's values by a sample."""
    if len(rows) <= files.BATCH_ROWS:
        return files.BATCH_ROWS
    if isinstance(rows, pa.Table | pa.RecordBatch):
        size = rows.nbytes // len(rows)
    else:
        step = len(rows) // _PROBED_ROWS + 1
        if hasattr(rows, "iloc"):  # Some of Arrow's types cannot be sliced in steps.
            arrays = [series.array for _, series in rows.items()]
            size = sum(array.nbytes for array in arrays) // len(rows)
            objects = (array[::step] for array in arrays if array.dtype.name == "object")
            probed: Iterable[Any] = zip(*objects, strict=True)
        else:
            size, probed = 0, (row.values() for row in rows[::step])
        size += max(
            (sum(length_hint(v) * (1 if type(v) is str else 8) for v in row) for row in probed),
            default=0,
        )
    return min(_CHUNK_ROWS, files.CHUNK_BYTES // (size + 1) + 1)


def _are_dicts(rows: Any) -> bool:
    return isinstance(rows, (list, tuple)) and all(
        type(row) is dict or isinstance(row, Mapping) for row in rows
    )


def _keys(rows: Sequence[Mapping[Any, Any]]) -> Iterable[Any]:
    return rows[0] if len(rows) == 1 else {key: None for row in rows for key in row}


@lru_cache(maxsize=32)
def _places(present: tuple[str, ...], names: tuple[str, ...]) -> tuple[int, ...]:
    places = {same_name(name): place for place, name in enumerate(present)}
    for name in names:
        if same_name(name) not in places:
            raise lacks(present, name, PLACE)
        if len(places) < len(present):
            find(present, name, PLACE)
    return tuple(places[same_name(name)] for name in names)


@lru_cache(maxsize=32)
def _keys_of(keys: tuple[Any, ...], names: tuple[str, ...]) -> tuple[Any, ...] | None:
    """Return each name's key, or None if some key is spelt in two ways."""
    by_name = {same_name(str(key)): key for key in keys}
    _places(tuple(map(str, by_name.values())), names)
    return tuple(by_name[same_name(name)] for name in names) if len(by_name) == len(keys) else None


def _with_one_spelling(rows: Sequence[Any], names: Sequence[str]) -> list[dict[str, Any]]:
    """Rows may spell a key in different ways, but one row may not have two of them."""
    renamed = [{same_name(str(key)): value for key, value in row.items()} for row in rows]
    for row, same in zip(rows, renamed, strict=True):
        for name in names if len(same) < len(row) else ():
            find(list(map(str, row)), name, PLACE)
    return renamed


def _of_series(series: Any) -> Values:
    """Keep objects as Python values, since Arrow refuses mixed types and rounds long integers."""
    try:
        return list(series) if series.dtype == object else pa.array(series)
    except (pa.ArrowException, TypeError, OverflowError, UnicodeError):
        return list(series)
