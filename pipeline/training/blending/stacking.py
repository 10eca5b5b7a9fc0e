"""Weighing several models' logits by rows that none of them has learnt (Breiman, 1996).

No weight is negative. Each starts from its model's chance of being the best alone (Yao et al.,
2018), and few rows move it only a little. So the blend is no worse than that model, but for chance.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

Floats = NDArray[np.float64]

_PRIOR = 25.0
"""The precision of the prior on each weight, for logits with a deviation of 1."""
_FLAT = 0.01
_DRAWS = 4096


def stack(
    logits: Floats, clicked: NDArray[np.bool_], weights: Floats, prior: Floats | None = None
) -> Floats:
    """Return a weight for each column of [rows, models] logits, and last an intercept."""
    deviations = logits.std(0).clip(min=_FLAT)
    logits = logits / deviations
    if prior is not None:
        prior = prior * deviations
    else:
        alone = [_fit(column[:, None], clicked, weights, np.ones(1)) for column in logits.T]
        slopes, intercepts = np.transpose(alone)
        losses = _losses(logits * slopes + intercepts, clicked[:, None]) * weights[:, None]
        prior = slopes * _chances_of_least(losses)
    return np.asarray(_fit(logits, clicked, weights, prior) / np.r_[deviations, 1])


def _chances_of_least(losses: Floats) -> Floats:
    """Return how often each column of [rows, models] losses would sum to the least in new rows."""
    spread = np.atleast_2d(np.cov(losses.T, ddof=0)) * len(losses)
    sums = np.random.default_rng(0).multivariate_normal(losses.sum(0), spread, _DRAWS, "ignore")
    return np.bincount(sums.argmin(1), minlength=len(spread)) / _DRAWS


def _losses(logits: Floats, clicked: NDArray[np.bool_]) -> Floats:
    return np.asarray(np.logaddexp(0, logits) - clicked * logits)


def _fit(logits: Floats, clicked: NDArray[np.bool_], weights: Floats, prior: Floats) -> Floats:
    means = logits.mean(0)
    inputs = np.c_[logits - means, np.ones(len(logits))]

    def loss(found: Floats) -> tuple[float, Floats]:
        mixed, away = inputs @ found, np.r_[found[:-1] - prior, 0]
        value = weights @ _losses(mixed, clicked) + _PRIOR / 2 * away @ away
        return float(value), (weights * (expit(mixed) - clicked)) @ inputs + _PRIOR * away

    bounds = [*[(0, None)] * len(prior), (-50, 50)]
    exact = {"ftol": 1e-14, "gtol": 1e-8}
    fitted = minimize(loss, np.r_[prior, 0], jac=True, bounds=bounds, options=exact)
    return np.asarray(np.r_[fitted.x[:-1], fitted.x[-1] - means @ fitted.x[:-1]])
