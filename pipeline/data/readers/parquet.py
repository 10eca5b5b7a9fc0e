"""The reader of Parquet files."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from prectr.pipeline.data.readers import files
from prectr.pipeline.data.readers.diagnosis import NoRows, reading
from prectr.pipeline.data.readers.files import RawFile, T
from prectr.pipeline.data.readers.foreign import is_spark_vector
from prectr.pipeline.data.sql import Database, Source, identifier, own_connection, parquet_rows
from prectr.pipeline.data.values.arrays import TEXT
from prectr.pipeline.io.threads import in_threads

ORDER_KEY = b"prectr.order"
"""The key of the metadata in which `prectr history` names its `--order` column."""

_OPAQUE = re.compile(r"\((Interval|Time\(isAdjustedToUTC=true|Variant|Geometry|Geography)")
_OPAQUE_IN_SQL = ("INTERVAL", "TIME WITH TIME ZONE", "VARIANT", "GEOMETRY")
"""Arrow gives only the raw bytes or counts of these types, so DuckDB writes their text."""
_ITEM_BYTES = 256
"""A list's item is allowed this much once it is decoded, however little it takes in the file."""

Batches = Iterator[pa.RecordBatch]


@dataclass(frozen=True)
class ParquetFile(RawFile):
    local: str | IO[bytes]
    has_opaque_types: bool

    def row_groups(self, names: Sequence[str]) -> Iterator[Batches]:
        """Yield the batches of each row group, with the named columns as they are stored."""
        with _opened(self.path, self.local) as file, ExitStack() as stack:
            schema, wanted = file.schema_arrow, set(names)
            fields = [field for field in schema if field.name in wanted]
            rows = files.BATCH_ROWS * (1 if any(field.type.num_fields for field in fields) else 16)
            # Each batch of a dictionary column repeats its whole dictionary, so they must be few.
            coded = [field.name for field in fields if pa.types.is_dictionary(field.type)]
            plain = [name for name in names if name not in coded]
            again = stack.enter_context(_opened(self.path, self.local)) if coded else file
            for group in range(file.num_row_groups):
                small = self._batches(file, group, plain, rows)
                large = self._batches(again, group, coded, files.chunk_rows(1))
                if plain and coded:
                    both = (batch.select(names) for batch in _side_by_side(small, large))
                    yield (batch.replace_schema_metadata(schema.metadata) for batch in both)
                else:
                    yield small if plain else large

    def _batches(self, file: pq.ParquetFile, group: int, names: list[str], most: int) -> Batches:
        sizes = file.metadata.row_group(group)
        items = sum(sizes.column(i).num_values - sizes.num_rows for i in range(sizes.num_columns))
        size = max(sizes.total_byte_size, _ITEM_BYTES * items, 1)
        fitting = sizes.num_rows * files.CHUNK_BYTES // size
        rows = max(1, min(most, fitting, files.chunk_rows(1)))
        with reading(self.path):
            for batch in file.iter_batches(rows, [group], names, use_threads=False):
                batch.validate(full=True)  # Arrow does not check that text is UTF-8.
                yield batch

    def _read(
        self, work: Callable[[pa.Table], T], database: Database, at: Sequence[int], threads: int
    ) -> Iterator[T]:
        names = [self.stored[index] for index in at]
        batches: Batches = map(_decoded, chain.from_iterable(self.row_groups(names)))
        if self.has_opaque_types:
            batches = self._with_opaque_text(database, batches, names)
        return in_threads(work, files.in_chunks(b.select(names) for b in batches), threads)

    def _with_opaque_text(self, database: Database, batches: Batches, names: list[str]) -> Batches:
        with reading(self.path), own_connection(database) as connection:
            rows = parquet_rows(str(self.local))
            cells = {
                name: identifier(name) + "::VARCHAR" * (kind.partition("(")[0] in _OPAQUE_IN_SQL)
                for name, kind, *_ in connection.execute(f"DESCRIBE FROM {rows}").fetchall()
                if name in names and any(opaque in kind for opaque in _OPAQUE_IN_SQL)
            }
            if cells:
                source = Source(list(cells), list(cells.values()), rows)
                texts = files.selected(database, source, range(len(cells)))
                batches = _side_by_side(batches, (b.rename_columns(source.names) for b in texts))
            yield from batches


@contextmanager
def _opened(path: str, local: str | IO[bytes]) -> Iterator[pq.ParquetFile]:
    # Spark's timestamps reach the year 9999, which nanoseconds do not.
    with (
        reading(path),
        pq.ParquetFile(
            local, buffer_size=1 << 16, pre_buffer=False, coerce_int96_timestamp_unit="us"
        ) as file,
    ):
        yield file


def _side_by_side(left: Batches, right: Batches) -> Batches:
    """Join two streams of the same rows, whose batches may differ in length."""
    rest = None
    for batch in left:
        while len(batch):
            rest = rest or next(right)
            rows = min(len(batch), len(rest))
            both = [*batch[:rows].columns, *rest[:rows].columns]
            yield pa.record_batch(
                dict(zip(batch.column_names + rest.column_names, both, strict=True))
            )
            batch, rest = batch[rows:], rest[rows:]


def _decoded(batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = [
        c.dictionary_decode() if isinstance(c, pa.DictionaryArray) else c for c in batch.columns
    ]
    return pa.record_batch(columns, names=batch.column_names)


def _value_type(kind: pa.DataType) -> pa.DataType:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return TEXT if kind in (pa.string(), pa.string_view()) else kind


def open_parquet(path: str, local: str | IO[bytes]) -> ParquetFile:
    with _opened(path, local) as file:
        schema, notes = file.schema_arrow, file.metadata.metadata or {}
        if not file.metadata.num_rows:
            raise NoRows(f"{path} has a header but no rows.")
        is_opaque = b"geo" in notes or bool(_OPAQUE.search(str(file.schema)))
        order = notes.get(ORDER_KEY, b"").decode() or None
    types = {field.name: _value_type(field.type) for field in schema}
    structs = {name: kind for name, kind in types.items() if pa.types.is_struct(kind)}
    vectors = [name for name, kind in structs.items() if is_spark_vector(kind.names)]
    return ParquetFile(
        path, schema.names, local, is_opaque, types=types, order=order, spark_vectors=vectors
    )
