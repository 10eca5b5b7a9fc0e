"""A piece is a run of rows of a bounded size in the scratch folder, which any rank can take up.

It holds each column's text as a dictionary, so later steps parse only its distinct values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.data import scratch
from prectr.pipeline.data.encoding.columns import BadCell, Column
from prectr.pipeline.data.encoding.encoder import bad_cell, tokens_of
from prectr.pipeline.data.encoding.tokens import Tokens
from prectr.pipeline.data.prepare.origin import Origin
from prectr.pipeline.data.prepare.splits.layout import SPLITS, Layout, Numbers


class Piece(NamedTuple):
    """A piece has rows of one file, or of several small ones, and names its scratch files."""

    path: str
    split: str
    """The piece came from the files of this split."""
    origin: Origin
    first_row: int = 0
    """The piece's first row has this number among the rows of all files."""
    sizes: tuple[int, ...] = ()
    """The piece has this many rows in each of the SPLITS, before any random cut."""
    starts: tuple[int, ...] = ()
    """The pieces before this one have this many rows in each of the SPLITS."""
    classes: tuple[tuple[int, int], ...] = ()
    """Each label has this many negatives and positives in the piece."""
    others: Sequence[str] = ()
    """The piece has these columns for metrics alone."""
    timed: bool = False
    """The times of the piece's rows have been parsed."""

    @property
    def rows(self) -> Numbers:
        return np.arange(self.origin.size) + self.first_row

    def read(self) -> pa.RecordBatch:
        """Read the columns' text, named c0, c1 and so on, and then `label`."""
        (batch,) = scratch.read(self.path)
        return batch

    def tokens(self, column: Column, cells: pa.DictionaryArray) -> Tokens:
        """Return the tokens of the distinct cells of one of the piece's columns."""

        def work(found: Sequence[pa.DictionaryArray], place: str) -> Tokens:
            try:
                return tokens_of(column, found[0].dictionary)
            except BadCell as error:
                raise bad_cell(place, column.name, error) from None

        return self.origin.blaming(work, [cells])

    def targets(self) -> pa.RecordBatch:
        """Read each label and any weight, under their stored names."""
        return scratch.read_one(f"{self.path}-targets", 0)

    def moments(self) -> pa.DictionaryArray:
        """Read the text of the column that `data.split_by` names."""
        return scratch.read_one(f"{self.path}-moments", 0)[0]

    def with_times(self, times: NDArray[np.float64]) -> "Piece":
        scratch.write(f"{self.path}-times", pa.record_batch({"time": times}))
        return self._replace(timed=True)

    def times(self) -> pa.Array:
        """Read the time or number by which each row was split, or NaN if it was not."""
        if not self.timed:
            return pa.array(np.full(self.origin.size, np.nan))
        return scratch.read_one(f"{self.path}-times", 0)[0]

    def other_cells(self) -> dict[str, pa.DictionaryArray]:
        """Read the text of the columns that are for metrics alone."""
        columns = scratch.read_one(f"{self.path}-others", 0).columns if self.others else ()
        return dict(zip(self.others, columns, strict=True))

    def splits(self) -> NDArray[np.int8]:
        """Return each row's split, as an index into SPLITS."""
        if (size := self.origin.size) in self.sizes:
            return np.full(size, self.sizes.index(size), np.int8)
        return np.asarray(scratch.read_one(f"{self.path}-splits", 0)[0])

    def with_splits(self, splits: NDArray[np.int8]) -> "Piece":
        sizes = tuple(np.bincount(splits, minlength=len(SPLITS)).tolist())
        if len(splits) not in sizes:
            scratch.write(f"{self.path}-splits", pa.record_batch({"split": splits}))
        return self._replace(sizes=sizes)

    def write_places(self, layout: Layout) -> None:
        splits, places = self.splits(), np.empty(self.origin.size, np.int64)
        for number in np.flatnonzero(self.sizes).tolist():
            within = np.arange(self.sizes[number]) + self.starts[number]
            places[splits == number] = layout.place(SPLITS[number], within)
        scratch.write(f"{self.path}-places", pa.record_batch({"place": places}), compressed=False)

    def places(self) -> Numbers:
        """Read each row's place in the prepared folder, once `write_places` has found them."""
        return np.asarray(scratch.read_one(f"{self.path}-places", 0)[0])


def numbered(pieces: Sequence[Piece]) -> tuple[list[Piece], dict[str, int]]:
    """Return the pieces with their starts, and the row count of each split that has rows."""
    ends = np.cumsum([piece.sizes for piece in pieces], axis=0)
    placed = [
        piece._replace(starts=tuple((end - piece.sizes).tolist()))
        for piece, end in zip(pieces, ends, strict=True)
    ]
    return placed, {
        split: rows for split, rows in zip(SPLITS, ends[-1].tolist(), strict=True) if rows
    }
