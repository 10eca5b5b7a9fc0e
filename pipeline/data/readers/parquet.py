"""This module reads Parquet files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from prectr.pipeline.data.readers.diagnosis import NoRows
from prectr.pipeline.data.readers.files import RawFile, T
from prectr.pipeline.data.sql import Database, Source, file_literal, identifier, literal
from prectr.pipeline.data.values.cells import same_name

_NOT_IN_ARROW = ("INTERVAL", "TIME WITH TIME ZONE", "VARIANT", "GEOMETRY")
"""Values of these types cannot reach Arrow whole, so SQL writes their text."""
_FEW_ROWS = 10_000
"""Starting a query takes longer than reading so many rows."""

Described = dict[str, Mapping[str, str]]
"""These are the SQL types of the columns, for each Parquet schema that has been seen."""


@dataclass(frozen=True)
class SmallParquetFile(RawFile):
    """Arrow reads this file, if DuckDB would give the same values. Any fault is left to DuckDB."""

    local: str
    folders: Mapping[str, str]

    def mapped(
        self, work: Callable[[pa.Table], T], database: Database, names: Sequence[str], threads: int
    ) -> Iterator[T]:
        table = self._read([self.names[self.index(name)] for name in names])
        return iter([work(table)]) if table else super().mapped(work, database, names, threads)

    def _read(self, names: Sequence[str]) -> pa.Table | None:
        with suppress(pa.ArrowException, OSError), pq.ParquetFile(self.local) as file:
            table = file.read([name for name in names if name in self.source.kinds], False)
            table.validate(full=True)
            stored = dict(zip(table.column_names, table.columns, strict=True))
            stored |= {name: pa.repeat(text, len(table)) for name, text in self.folders.items()}
            if all(name in stored and _is_plain(stored[name].type) for name in names):
                return pa.table([stored[name] for name in names], names=list(names))
        return None


def _is_plain(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.ListType | pa.LargeListType):
        return _is_plain(kind.value_type)
    if isinstance(kind, pa.TimestampType):
        return bool(kind.unit != "ns")
    plain = pa.bool_(), pa.float32(), pa.float64(), pa.date32(), pa.string(), pa.large_string()
    return pa.types.is_integer(kind) or kind in plain


def open_parquet(
    database: Database, path: str, local: str, folders: Mapping[str, str], described: Described
) -> RawFile:
    """Open a file with its columns, and one for each of the partition `folders` that it lacks."""
    rows = f"read_parquet({file_literal(local)}, hive_partitioning = false)"
    try:
        with pq.ParquetFile(local) as file:
            count, types = file.metadata.num_rows, file.schema_arrow.types
            # The first line of a schema's text is the object's address. GeoParquet has its types
            # in the metadata.
            schema = str(file.schema).partition("\n")[2] + str(
                (file.metadata.metadata or {}).get(b"geo")
            )
    except (pa.ArrowException, OSError, UnicodeError):  # DuckDB reads it, or says what is wrong.
        query = f"SELECT num_rows FROM parquet_file_metadata({file_literal(local)})"
        count, types, schema = database.execute(query).fetchall()[0][0], [], local
    if not count:
        raise NoRows(f"{path} has a header but no rows.")
    if schema not in described:
        described[schema] = {
            r[0]: r[1] for r in database.execute(f"DESCRIBE FROM {rows}").fetchall()
        }
    kinds = described[schema]
    cells = {
        name: identifier(name) + "::VARCHAR" * (kind.partition("(")[0] in _NOT_IN_ARROW)
        for name, kind in kinds.items()
    }
    added = {}
    for name, value in folders.items():
        if same_name(name) not in map(same_name, cells):
            cells[name], added[name] = literal(value), value
    # Only Arrow's writers store durations.
    durations = {n: kind for n, kind in zip(kinds, types, strict=False) if "duration[" in str(kind)}
    source = Source(list(cells), list(cells.values()), rows, kinds, durations)
    is_small = types and count <= _FEW_ROWS
    return SmallParquetFile(path, source, local, added) if is_small else RawFile(path, source)
