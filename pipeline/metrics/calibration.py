"""Deciding on validation rows whether scores need correcting, and by which line (Platt, 1999).

A model that is right within the rows' noise is left as it is, since a fitted line would only add
that noise to its scores.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq, minimize_scalar
from scipy.special import expit, logit

from prectr.pipeline.checkpoint.manifests import Calibration
from prectr.pipeline.metrics.auc import RowWeights, has_both_classes

FEWEST_ROWS = 100
RATE_TOLERANCE = 0.05
"""The share of the click rate by which the mean score may miss it without a correction."""
_SLOPES = (0.01, 100.0)
_LEAST_GAIN = 0.005
"""The share of the logloss that a slope must save, to be used."""
_SIGNIFICANT = 3.0
"""The standard errors from which a difference is not put down to chance."""

Logits = NDArray[np.float64]


class Clicks(NamedTuple):
    """The clicks among some rows.

    Weighted rows count as the unweighted rows that would have the same click rate and the same
    standard error of it.
    """

    positives: float
    rows: float

    @classmethod
    def effective(cls, sums: NDArray[np.float64]) -> "Clicks":
        """Count rows from their `class_sums`. Weighted rows of one class count as none."""
        (negatives, positives), squares = sums.tolist()
        if sums[0].tolist() == squares:  # Every weight is 1, and so the counts are exact.
            return cls(positives, negatives + positives)
        if not (negatives and positives):
            return cls(0, 0)
        rate = positives / (negatives + positives)
        variance = squares[0] * rate**2 + squares[1] * (1 - rate) ** 2
        rows = negatives * positives / variance
        return cls(rate * rows, rows)

    @property
    def rate(self) -> float:
        return self.positives / self.rows


def class_sums(clicked: NDArray[np.bool_], weights: RowWeights) -> NDArray[np.float64]:
    """Return the weight of the negatives and of the positives, and below them that of squares."""
    squares = None if weights is None else np.square(weights)
    return np.array([np.bincount(clicked, part, 2) for part in (weights, squares)], np.float64)


def target_rate(train: Clicks, valid: Clicks, is_random_split: bool = False) -> float:
    """Choose the click rate that the mean score should have.

    A few hundred validation rows miss the true rate by a tenth or more, so the training rows count
    too, unless the two rates differ by more than chance. Then the validation rows' rate holds.
    After a random split, any difference is chance.
    """
    if not (train.rows and valid.rows):
        return valid.rate if valid.rows else 0.0
    pooled = Clicks(train.positives + valid.positives, train.rows + valid.rows).rate
    if is_random_split:
        return pooled
    error = math.sqrt(pooled * (1 - pooled) * (1 / train.rows + 1 / valid.rows))
    return pooled if abs(train.rate - valid.rate) < _SIGNIFICANT * error else valid.rate


def fit_calibration(
    logits: Logits,
    clicked: NDArray[np.bool_],
    rate: float,
    weights: RowWeights = None,
    tolerance: float = RATE_TOLERANCE,
) -> Calibration | None:
    """Fit the line that brings the mean score to `rate`, or return None if none is called for."""
    if not can_calibrate(clicked, weights):
        return None
    if weights is not None:
        # The test of significance needs weights that add up to the effective number of rows.
        weights = weights * weights.sum() / np.square(weights).sum()
    slope = _slope(logits, clicked, weights)
    # A strong model's mean score follows the mix of these rows, and so must their target.
    own, reach = _plausible(slope * logits, clicked, weights)
    rate = rate if abs(rate - own) <= reach else own
    mean = np.average(expit(logits), weights=weights)
    is_near = abs(mean / rate - 1) <= tolerance and abs(mean - own) <= max(tolerance * own, reach)
    if slope == 1 and is_near:
        return None
    return Calibration(slope=slope, intercept=_intercept(slope * logits, rate, weights))


def can_calibrate(clicked: NDArray[np.bool_], weights: RowWeights) -> bool:
    return len(clicked) >= FEWEST_ROWS and has_both_classes(clicked, weights)


def needed_shift(
    logits: Logits, clicked: NDArray[np.bool_], weights: RowWeights, tolerance: float
) -> float:
    """Return the shift that brings the mean score to the rows' click rate, if it clearly misses."""
    if not can_calibrate(clicked, weights):
        return 0.0
    rate, reach = _plausible(logits, clicked, weights)
    miss = abs(np.average(expit(logits), weights=weights) - rate)
    return _intercept(logits, rate, weights) if miss > max(tolerance * rate, reach) else 0.0


def _plausible(
    logits: Logits, clicked: NDArray[np.bool_], weights: RowWeights
) -> tuple[float, float]:
    """Return the rows' click rate, and how far chance may have taken it from their true scores."""
    shares = np.ones(len(logits)) if weights is None else weights
    shares = shares / shares.sum()
    rate = float(shares @ clicked)
    scores = expit(logits + _intercept(logits, rate, weights))
    return rate, _SIGNIFICANT * math.sqrt(shares**2 @ (scores * (1 - scores)))


def _intercept(logits: Logits, rate: float, weights: RowWeights) -> float:
    """Find the shift after which the mean score is `rate`."""

    def excess(shift: float) -> float:
        return float(np.average(expit(logits + shift), weights=weights)) - rate

    return float(brentq(excess, logit(rate) - logits.max() - 1, logit(rate) - logits.min() + 1))


def _slope(logits: Logits, clicked: NDArray[np.bool_], weights: RowWeights) -> float:
    """Find the slope of the least logloss, or return 1 where that is about as good."""
    rate = float(np.average(clicked, weights=weights))

    def loss(log_slope: float) -> float:
        scaled = math.exp(log_slope) * logits
        shifted = scaled + _intercept(scaled, rate, weights)
        losses = np.logaddexp(0, np.where(clicked, -shifted, shifted))
        return float((losses if weights is None else losses * weights).sum())

    best = minimize_scalar(loss, bounds=np.log(_SLOPES), options={"xatol": 1e-3})
    unscaled, constant = loss(0), loss(-math.inf)
    gain = unscaled - best.fun
    is_clear = 2 * gain > _SIGNIFICANT**2 and gain > _LEAST_GAIN * unscaled
    # A model that is worse than a constant is shrunk towards one, however few the rows.
    return math.exp(best.x) if is_clear or (unscaled > constant and best.x < 0) else 1.0


def shortcomings(metrics: Mapping[str, float], clicks: Clicks) -> Iterator[str]:
    """Describe how a model with these metrics is unfit for use, if it is."""
    if metrics["normalised_entropy"] >= 1:
        yield (
            f"is no better than a constant: its logloss is {metrics['normalised_entropy']:.3f}"
            " times that of the click rate alone"
        )
    ratio = metrics["calibration"]
    by_chance = _SIGNIFICANT * math.sqrt((1 - clicks.rate) / clicks.positives)
    if abs(ratio - 1) > min(max(0.1, by_chance), 0.5):
        yield (
            f"has a mean score of {ratio * clicks.rate:.3g}, where the click rate is"
            f" {clicks.rate:.3g}"
        )
