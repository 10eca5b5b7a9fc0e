"""A user's file is read as chunks of trimmed text, with null for an empty cell."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TypeVar

import pyarrow as pa

from prectr.pipeline.data.readers.diagnosis import reading
from prectr.pipeline.data.scratch import gathered
from prectr.pipeline.data.sql import (
    Database,
    Source,
    own_connection,
    threads_of,
)
from prectr.pipeline.data.values.cells import as_dictionary, find, lacks, same_name
from prectr.pipeline.io.threads import in_threads

T = TypeVar("T")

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
        if len(self._indices) < len(self.names):  # Two columns have one name, perhaps this one.
            return find(self.names, name, self.path)
        return self._indices.get(same_name(name))

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {same_name(name): index for index, name in enumerate(self.names)}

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

        def split(chunk: pa.Table) -> list[pa.Array]:
            computed = (column.combine_chunks() for column in chunk.columns[len(names) :])
            return [*self.cells(chunk.columns, names, self.path), *computed]

        tables = islice(self._selected(database, names, verbatim), turn[0], None, turn[1])
        return in_threads(split, tables, threads_of(database))

    def mapped(
        self, work: Callable[[pa.Table], T], database: Database, names: Sequence[str], threads: int
    ) -> Iterator[T]:
        """Work on the named columns' values, a chunk at a time, and yield the results in order.

        `cells` makes text of the values.
        """
        return in_threads(work, self._selected(database, names), threads)

    def cells(
        self, columns: Sequence[pa.ChunkedArray], names: Sequence[str], place: str
    ) -> list[pa.DictionaryArray]:
        """Return the text of the named columns, which are the first ones."""
        return [as_dictionary(*pair, place) for pair in zip(columns, names, strict=False)]

    def _selected(
        self, database: Database, names: Sequence[str], verbatim: Sequence[str] = ()
    ) -> Iterator[pa.Table]:
        indices, source = list(map(self.index, names)), self.source
        cells = [*(self._cell(index) for index in indices), *verbatim]
        named = ", ".join(f"{cell} AS c{i}" for i, cell in enumerate(cells))
        query, rows = f"SELECT {named} FROM {source.rows}", chunk_rows(len(names))
        with reading(self.path), own_connection(database) as connection:
            for table in gathered(connection.sql(query).to_arrow_reader(rows), rows):
                for place, index in enumerate(indices):
                    if kind := source.durations.get(source.names[index]):
                        table = table.set_column(place, f"c{place}", table[place].cast(kind))
                yield table

    def _cell(self, index: int) -> str:
        return self.source.cells[index]


def chunk_rows(columns: int) -> int:
    return max(CHUNK_CELLS // max(columns, 16), CHUNK_CELLS // 256)
