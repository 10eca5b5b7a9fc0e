"""A confidence interval for a gain in AUC, over both seeds and test rows.

Every seed is tested on the same rows, so more seeds do not average the rows' luck away. As in
Obuchowski and Rockette's model of readers and cases, the variance is that of the seeds, plus the
covariance that two seeds' gains have through the rows. DeLong's placements give the latter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from prectr.pipeline.metrics.auc import RowWeights, placements

CONFIDENCE = 0.95
Logits = Sequence[NDArray[np.floating]]
"""Each seed has one array of logits, and all are for the same rows."""


class Gain(NamedTuple):
    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "gain" if self.low > 0 else "loss" if self.high < 0 else "no detectable gain"


def rows_variance(
    arm: Logits, scratch: Logits, clicked: NDArray[np.bool_], weights: RowWeights = None
) -> float:
    """Return the mean covariance of two seeds' gains, over draws of so many test rows."""
    gains = np.array(
        [
            placements(logits, clicked, weights) - placements(base, clicked, weights)
            for logits, base in zip(arm, scratch, strict=True)
        ]
    )

    def covariance_of_means(rows: NDArray[np.bool_]) -> NDArray[np.float64]:
        terms = gains[:, rows]
        if weights is not None:
            # A row moves a weighted mean by its weight times its distance from that mean.
            relative = weights[rows] / weights[rows].mean()
            terms = relative * (terms - np.average(terms, 1, relative, keepdims=True))
        covariance: NDArray[np.float64] = np.cov(terms) / rows.sum()
        return covariance

    matrix = covariance_of_means(clicked) + covariance_of_means(~clicked)
    return max(0.0, float(np.asarray(matrix)[np.triu_indices(len(gains), 1)].mean()))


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
