"""Logistic regression with a ridge penalty that cross-validation chooses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

PENALTIES = (100, 10, 3, 1, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
_PATIENCE = 2
_NEWTON_STEPS = 12
_CONVERGED = 0.05
"""The mean change of a logit below which no further step is taken."""


class Ridge(NamedTuple):
    weights: Tensor
    intercept: float
    out_of_fold: Tensor
    """Each row's logit, by the model that has not seen its fold."""
    penalty: float


class _Fold(NamedTuple):
    inputs: Tensor
    labels: Tensor
    weights: Tensor


def fit_ridge(
    labels: Tensor,
    weights: Tensor,
    folds: Tensor,
    inputs: Tensor,
    fixed: Tensor,
    tried: Sequence[float] = PENALTIES,
) -> Ridge:
    """Fit [rows, width] inputs, of which the first have these `fixed` penalties.

    The others get the best of the penalties `tried`, which start with the strongest.
    """
    means = inputs.mean(0)
    members = [(folds == fold).nonzero()[:, 0] for fold in folds.unique()]
    parts = [_Fold(pad(inputs[m] - means, (0, 1), value=1), labels[m], weights[m]) for m in members]
    rate = (labels @ weights + 0.5) / (weights.sum() + 1)
    models = [pad(rate.logit()[None], (inputs.shape[1], 0))] * len(parts)

    def penalties(penalty: float) -> Tensor:
        return torch.cat(
            [fixed, torch.full((len(means) - len(fixed),), penalty), torch.tensor([0.01])]
        )

    fits: list[tuple[float, Tensor, Tensor]] = []
    for penalty in tried:
        logits = torch.empty_like(labels)
        for fold, rows in enumerate(members):
            models[fold] = _newton(
                parts[:fold] + parts[fold + 1 :], models[fold], penalties(penalty)
            )
            logits[rows] = parts[fold].inputs @ models[fold]
        loss = binary_cross_entropy_with_logits(logits, labels, weights).item()
        fits.append((loss, logits, torch.stack(models).mean(0)))
        best = min(range(len(fits)), key=lambda number: fits[number][0])
        if len(fits) > best + _PATIENCE:
            break
    found = _newton(parts, fits[best][2], penalties(tried[best]))
    return Ridge(found[:-1], float(found[-1] - means @ found[:-1]), fits[best][1], tried[best])


def _newton(parts: Sequence[_Fold], found: Tensor, penalties: Tensor) -> Tensor:
    for _ in range(_NEWTON_STEPS if parts else 0):
        gradient, hessian = -(penalties * found).double(), penalties.diag().double()
        for inputs, labels, weights in parts:
            scores = (inputs @ found).sigmoid()
            gradient += ((labels - scores) * weights) @ inputs
            scaled = inputs * (weights * scores * (1 - scores)).sqrt()[:, None]
            hessian += scaled.T @ scaled
        step = torch.linalg.solve(hessian, gradient).float()
        change = float(torch.cat([part.inputs @ step for part in parts]).abs().mean())
        found = found + step / max(1, change)
        if change < _CONVERGED:
            break
    return found
