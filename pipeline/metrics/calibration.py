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
from prectr.pipeline.metrics.auc import FEWEST_OF_A_CLASS

FEWEST_ROWS = 100
_RATE_TOLERANCE = 0.05
"""The share of the click rate by which the mean score may miss it without a correction."""
_SLOPES = (0.01, 100.0)
_LEAST_GAIN = 0.005
"""The share of the logloss that a slope must save, to be used."""
_SIGNIFICANT = 3.0
"""The standard errors from which a difference is not put down to chance."""

Logits = NDArray[np.float64]


class Clicks(NamedTuple):
    """The clicks among some rows."""

    positives: int
    rows: int

    @property
    def rate(self) -> float:
        return self.positives / self.rows


def target_rate(train: Clicks, valid: Clicks) -> float:
    """Choose the click rate that the mean score should have.

    A few hundred validation rows miss the true rate by a tenth or more, so the training rows count
    too, unless the two rates differ by more than chance. Then the validation rows' rate holds.
    """
    pooled = Clicks(train.positives + valid.positives, train.rows + valid.rows).rate
    error = math.sqrt(pooled * (1 - pooled) * (1 / train.rows + 1 / valid.rows))
    return pooled if abs(train.rate - valid.rate) < _SIGNIFICANT * error else valid.rate


def fit_calibration(logits: Logits, clicked: NDArray[np.bool_], rate: float) -> Calibration | None:
    """Fit the line that brings the mean score to `rate`, or return None if none is called for."""
    if len(logits) < FEWEST_ROWS or min(clicked.sum(), (~clicked).sum()) < FEWEST_OF_A_CLASS:
        return None
    slope = _slope(logits, clicked)
    if slope == 1 and abs(expit(logits).mean() / rate - 1) <= _RATE_TOLERANCE:
        return None
    return Calibration(slope=slope, intercept=_intercept(slope * logits, rate))


def _intercept(logits: Logits, rate: float) -> float:
    """Find the shift after which the mean score is `rate`."""
    low, high = logit(rate) - logits.max() - 1, logit(rate) - logits.min() + 1
    return float(brentq(lambda shift: expit(logits + shift).mean() - rate, low, high))


def _slope(logits: Logits, clicked: NDArray[np.bool_]) -> float:
    """Find the slope of the least logloss, or return 1 where that is about as good."""

    def loss(log_slope: float) -> float:
        scaled = math.exp(log_slope) * logits
        shifted = scaled + _intercept(scaled, float(clicked.mean()))
        return float(np.logaddexp(0, np.where(clicked, -shifted, shifted)).sum())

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
