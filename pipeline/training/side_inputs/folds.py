"""Dealing the training rows into the folds of their target statistics.

The rows of one impression share one click. In different folds they would tell each other's labels,
which no later row can count on. But blocks of a file that is sorted by user would hide what other
rows know of a user, which later rows do get. So the validation rows decide, without their labels.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from prectr.modules.side_inputs.statistics import FOLDS
from prectr.pipeline.training.side_inputs.crosses import Cross
from prectr.pipeline.training.side_inputs.sample import RowSample, numbered

_ROWS, _LATER_ROWS = 1 << 18, 1 << 16
_SHORT_BLOCK = 64
_CLEARLY_CLOSER = 0.01


def choose_edges(
    sample: RowSample, crosses: Sequence[Cross], earlier: RowSample, later: RowSample | None
) -> NDArray[np.float64] | None:
    """Return the moments at which blocks of rows start, or None for folds of random rows.

    The choice is that under which `earlier` rows find as many rows with their keys as later ones
    do. Rows that share an outcome share a moment, and so always take blocks.
    """
    if sample.moments is None or not (later or sample.is_grouped):
        return None
    choices = _choices(sample)
    if later is None:
        return choices[0]
    spread, later = earlier.spread(_ROWS), later.spread(_LATER_ROWS)
    folds = list(map(spread.folds, _choices(earlier)))
    distances = np.mean([_distances(spread, later, cross, folds) for cross in crosses], 0)
    distances[0] -= _CLEARLY_CLOSER
    return choices[int(distances.argmin())]


def _choices(sample: RowSample) -> list[NDArray[np.float64] | None]:
    assert sample.moments is not None
    moments = np.sort(sample.moments)
    lengths = (-(-len(moments) // FOLDS), _SHORT_BLOCK)
    blocks = [np.unique(moments[length::length]) for length in lengths]
    return [*blocks] if sample.is_grouped else [None, *blocks]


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
