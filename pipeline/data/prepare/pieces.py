"""A piece is a run of rows of a bounded size in the scratch folder, which any rank can take up.

It holds each column's cells as a dictionary, so later steps parse only its distinct values.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.data import scratch
from prectr.pipeline.data.encoding.absent import with_absent
from prectr.pipeline.data.encoding.columns import BadCell, Column
from prectr.pipeline.data.encoding.encoder import bad_cell, tokens_of
from prectr.pipeline.data.encoding.tokens import Tokens
from prectr.pipeline.data.learnt import LEARNT, NEW, Codes, Keys
from prectr.pipeline.data.prepare.origin import Origin
from prectr.pipeline.data.prepare.splits.layout import LEFT_OUT, SPLITS, TRAIN, Layout, Numbers
from prectr.pipeline.data.targets import LABEL, NO_LABEL, label_matrix

KEYS, TIMES, MOMENTS, COPIES, STATES = "keys", "times", "moments", "copies", "states"
IDENTITIES, TAUGHT = "identities", "taught"
"""Splitting may store these arrays beside a piece, with an entry for each row."""


class Piece(NamedTuple):
    """Rows of one file, or of several small ones, and the names of their scratch files."""

    path: str
    split: str
    """The piece came from the files of this split."""
    origin: Origin
    first_row: int = 0
    """The piece's first row has this number among the rows of all files."""
    sizes: tuple[int, ...] = ()
    """The piece has this many rows in each of the SPLITS before any random cut, and left out."""
    starts: tuple[int, ...] = ()
    """The pieces before this one have this many rows in each of the SPLITS."""
    classes: tuple[tuple[int, int], ...] = ()
    """Each label has this many negatives and positives in the piece."""
    others: Sequence[str] = ()
    """The piece has these columns that are no inputs."""
    stored: frozenset[str] = frozenset()
    """The arrays that lie beside the piece."""
    lacking: tuple[str, ...] = ()
    """The piece's files lack these inputs, whose cells are empty."""
    picked: tuple[int, ...] | None = None
    """For a source, the places of the columns that it reads."""
    moves: int = 0
    """How often rows changed their split. Each state has its own file, for a pass that restarts."""

    @property
    def rows(self) -> Numbers:
        return np.arange(self.origin.size) + self.first_row

    def read(self) -> pa.RecordBatch:
        """Read the columns' cells, named c0, c1 and so on, and then `label`."""
        (batch,) = scratch.read(self.path)
        return batch if self.picked is None else batch.select([*self.picked, batch.num_columns - 1])

    def cells(self, columns: Sequence[Column]) -> list[pa.DictionaryArray]:
        """Read the cells of an encoder's columns. The piece holds those that are present."""
        return with_absent(columns, self.read().columns[:-1])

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

    def first_labels(self) -> Codes:
        labels: Codes = self.targets()[LABEL].fill_null(NO_LABEL).to_numpy()
        return labels

    def are_labelled(self) -> NDArray[np.bool_]:
        return np.asarray(self.splits() < SPLITS.index("unlabelled"))

    def trains(self) -> NDArray[np.bool_]:
        """Tell which rows are labelled rows of the training files, and in no other split yet."""
        return np.asarray(self.splits() == TRAIN)

    def store(self, name: str, values: NDArray[Any]) -> "Piece":
        scratch.write(f"{self.path}-{name}", pa.record_batch({name: values}), compressed=False)
        return self._replace(stored=self.stored | {name})

    def load(self, name: str) -> NDArray[Any]:
        return np.asarray(scratch.read_one(f"{self.path}-{name}", 0)[0])

    def keys(self) -> Keys:
        return self.load(KEYS)

    def identities(self) -> Keys:
        """Return the keys by which a record of learnt rows knows the rows."""
        return self.load(IDENTITIES if IDENTITIES in self.stored else KEYS)

    def states(self) -> Codes:
        """Return what the run to start from has done with each row."""
        return self._load_or(STATES, np.int8(NEW))

    def are_taught(self) -> NDArray[np.bool_]:
        """Tell which rows a frozen source has learnt."""
        return self._load_or(TAUGHT, np.False_)

    def are_learnt(self) -> NDArray[np.bool_]:
        return np.asarray((self.states() == LEARNT) | self.are_taught())

    def are_copies(self) -> NDArray[np.bool_]:
        """Tell which rows repeat an earlier one."""
        return self._load_or(COPIES, np.False_)

    def moments(self) -> NDArray[np.float64]:
        return self._load_or(MOMENTS, np.float64("nan"))

    def _load_or(self, name: str, usual: np.generic) -> NDArray[Any]:
        return self.load(name) if name in self.stored else np.full(self.origin.size, usual)

    def without(self, left_out: NDArray[np.bool_]) -> "Piece":
        """Put some rows in no split."""
        if not left_out.any():
            return self
        labels = label_matrix(self.targets())[~left_out & self.are_labelled()]
        classes = zip(*((labels == value).sum(0).tolist() for value in (0, 1)), strict=True)
        splits = np.where(left_out, LEFT_OUT, self.splits()).astype(np.int8)
        return self.with_splits(splits)._replace(classes=tuple(classes))

    def other_cells(self) -> dict[str, pa.DictionaryArray]:
        """Read the text of the columns that are no inputs."""
        columns = scratch.read_one(f"{self.path}-others", 0).columns if self.others else ()
        return dict(zip(self.others, columns, strict=True))

    def splits(self) -> NDArray[np.int8]:
        """Return each row's split, as an index into SPLITS."""
        if (size := self.origin.size) in self.sizes:
            return np.full(size, self.sizes.index(size), np.int8)
        return self.load(f"splits-{self.moves}")

    def with_splits(self, splits: NDArray[np.int8]) -> "Piece":
        sizes = tuple(np.bincount(splits, minlength=LEFT_OUT + 1).tolist())
        if len(splits) not in sizes:
            self.store(f"splits-{self.moves + 1}", splits)
        return self._replace(sizes=sizes, moves=self.moves + 1)

    def placed(self, layout: Layout) -> Numbers:
        """Return each row's place in the prepared folder."""
        splits, places = self.splits(), np.full(self.origin.size, -1)
        for number in np.flatnonzero(self.sizes[:LEFT_OUT]).tolist():
            within = np.arange(self.sizes[number]) + self.starts[number]
            places[splits == number] = layout.place(SPLITS[number], within)
        return places

    def write_places(self, layout: Layout) -> None:
        self.store("places", self.placed(layout))

    def places(self) -> Numbers:
        """Read the places that `write_places` found."""
        return self.load("places")


def kinds_of_lacking(
    pieces: Sequence[Piece], columns: Sequence[Column]
) -> dict[tuple[str, ...], tuple[int, ...]]:
    """Return the fields of each set of columns that a piece lacks, unless all are whole."""
    names = [column.name for column in columns for _ in column.field_names]
    kinds = sorted({piece.lacking for piece in pieces})
    fields = {kind: tuple(n for n, name in enumerate(names) if name in kind) for kind in kinds}
    return fields if any(kinds) else {}


def numbered(pieces: Sequence[Piece]) -> tuple[list[Piece], dict[str, int]]:
    """Return the pieces with their starts, and the row count of each split that has rows."""
    ends = np.cumsum([piece.sizes for piece in pieces], axis=0)
    placed = [
        piece._replace(starts=tuple((end - piece.sizes).tolist()))
        for piece, end in zip(pieces, ends, strict=True)
    ]
    return placed, {
        split: rows for split, rows in zip(SPLITS, ends[-1].tolist(), strict=False) if rows
    }
