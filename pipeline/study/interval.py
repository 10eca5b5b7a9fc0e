"""A confidence interval for a gain in AUC, over both seeds and test rows.

Every seed is tested on the same rows, so more seeds do not average the rows' luck away. As in
Obuchowski and Rockette's model of readers and cases, the variance is that of the seeds, plus the
covariance that two seeds' gains have through the rows. DeLong's placements give the latter.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from prectr.pipeline.metrics.auc import RowWeights, placements
from prectr.pipeline.metrics.paired import CONFIDENCE, Gain, covariance_of_gains

Logits = Sequence[NDArray[np.floating]]
"""Each seed has one array of logits, and all are for the same rows."""


def rows_variance(
    arm: Logits, scratch: Logits, clicked: NDArray[np.bool_], weights: RowWeights = None
) -> float:
    """Return the mean covariance of two seeds' gains, over draws of so many test rows."""
    place = partial(placements, clicked=clicked, weights=weights)
    gains = np.array([place(own) - place(base) for own, base in zip(arm, scratch, strict=True)])
    matrix = covariance_of_gains(gains, clicked, weights)
    return max(0.0, float(matrix[np.triu_indices(len(gains), 1)].mean()))


def interval(gains: Sequence[float], of_rows: float, comparisons: int = 1) -> Gain:
    """Return the interval of the seeds' gains. All `comparisons` hold together with `CONFIDENCE`.

    Seeds and rows have separate quantiles. Pooling their degrees of freedom would trust a few seeds
    most just when they agree by chance.
    """
    level = 1 - (1 - CONFIDENCE) / 2 / comparisons
    mean, of_seeds = float(np.mean(gains)), np.var(gains, ddof=1) / len(gains)
    seeds, rows = stdtrit([len(gains) - 1, np.inf], level)
    reach = float(np.sqrt(seeds**2 * of_seeds + rows**2 * of_rows))
    return Gain(mean, mean - reach, mean + reach)
