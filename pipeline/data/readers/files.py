"""A user's file is read as chunks of trimmed text, with null for an empty cell."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from prectr.pipeline.data.features.cells import as_dictionary, find, lacks, same_name
from prectr.pipeline.data.readers.diagnosis import reading
from prectr.pipeline.data.scratch import gathered
from prectr.pipeline.data.sql import (
    Database,
    Source,
    own_connection,
    threads_of,
)
from prectr.pipeline.io.threads import in_threads

MAX_COLUMNS = 2000
CHUNK_CELLS = 1 << 22


@dataclass(frozen=True)
class RawFile:
    """A raw file is one of the user's files, opened as columns of text."""

    path: str
    source: Source

    @property
    def names(self) -> list[str]:
        return self.source.names

    def find(self, name: str) -> int | None:
        return find(self.names, name, self.path)

    def index(self, name: str, what: str = "column") -> int:
        index = self.find(name)
        if index is None:
            raise lacks(self.names, name, self.path, what)
        return index

    def chunks(
        self,
        database: Database,
        names: Sequence[str],
        verbatim: Sequence[str] = (),
        turn: tuple[int, int] = (0, 1),
    ) -> Iterator[list[pa.Array]]:
        """Yield the named columns' text as dictionaries, and then the SQL expressions' values.

        Rows are in the file's order. With a `turn` of (k, n), it is every n-th chunk from the k-th.
        """
        cells = [*(self.source.cells[self.index(name)] for name in names), *verbatim]
        named = ", ".join(f"{cell} AS c{i}" for i, cell in enumerate(cells))
        query = f"SELECT {named} FROM {self.source.rows}"
        rows = max(CHUNK_CELLS // max(len(names), 16), CHUNK_CELLS // 256)
        durations = {same_name(name): kind for name, kind in self.source.durations.items()}

        def cells_of(values: pa.ChunkedArray, name: str) -> pa.DictionaryArray:
            kind = durations.get(same_name(name))
            return as_dictionary(values.cast(kind) if kind else values, name, self.path)

        def split(chunk: pa.Table) -> list[pa.Array]:
            computed = (column.combine_chunks() for column in chunk.columns[len(names) :])
            return [*map(cells_of, chunk.columns, names), *computed]

        with reading(self.path), own_connection(database) as connection:
            chunks = gathered(connection.sql(query).to_arrow_reader(rows), rows)
            yield from in_threads(
                split, islice(chunks, turn[0], None, turn[1]), threads_of(database)
            )
