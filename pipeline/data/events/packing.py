"""Storing the rows of an event log without what they repeat.

Most columns describe a row's user or its item. A part holds each user's and each item's values
once, in a *table*, which is a last row group of the file. Its rows have null there, and instead
their place in the table. Counts are made when rows are read, so their floats are left out.
"""

import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prectr.modules.fields.events import CountsField
from prectr.modules.schema import Schema
from prectr.pipeline.data.events.counts import Places

TABLES = b"tables"
"""The key of the metadata that lists each table's columns."""
_MOST_EXCEPTIONS = 0.05
"""A column is in a table if no more of the rows differ from their user's or item's first."""
_MOST_ENTRIES = 1 << 15
"""A table is read with every row group, and must not cost much more than that."""
_SAMPLE_ROWS = 1 << 14


def packed(rows: pa.RecordBatch, schema: Schema) -> tuple[pa.RecordBatch, list[pa.RecordBatch]]:
    """Return the rows to store, and the tables to store after them."""
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    dense = columns.pop("dense").flatten().to_numpy().reshape(len(rows), -1)
    for name, span in _floats(schema).items():
        offsets = np.arange(len(rows) + 1) * (span.stop - span.start)
        columns[name] = pa.LargeListArray.from_arrays(offsets, dense[:, span].ravel())
    inputs = {name: _comparable(columns[name]) for name in (*schema.keys, *_floats(schema))}
    firsts = _first_rows(rows, schema)
    differs = {
        name: np.array([pc.not_equal(values, values.take(first)) for first in firsts])
        for name, values in inputs.items()
    }
    nearest = {name: marks.sum(1).argmin() for name, marks in differs.items()}
    tables: list[dict[str, pa.Array]] = []
    for key, first in enumerate(firsts):
        own = {name: differs[name][key] for name in inputs if nearest[name] == key}
        own = {name: marks for name, marks in own.items() if marks.mean() <= _MOST_EXCEPTIONS}
        is_exception = np.any(list(own.values()), axis=0)
        entries = np.where(is_exception, np.arange(len(rows)), first)
        kept, places = np.unique(entries, return_inverse=True)
        if own and len(kept) <= min(_MOST_ENTRIES, len(rows) // 2):
            tables.append({name: columns[name].take(kept) for name in own})
            columns |= {name: pa.nulls(len(rows), columns[name].type) for name in own}
            columns[_place_name(len(tables) - 1)] = pa.array(places.astype(np.int32))
    metadata = rows.schema.metadata | {TABLES: json.dumps(list(map(list, tables)))}
    stored = pa.record_batch(columns, metadata=metadata)
    return stored, [_widened(table, stored.schema) for table in tables]


def _floats(schema: Schema) -> dict[str, slice]:
    """Name the column of each field that has floats to store, with their span in `dense`."""
    return {
        f"{key}_dense": span
        for key, field, span in zip(schema.keys, schema.fields, schema.dense_spans, strict=True)
        if field.dense_width and not isinstance(field, CountsField)
    }


def _place_name(table: int) -> str:
    return f"table{table}"


def _comparable(column: pa.Array) -> pa.Array:
    """View each list as bytes, since Arrow compares no lists."""
    if not pa.types.is_nested(column.type):
        return column
    values = column.values.to_numpy()
    buffers = None, pa.py_buffer(column.offsets.to_numpy() * values.itemsize), pa.py_buffer(values)
    return pa.Array.from_buffers(pa.large_binary(), len(column), list(buffers))


def _first_rows(rows: pa.RecordBatch, schema: Schema) -> list[Places]:
    """Return the first row with each row's user, and that with its value of each listed field."""
    stops = rows["stop"].to_numpy()
    starts = stops - rows["count"].to_numpy()
    is_apart = np.r_[True, (starts[1:] > starts[:-1]) & (starts[1:] >= stops[:-1])]
    keys = [(is_apart | (starts == stops)).cumsum()]
    targets = (field.target for field in schema.events.values())
    keys += [rows.column(target).to_numpy() for target in targets if target is not None]
    found = (np.unique(key, return_index=True, return_inverse=True) for key in keys)
    return [firsts[places] for _, firsts, places in found]


def _widened(table: dict[str, pa.Array], schema: pa.Schema) -> pa.RecordBatch:
    size = len(next(iter(table.values())))
    columns = [table.get(field.name, pa.nulls(size, field.type)) for field in schema]
    return pa.record_batch(columns, schema=schema)


def unpacked(file: pq.ParquetFile, group: int, names: Sequence[str], schema: Schema) -> pa.Table:
    """Read some columns of a row group, as they were before they were packed."""
    tables = json.loads(file.schema_arrow.metadata[TABLES])
    floats = _floats(schema) if "dense" in names else {}
    wanted = {*names, *floats} - {"dense"}
    direct = [*wanted.difference(*tables), *map(_place_name, range(len(tables)))]
    rows = file.read_row_group(group, direct, use_threads=False)
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    for number, held in enumerate(tables):
        if own := list(wanted.intersection(held)):
            place = file.num_row_groups - len(tables) + number
            table = file.read_row_group(place, own, use_threads=False)
            columns |= {name: table[name].take(rows[_place_name(number)]) for name in own}
    if "dense" in names:
        dense = np.zeros((len(rows), schema.dense_width), np.float32)
        for name, span in floats.items():
            dense[:, span] = pc.list_flatten(columns[name]).to_numpy().reshape(len(rows), -1)
        columns["dense"] = pa.FixedSizeListArray.from_arrays(dense.ravel(), schema.dense_width)
    return pa.table([columns[name] for name in names], names=list(names))


def smallest_encodings(parts: Sequence[pa.RecordBatch]) -> dict[str, Any]:
    """Return a Parquet writer's options, with the encoding that suits each column's first rows.

    Brotli takes a tenth less room than zstd for such short columns, and little of the reading time.
    """
    options = {"compression": "brotli", "compression_level": 6, "write_statistics": False}
    sample, sizes = pa.Table.from_batches([part[:_SAMPLE_ROWS] for part in parts]), []
    for choice in ({}, {"use_dictionary": False, "column_encoding": "BYTE_STREAM_SPLIT"}):
        pq.write_table(sample, sink := io.BytesIO(), **options, **choice)
        chunks = pq.read_metadata(sink).row_group(0).to_dict()["columns"]
        sizes.append({chunk["path_in_schema"]: chunk["total_compressed_size"] for chunk in chunks})
    coded = [path for path, size in sizes[0].items() if size < sizes[1][path]]
    split = {path: "BYTE_STREAM_SPLIT" for path in sizes[0] if path not in coded}
    return options | {"use_dictionary": coded, "column_encoding": split}
