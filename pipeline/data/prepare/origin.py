"""Where a piece's rows stand in the user's files, so that a message can name the place."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import pyarrow as pa

from prectr.pipeline.data.prepare.passes import Range
from prectr.pipeline.data.values.arrays import texts_of
from prectr.pipeline.errors import UserError

T = TypeVar("T")


class Span(NamedTuple):
    file: str
    rows: Range
    """Rows of the file, counted from 0."""


class Origin(NamedTuple):
    """A run of one file's rows, or the runs of several small files in turn."""

    spans: tuple[Span, ...]

    @property
    def size(self) -> int:
        return sum(len(span.rows) for span in self.spans)

    @property
    def files(self) -> str:
        first, last = self.spans[0].file, self.spans[-1].file
        return first if first == last else f"{first} to {last}"

    def parts(self) -> Iterator[tuple[Span, slice]]:
        """Yield each span with the places of its rows among all."""
        start = 0
        for span in self.spans:
            yield span, slice(start, start := start + len(span.rows))

    def place_of(self, row: int) -> str:
        span, part = next(pair for pair in self.parts() if row < pair[1].stop)
        return f"{span.file}, row {span.rows[row - part.start] + 1}"

    def blaming(
        self, work: Callable[[Sequence[pa.Array], str], T], columns: Sequence[pa.Array]
    ) -> T:
        """Work on columns and their place. A failure names the first file that is at fault."""
        try:
            return work(columns, self.files)
        except UserError:
            for span, part in self.parts() if len(self.spans) > 1 else ():
                work([_alone(column[part]) for column in columns], span.file)
            raise


def _alone(column: pa.Array) -> pa.Array:
    """Leave out of a dictionary the values that none of its rows has."""
    if not isinstance(column, pa.DictionaryArray):
        return column
    return texts_of(column).dictionary_encode(null_encoding="encode")
