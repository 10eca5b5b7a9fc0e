"""Logistic regression with a ridge penalty that cross-validation chooses.

Each fold's model is one Newton step from the whole model (Rad and Maleki, 2020), so that all folds
together cost about as much as one fit.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

_PENALTIES = (100, 10, 3, 1, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
_PATIENCE = 2
_NEWTON_STEPS = 12
_CONVERGED = 0.03
"""The mean change of a logit below which no further step is taken."""


class Ridge(NamedTuple):
    weights: Tensor
    intercept: float
    out_of_fold: Tensor
    """Each row's logit, by the model that has not seen its fold."""
    penalty: float

    def __call__(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weights + self.intercept


def fit_ridge(
    labels: Tensor, weights: Tensor, folds: Tensor, inputs: Tensor, fixed: Tensor
) -> Ridge:
    """Fit [rows, width] inputs, of which the first have these `fixed` penalties."""
    means = inputs.mean(0)
    members = [(folds == fold).nonzero()[:, 0] for fold in folds.unique()]
    parts = [(pad(inputs[m] - means, (0, 1), value=1), labels[m], weights[m]) for m in members]
    found = torch.zeros(inputs.shape[1] + 1)
    found[-1] = ((labels @ weights + 0.5) / (weights.sum() + 1)).logit()
    fits: list[tuple[float, Ridge]] = []
    for penalty in _PENALTIES:
        penalties = torch.full_like(found, penalty)
        penalties[: len(fixed)], penalties[-1] = fixed, 0.01
        found, without = _newton(parts, found, penalties)
        logits = torch.empty_like(labels)
        for rows, (of_fold, _, _), model in zip(members, parts, without, strict=True):
            logits[rows] = of_fold @ model
        loss = binary_cross_entropy_with_logits(logits, labels, weights).item()
        fits.append(
            (loss, Ridge(found[:-1], float(found[-1] - means @ found[:-1]), logits, penalty))
        )
        best = min(range(len(fits)), key=lambda number: fits[number][0])
        if len(fits) > best + _PATIENCE:
            break
    return fits[best][1]


def _newton(
    parts: list[tuple[Tensor, Tensor, Tensor]], found: Tensor, penalties: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Go on from `found`, and return the model of all folds and that without each."""
    for _ in range(_NEWTON_STEPS):
        start, gradients, hessians = found, [], []
        for inputs, labels, weights in parts:
            scores = (inputs @ start).sigmoid()
            gradients.append(((labels - scores) * weights) @ inputs)
            scaled = inputs * (weights * scores * (1 - scores)).sqrt()[:, None]
            hessians.append((scaled.T @ scaled).double())
        gradient = torch.stack(gradients).sum(0) - penalties * start
        hessian = torch.stack(hessians).sum(0) + penalties.diag()
        step = _solved(hessian, gradient)
        change = float(torch.cat([inputs @ step for inputs, _, _ in parts]).abs().mean())
        found = start + step / max(1, change)
        if change < _CONVERGED:
            break
    pairs = zip(hessians, gradients, strict=True)
    return found, [start + _solved(hessian - own, gradient - its) for own, its in pairs]


def _solved(matrix: Tensor, vector: Tensor) -> Tensor:
    solution: Tensor = torch.linalg.solve(matrix, vector.double())
    return solution.float()
