"""This module reads rows in memory: an Arrow table, a pandas frame or a list of dicts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prectr.pipeline.data.features.cells import (
    MAX_CELL_BYTES,
    as_dictionary,
    find,
    lacks,
    python_text,
    same_name,
    sql_text,
)
from prectr.pipeline.data.sql import FEW_VALUES, Database, connect, own_connection
from prectr.pipeline.errors import UserError

PLACE = "rows"
_CHUNK_ROWS = 1 << 16


def names_of(rows: Any) -> list[str]:
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return list(rows.column_names)
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        return list(map(str, rows.columns))
    if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        spellings = {same_name(str(key)): str(key) for key in _keys(rows)}
        return list(spellings.values())
    kind = type(rows).__name__
    raise UserError(
        f"Rows must be an Arrow table, a pandas frame or a list of dicts, not this {kind}."
    )


def chunks(
    database: Database, rows: Any, names: Sequence[str]
) -> Iterator[list[pa.DictionaryArray]]:
    """Yield the named columns' text. A key that only some dicts lack is a missing value."""
    present = names_of(rows)
    places = {same_name(name): place for place, name in enumerate(present)}
    for name in names if len(rows) else ():
        if same_name(name) not in places:
            raise lacks(present, name, PLACE)
        if len(places) < len(present):
            find(present, name, PLACE)
    for start in range(0, len(rows), _CHUNK_ROWS):
        stop, wanted = start + _CHUNK_ROWS, [places[same_name(name)] for name in names]
        if isinstance(rows, list | tuple):
            columns = _of_dicts(rows[start:stop], names)
        elif isinstance(rows, pa.Table | pa.RecordBatch):
            columns = [rows.column(place)[start:stop] for place in wanted]
        else:
            series = [array for _, array in rows.iloc[start:stop].items()]
            columns = [_of_series(series[place]) for place in wanted]
        text = _as_text(database, columns)
        if len(text[0]) <= FEW_VALUES and sum(array.nbytes for array in text) < MAX_CELL_BYTES:
            yield _all_at_once(text)
        else:
            yield [
                as_dictionary(array, name, PLACE) for array, name in zip(text, names, strict=True)
            ]


def _all_at_once(text: list[pa.Array]) -> list[pa.DictionaryArray]:
    """Call Arrow once for all columns, and not once for each. Equal cells are kept apart."""
    whole, rows = as_dictionary(pa.concat_arrays(text), "", PLACE).dictionary_decode(), len(text[0])
    indices = pa.array(range(rows), pa.int32())
    columns = (whole.slice(start, rows) for start in range(0, len(whole), rows))
    return [pa.DictionaryArray.from_arrays(indices, array, safe=False) for array in columns]


def write_parquet(rows: Any, path: str) -> None:
    """Write the rows as text. A list keeps its marks, by which it is known again."""
    names = names_of(rows)
    text = pa.schema(dict.fromkeys(names, pa.large_string()))
    with connect(threads=1) as database, pq.ParquetWriter(path, text) as file:
        for cells in chunks(database, rows, names):
            file.write_table(pa.table([array.dictionary_decode() for array in cells], schema=text))


def _keys(rows: Sequence[Mapping[Any, Any]]) -> Iterable[Any]:
    return {key: None for row in rows for key in row}


def _of_dicts(rows: Sequence[Mapping[Any, Any]], names: Sequence[str]) -> list[pa.Array]:
    keys = {key: same_name(str(key)) for key in _keys(rows)}
    if len(set(keys.values())) < len(keys):  # two spellings, which one row may not both have
        for row in rows:
            for name in names:
                find(list(map(str, row)), name, PLACE)
        rows, keys = (
            [{keys[k]: v for k, v in row.items()} for row in rows],
            {k: k for k in keys.values()},
        )
    by_name = {name: key for key, name in keys.items()}
    wanted = (by_name.get(same_name(name)) for name in names)
    return [_of_values(row.get(key) for row in rows) for key in wanted]


def _of_values(values: Iterable[object]) -> pa.Array:
    """Convert values singly, since Arrow refuses mixed types and rounds long integers."""
    return pa.array(list(map(python_text, values)), pa.large_string())


def _of_series(series: Any) -> pa.Array:
    return _of_values(series) if series.dtype == object else pa.array(series)


def _as_text(database: Database, columns: list[Any]) -> list[Any]:
    """Convert by the SQL that reads Parquet, unless there is a quicker way to the same text."""
    others = {}
    for place, column in enumerate(columns):
        kind = column.type
        if pa.types.is_integer(kind) or kind in (pa.string(), pa.large_string(), pa.null()):
            columns[place] = column if kind == pa.large_string() else column.cast(pa.large_string())
        elif len(column) <= FEW_VALUES and "float" not in str(kind):  # Python has only doubles
            columns[place] = _of_values(column.to_pylist())
        else:
            others[f"c{place}"] = column
    if others:
        with own_connection(database) as connection:
            typed = connection.from_arrow(pa.table(others))
            cells = map(sql_text, others, map(str, typed.types))
            text = typed.project(", ".join(cells)).to_arrow_table()
        for name, column in zip(others, text.columns, strict=True):
            columns[int(name[1:])] = column
    return [
        array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array for array in columns
    ]
