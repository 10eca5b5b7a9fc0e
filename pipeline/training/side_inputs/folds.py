"""Dealing the training rows into the folds of their target statistics.

Where the log has times, the folds are its tenths, and each sees only those before it. A row's
statistics are then older than the row, as those of the rows to score will be.

Otherwise each fold sees the nine others. The rows of one impression share one click, and in
different folds they would tell each other's labels, which no later row can count on. But blocks of
a file that is sorted by user would hide what other rows know of a user, which later rows do get.
So the validation rows decide, without their labels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prectr.modules.side_inputs.statistics import FOLDS
from prectr.pipeline.training.side_inputs.crosses import Cross
from prectr.pipeline.training.side_inputs.sample import RowSample, numbered

_ROWS, _LATER_ROWS = 1 << 18, 1 << 16
_SHORT_BLOCK = 64
_CLEARLY_CLOSER = 0.01
_FEWEST_PERIODS = 4
"""With fewer distinct times, too many training rows would have no earlier ones."""


class Folds(NamedTuple):
    edges: NDArray[np.float64] | None = None
    """Blocks of rows start at these moments, and take the folds in turn. Or else single rows do."""
    look_back: bool = False
    """Whether a fold sees only the earlier ones."""

    def of(self, sample: RowSample) -> NDArray[np.intp]:
        """Return each row's fold, as `TargetStatistics.folds` does."""
        if self.edges is None or sample.moments is None:
            return (np.arange(sample.ids.shape[1]) + sample.first) % FOLDS
        return self.edges.searchsorted(sample.moments, "right") % FOLDS

    def seen(self, inside: NDArray[np.float64]) -> NDArray[np.float64]:
        """Turn [n, FOLDS] sums into the [n, FOLDS + 1] that each fold sees, and then of all."""
        if self.look_back:
            return np.pad(inside.cumsum(1), ((0, 0), (1, 0)))
        return np.asarray(inside.sum(1, keepdims=True) - np.pad(inside, ((0, 0), (0, 1))))


def choose_folds(
    sample: RowSample,
    crosses: Sequence[Cross],
    earlier: RowSample,
    later: RowSample | None,
    is_timed: bool = False,
) -> Folds:
    """Without times, choose so that `earlier` rows find as many rows with their keys as later ones.

    Rows that share an outcome share a moment, and so always take blocks.
    """
    if sample.moments is None:
        return Folds()
    tenths = _starts(sample.moments, -(-len(sample.moments) // FOLDS))
    if is_timed and (tenths > sample.moments.min()).sum() >= _FEWEST_PERIODS - 1:
        return Folds(tenths, look_back=True)
    if later is None:
        return Folds(tenths if sample.is_grouped else None)
    spread, later = earlier.spread(_ROWS), later.spread(_LATER_ROWS)
    folds = [choice.of(spread) for choice in _choices(earlier)]
    distances = np.mean([_distances(spread, later, cross, folds) for cross in crosses], 0)
    distances[0] -= _CLEARLY_CLOSER
    return _choices(sample)[int(distances.argmin())]


def _starts(moments: NDArray[np.float64], length: int) -> NDArray[np.float64]:
    return np.unique(np.sort(moments)[length::length])


def _choices(sample: RowSample) -> list[Folds]:
    assert sample.moments is not None
    lengths = (-(-len(sample.moments) // FOLDS), _SHORT_BLOCK)
    blocks = [Folds(_starts(sample.moments, length)) for length in lengths]
    return blocks if sample.is_grouped else [Folds(), *blocks]


def _distances(
    sample: RowSample, later: RowSample, cross: Cross, choices: Sequence[NDArray[np.intp]]
) -> list[float]:
    """Return how far the mean logarithm of a row's count lies from that of a later row."""
    (keys, rows), (later_keys, _) = sample.keys(0, cross), later.keys(0, cross)
    distinct, places = numbered(np.r_[keys, later_keys])
    places, later_places = np.split(places, [len(keys)])
    counts = np.bincount(places, minlength=len(distinct))
    wanted = np.log1p(counts[later_places] * (1 - 1 / FOLDS)).sum() / max(1, len(later_keys))

    def found(folds: NDArray[np.intp]) -> float:
        cells = places * FOLDS + folds[rows]
        return float(np.log1p(counts[places] - np.bincount(cells)[cells]).sum() / max(1, len(keys)))

    return [abs(found(folds) - wanted) for folds in choices]
