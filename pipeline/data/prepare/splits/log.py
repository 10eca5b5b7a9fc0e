"""The staged rows as splitting sees them, and the work that the ranks share on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.learnt import Keys, mixed
from prectr.pipeline.data.prepare.exchange import Addressed, deal
from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.data.prepare.splits.keys import cell_keys, row_keys
from prectr.pipeline.data.prepare.splits.layout import TRAIN
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.distributed.removal import remove_all
from prectr.pipeline.io import storage
from prectr.pipeline.io.threads import in_threads

R = TypeVar("R")
Floats = NDArray[np.float64]
PerRow = Callable[[Piece], Floats]
"""Gives a number to each of a piece's training rows."""

PART_ROWS = 1 << 22
"""A rank groups about this many rows at a time."""


@dataclass(frozen=True)
class Log:
    pieces: Sequence[Piece]
    columns: Sequence[Column]
    """The model's inputs."""
    folder: str
    """The shared scratch folder."""
    ranks: RankGroup
    threads: int
    of_history: Sequence[str] = ()
    """The columns of `--by` and `--order`, which stand for a row's history."""

    @property
    def training(self) -> list[Piece]:
        """The pieces of the training files that have rows to split."""
        return [piece for piece in self.pieces if piece.sizes[TRAIN]]

    @cached_property
    def rows(self) -> int:
        return sum(piece.sizes[TRAIN] for piece in self.pieces)

    @cached_property
    def names(self) -> dict[str, str]:
        """Each column's name as it is written, by `same_name`."""
        others = {name for piece in self.pieces for name in piece.others}
        return {same_name(name): name for name in (*others, *(c.name for c in self.columns))}

    @property
    def cut(self) -> list[str]:
        """The held-out splits that have no files."""
        return [s for s in ("valid", "test") if all(piece.split != s for piece in self.pieces)]

    def each(self, work: Callable[[Piece], R], pieces: Sequence[Piece] | None = None) -> list[R]:
        """Work on some pieces, or else on the `training` ones."""
        return self.ranks.map_sharded(
            work, self.training if pieces is None else pieces, self.threads
        )

    def changed(self, change: Callable[[Piece], Piece]) -> "Log":
        return replace(self, pieces=self.each(change, self.pieces))

    def cells(self, piece: Piece) -> dict[str, pa.DictionaryArray]:
        """Read a piece's inputs and its other columns, by `same_name`."""
        inputs = zip((column.name for column in self.columns), piece.read().columns, strict=False)
        return {same_name(name): cells for name, cells in (*inputs, *piece.other_cells().items())}

    def keys(self, piece: Piece, places: Sequence[int]) -> Keys:
        """Key each row by the inputs at these places, and by what stands for its history."""
        keys = row_keys([self.columns[n] for n in places], piece.read().select(places).columns)
        for name, cells in piece.other_cells().items() if self.of_history else ():
            if same_name(name) in map(same_name, self.of_history):
                keys += cell_keys(Column(name=name, role="category"), cells)
        return keys

    def input(self, name: str) -> Column | None:
        return next((c for c in self.columns if same_name(c.name) == same_name(name)), None)

    def least(self, name: str, keys_of: Callable[[Piece], Keys], values_of: PerRow) -> PerRow:
        """Find for each training row the least value among all rows with its key.

        The rows are dealt to parts by their keys, so that no rank holds them all.
        """
        pieces, parts = self.training, math.ceil(self.rows / PART_ROWS)
        prefix, ranks = storage.join(self.folder, f"least-{name}"), self.ranks

        def ask(number: int) -> Addressed:
            keys, values = keys_of(pieces[number]), values_of(pieces[number])
            places = {"piece": np.full(len(keys), number, np.int32), "row": np.arange(len(keys))}
            owners = (mixed(keys) % np.uint64(parts)).astype(np.int32)
            return pa.record_batch({"key": keys, "value": values, **places}), owners

        def answer(part: int) -> Addressed:
            rows = pa.concat_batches(asked.read(part))
            groups = rows["key"].dictionary_encode().indices.to_numpy()
            least = np.full(len(groups), np.inf)
            np.minimum.at(least, groups, rows["value"].to_numpy())
            found = pa.record_batch({"row": rows["row"], "least": least[groups]})
            return found, rows["piece"].to_numpy()

        def collect(number: int) -> None:
            rows = pa.concat_batches(answered.read(number)).sort_by("row")
            pieces[number].store(f"least-{name}", rows["least"].to_numpy())

        questions = in_threads(ask, ranks.local_share(range(len(pieces))), self.threads)
        asked = deal(f"{prefix}/keys", questions, parts, ranks)
        answers = map(answer, filter(asked.rows, ranks.local_share(range(parts))))
        answered = deal(f"{prefix}/least", answers, len(pieces), ranks)
        ranks.map_sharded(collect, range(len(pieces)), self.threads)
        remove_all([prefix], ranks)
        return lambda piece: piece.load(f"least-{name}")
