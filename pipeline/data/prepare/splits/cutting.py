"""Cutting the training files' rows at two moments, so that the latest are for testing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.data.prepare.splits.keys import as_fraction
from prectr.pipeline.data.prepare.splits.layout import SPLITS
from prectr.pipeline.data.prepare.splits.log import Floats, Log

_SAMPLE_ROWS = 200_000


def sample_of(log: Log, values: Callable[[Piece], Floats]) -> Floats:
    """Gather a value of a sample of the training rows, which is the same on any number of ranks."""

    def sample(piece: Piece) -> Floats:
        rows = piece.rows[piece.trains()].astype(np.uint64)
        return values(piece)[as_fraction(rows) * log.rows < _SAMPLE_ROWS]

    return np.concatenate(log.each(sample))


class Cuts(NamedTuple):
    splits: Sequence[str]
    starts: Floats
    """The first moment of each of the splits. Rows of one moment stay together."""

    @classmethod
    def of(cls, sampled: Floats, splits: Sequence[str], shares: Sequence[int]) -> "Cuts | None":
        """Give each split its share, and at least one moment, if there are enough.

        A row at minus infinity must train, so the splits shrink where there are many of those.
        """
        moments, counts = np.unique(sampled, return_counts=True)
        if len(moments) <= len(splits):
            return None
        parts = np.array([shares[SPLITS.index(split)] for split in splits])
        held = min(parts.sum() / (shares[0] + parts.sum()), (sampled > -np.inf).mean())
        before, places = (counts.cumsum() - counts) / len(sampled), [0]
        for number, later in enumerate(parts[::-1].cumsum()[::-1] / parts.sum()):
            nearest = int(np.abs(before - (1 - held * later)).argmin())
            places.append(min(max(nearest, places[-1] + 1), len(moments) - len(splits) + number))
        return cls(splits, moments[places[1:]])

    def apply(self, piece: Piece, moments: Floats) -> Piece:
        """Move a piece's training rows, which have these moments."""
        targets = np.array([SPLITS.index(split) for split in ("train", *self.splits)], np.int8)
        splits = piece.splits().copy()
        splits[piece.trains()] = targets[self.starts.searchsorted(moments, "right")]
        return piece.with_splits(splits)
