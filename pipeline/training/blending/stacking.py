"""Weighing several models' logits by rows that none of them has learnt (Breiman, 1996).

No weight is negative, and few rows move the weights only a little from those of the best model
alone. So the blend is no worse than that model, but for chance.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

Floats = NDArray[np.float64]

_PRIOR = 25.0
"""The precision of the prior on each weight, for logits with a deviation of 1."""
_FLAT = 0.01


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
        best = min(range(len(alone)), key=lambda model: alone[model][0])
        prior = np.eye(len(alone))[best] * alone[best][1][0]
    return np.asarray(_fit(logits, clicked, weights, prior)[1] / np.r_[deviations, 1])


def _fit(
    logits: Floats, clicked: NDArray[np.bool_], weights: Floats, prior: Floats
) -> tuple[float, Floats]:
    means = logits.mean(0)
    inputs = np.c_[logits - means, np.ones(len(logits))]

    def loss(found: Floats) -> tuple[float, Floats]:
        mixed, away = inputs @ found, np.r_[found[:-1] - prior, 0]
        value = weights @ (np.logaddexp(0, mixed) - clicked * mixed) + _PRIOR / 2 * away @ away
        return float(value), (weights * (expit(mixed) - clicked)) @ inputs + _PRIOR * away

    bounds = [*[(0, None)] * len(prior), (-50, 50)]
    exact = {"ftol": 1e-14, "gtol": 1e-8}
    fitted = minimize(loss, np.r_[prior, 0], jac=True, bounds=bounds, options=exact)
    return float(fitted.fun), np.r_[fitted.x[:-1], fitted.x[-1] - means @ fitted.x[:-1]]
