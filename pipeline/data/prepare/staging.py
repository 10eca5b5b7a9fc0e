"""Staging cuts raw files into pieces of a bounded size, which any rank can take up.

A piece holds each column's text as a dictionary, so later steps parse only its distinct values.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.pipeline.data import scratch
from prectr.pipeline.data.features.columns import present
from prectr.pipeline.data.prepare.splitting import SPLITS, UNLABELLED, Layout, Numbers
from prectr.pipeline.data.readers.files import RawFile
from prectr.pipeline.data.sql import Database, Rule, evaluate
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.io import storage

_POSITIVE = "'true', 'yes', 't', 'y'"
_NEGATIVE = "'false', 'no', 'f', 'n'"
_NUMBER = "try_cast(v AS DOUBLE)"
_LABEL = (
    f"(CASE WHEN {_NUMBER} = 1 THEN 1 WHEN {_NUMBER} IN (0, -1) THEN 0"
    f" WHEN lower(v) IN ({_POSITIVE}) THEN 1 WHEN lower(v) IN ({_NEGATIVE}) THEN 0 END)::TINYINT"
)


class Piece(NamedTuple):
    """A piece is a run of one file's rows, kept in the scratch folder."""

    path: str
    split: str
    """The piece came from the files of this split."""
    file: str
    in_file: range
    """These are the piece's rows in its file, counted from 0."""
    file_start: int = 0
    """The file's first row has this number among the rows of all files."""
    sizes: tuple[int, ...] = ()
    """The piece has this many rows in each of the SPLITS, before any random cut."""
    starts: tuple[int, ...] = ()
    """The pieces before this one have this many rows in each of the SPLITS."""

    @property
    def rows(self) -> Numbers:
        return np.arange(self.in_file.start, self.in_file.stop) + self.file_start

    def read(self) -> pa.RecordBatch:
        """Read the columns' text, named c0, c1 and so on, and then `label`."""
        (batch,) = scratch.read(self.path)
        return batch

    def moments(self) -> pa.DictionaryArray:
        """Read the text of the column that `data.split_by` names."""
        return scratch.read_one(f"{self.path}-moments", 0)[0]

    def splits(self) -> NDArray[np.int8]:
        """Return each row's split, as an index into SPLITS."""
        if len(self.in_file) in self.sizes:
            return np.full(len(self.in_file), self.sizes.index(len(self.in_file)), np.int8)
        return np.asarray(scratch.read_one(f"{self.path}-splits", 0)[0])

    def with_splits(self, splits: NDArray[np.int8]) -> "Piece":
        sizes = tuple(np.bincount(splits, minlength=len(SPLITS)).tolist())
        if len(splits) not in sizes:
            scratch.write(f"{self.path}-splits", pa.record_batch({"split": splits}))
        return self._replace(sizes=sizes)

    def places(self, layout: Layout) -> Numbers:
        splits, places = self.splits(), np.empty(len(self.in_file), np.int64)
        for number in np.flatnonzero(self.sizes).tolist():
            within = np.arange(self.sizes[number]) + self.starts[number]
            places[splits == number] = layout.place(SPLITS[number], within)
        return places

    def first(self, cells: pa.DictionaryArray, chosen: pa.Array) -> tuple[str, str] | None:
        """Return the place and text of the first cell whose distinct value is chosen."""
        if not chosen.true_count:
            return None
        row = pc.index(chosen.take(cells.indices), True).as_py()
        return f"{self.file}, row {self.in_file[row] + 1}", quoted(cells[row].as_py() or "")


class Staging(NamedTuple):
    """Staging reads the named columns and the label of raw files, and writes them as pieces."""

    database: Database
    folder: str
    names: Sequence[str]
    label: str | None
    split_by: str | None
    open_file: Callable[[str], RawFile]

    def run(self, paths: Mapping[str, Sequence[str]], group: RankGroup) -> list[Piece]:
        """Stage all files, each on one rank, and return their pieces on every rank."""
        files = [(split, path) for split, of_split in paths.items() for path in of_split]
        spellings: dict[int, str] = {}
        staged = group.map_sharded(
            lambda index: list(self._pieces(index, *files[index], spellings)), range(len(files))
        )
        first = {n: at for seen in group.all_gather(spellings)[::-1] for n, at in seen.items()}
        if len(first) == 2:
            raise UserError(f"{first[-1]}: the label is not binary: it has both -1 and 0.")
        pieces, total = [], 0
        for of_file in staged:
            pieces += [piece._replace(file_start=total) for piece in of_file]
            total += sum(len(piece.in_file) for piece in of_file)
        for split, of_split in paths.items():
            sizes = [piece.sizes[SPLITS.index(split)] for piece in pieces if piece.split == split]
            if not any(sizes):
                cause = "no row with a label" if sizes else "a header but no rows"
                raise UserError(f"{of_split[0]} has {cause}.")
        return pieces

    def _pieces(
        self, index: int, split: str, path: str, spellings: dict[int, str]
    ) -> Iterator[Piece]:
        done = 0
        with storage.borrowed(path):
            file = self.open_file(path)
            label = self.label if self.has_labels(file, split) else None
            split_by = self.split_by if split == "train" else None
            for cells in file.chunks(
                self.database, [*self.names, *filter(None, (split_by, label))]
            ):
                rows = range(done, done + len(cells[0]))
                piece = Piece(storage.join(self.folder, f"raw-{index}-{done}"), split, path, rows)
                labels = pa.nulls(len(rows), pa.int8())
                if label:
                    labels = self._labels(piece, cells.pop(), spellings)
                if split_by:
                    scratch.write(f"{piece.path}-moments", pa.record_batch({"v": cells.pop()}))
                columns = {f"c{i}": _narrowed(column) for i, column in enumerate(cells)}
                scratch.write(piece.path, pa.record_batch(columns | {"label": labels}))
                done = rows.stop
                splits = np.full(len(rows), SPLITS.index(split), np.int8)
                if self.label:
                    splits[np.asarray(labels.is_null())] = UNLABELLED
                yield piece.with_splits(splits)

    def has_labels(self, file: RawFile, split: str) -> bool:
        """Check a file's columns, and say whether it has labels. Only a training file may not."""
        if self.label and split != "train":
            file.index(self.label, "label column")
        for name in (*self.names, *([self.split_by] if self.split_by and split == "train" else [])):
            file.index(name)
        return self.label is not None and file.find(self.label) is not None

    def _labels(
        self, piece: Piece, cells: pa.DictionaryArray, spellings: dict[int, str]
    ) -> pa.Array:
        """Parse a piece's labels, and note in `spellings` where -1 and 0 first stand."""
        labels, numbers, written = evaluate(
            self.database, Rule((_LABEL, _NUMBER, present("v"))), cells.dictionary
        )
        if bad := piece.first(cells, pc.and_(labels.is_null(), written)):
            raise UserError(
                f"{bad[0]}: label {bad[1]} is not binary. Use 0/1, -1/1, true/false or yes/no."
            )
        for number in {-1, 0}.difference(spellings):
            if found := piece.first(cells, pc.equal(numbers, number)):
                spellings[number] = found[0]
        return labels.take(cells.indices)


def _narrowed(cells: pa.DictionaryArray) -> pa.DictionaryArray:
    indices = cells.indices.to_numpy().astype(np.min_scalar_type(len(cells.dictionary)))
    return pa.DictionaryArray.from_arrays(indices, cells.dictionary, safe=False)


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
