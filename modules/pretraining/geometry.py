"""CL4CTR's feature alignment and field uniformity (Wang et al., 2023), without forming pairs.

Both take [B, F, D] embeddings, and [F] `sizes`: how many features each field's rows stand for.
"""

from torch import Tensor
from torch.nn.functional import normalize


def alignment(embeddings: Tensor, real: Tensor, sizes: Tensor) -> Tensor:
    """Return the mean squared distance within a field, over pairs of rows that [B] `real` marks.

    It is twice the unbiased variance, summed over the width.
    """
    count, real = real.sum(), real[:, None, None]
    mean = (embeddings * real).sum(0) / count.clamp(min=1)
    variances = ((embeddings - mean).square() * real).sum((0, 2)) / (count - 1).clamp(min=1)
    return 2 * (variances * sizes.square()).sum() / sizes.square().sum()


def uniformity(embeddings: Tensor, sizes: Tensor) -> Tensor:
    """Return, for each of the B rows, the mean cosine between two of its fields."""
    units = normalize(embeddings, dim=2, eps=1e-6) * sizes[:, None]
    # Each field against the sum of those before it. Subtracting the squares from the square of
    # the sum would lose every digit where one field is far larger than the rest.
    cosines = (units[:, 1:] * units.cumsum(1)[:, :-1]).sum((1, 2))
    return cosines / (sizes[1:] * sizes.cumsum(0)[:-1]).sum().clamp(min=1)
