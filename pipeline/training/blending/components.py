"""The principal components of a source's views, on which a probe is fitted.

Under one ridge penalty, a direction's variance is its prior weight. So each view gets a fixed share
of the variance, whatever its width and scale. Validation rows chose the shares.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from prectr.modules.probe import Views

COMPONENTS = 512
_VARIANCES = {"logits": 0.0, "indicators": 0.0, "q": 0.4, "embeddings": 0.6, "ranks": 0.25}
_FLOOR = 0.1
"""A rank's piece is divided by its deviation, which counts as at least this share of the mean."""


def _scales(name: str, view: Tensor) -> Tensor:
    variances = view.var(0) if view.numel() else view.new_zeros(view.shape[1])
    if not variances.sum() > 1e-12:
        return torch.zeros_like(variances)
    scales = (variances > 0).float()
    if name == "ranks":  # Large amounts are rare, and tell much.
        scales /= (variances + _FLOOR * variances[variances > 0].mean()).sqrt()
    return scales * (_VARIANCES[name] / (variances * scales**2).sum()).sqrt()


def principal_components(samples: Sequence[Views]) -> list[Tensor]:
    """Return for each source the [its width, components] matrix, whose products add up."""
    views = [pair for sample in samples for pair in sample._asdict().items()]
    scales = torch.cat([_scales(name, view) for name, view in views]) / len(samples) ** 0.5
    rows = torch.cat([view for _, view in views], dim=1)[:, scales > 0]
    rows = (rows - rows.mean(0)) * scales[scales > 0]
    basis = torch.eye(rows.shape[1])
    if rows.shape[1] > COMPONENTS:
        # Two rounds of subspace iteration span the leading components, in no particular basis.
        covariance = rows.T @ rows
        basis = torch.randn(len(basis), COMPONENTS, generator=torch.Generator().manual_seed(0))
        for _ in range(2):
            basis = torch.linalg.qr(covariance.double() @ basis.double())[0].float()
    matrix = basis.new_zeros(len(scales), basis.shape[1])
    matrix[scales > 0] = basis * scales[scales > 0, None]
    return list(matrix.split([sum(view.shape[1] for view in sample) for sample in samples]))
