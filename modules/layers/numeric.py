"""Layers that embed a field's floats. Each maps [B] ids and [B, floats] to [B, D]."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from prectr.modules.schema import FIRST_VALUE

_COUNTS_HIDDEN = 64
_INIT_STD = 0.01


class PiecewiseLinear(nn.Module):
    """A linear map of a number's piecewise-linear encoding (Gorishniy et al., 2022).

    That encoding is 1 for each bucket below the number's, and its position within its own. The
    result is centred, and is zero for a missing number, which so stays apart from every value.
    """

    def __init__(self, buckets: int, width: int) -> None:
        super().__init__()
        # Each bucket starts with the same slope, so the embedding starts as a straight line.
        self.slopes = nn.Parameter((torch.randn(width) * _INIT_STD).repeat(buckets, 1))
        self.scale = 4 / buckets

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        slopes = self.slopes * self.scale
        starts = slopes.cumsum(0) - slopes
        starts = starts - (starts + slopes / 2).mean(0)
        lines = pad(torch.cat([starts, slopes], dim=1), (0, 0, FIRST_VALUE, 0))
        # A word is no number, nor is another field's id that a global replacement brings.
        ids = torch.where(ids < lines.shape[0], ids, 0).clamp(min=0)
        start, slope = embedding(ids, lines).chunk(2, dim=1)
        return torch.addcmul(start, slope, positions)


class NumberStack(nn.Module):
    """Compute what several `PiecewiseLinear` layers do, as one matrix product.

    Training calls it, since their many small operators would take longer than the arithmetic.
    """

    edges: Tensor
    centres: Tensor
    scales: Tensor
    ends: Tensor

    def __init__(self, buckets: list[int]) -> None:
        super().__init__()
        counts, pieces = torch.tensor(buckets)[:, None, None], torch.arange(max(buckets))
        buffers = {
            "edges": (pieces + FIRST_VALUE).float(),
            "centres": (counts - pieces - 0.5) / counts,
            "scales": 4 / counts,
            "ends": counts + FIRST_VALUE,
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, slopes: list[Tensor], ids: Tensor, positions: Tensor) -> Tensor:
        """Map each layer's slopes, and the [N, B] ids and positions, to [N, B, D]."""
        ids = ids[..., None]
        encoded = (ids - self.edges).add_(positions[..., None]).clamp_(0, 1).sub_(self.centres)
        encoded *= ((ids >= FIRST_VALUE) & (ids < self.ends)) * self.scales
        longest = len(self.edges)
        padded = [pad(s, (0, 0, 0, longest - len(s))) if len(s) < longest else s for s in slopes]
        with torch.autocast(ids.device.type, enabled=False):
            return torch.bmm(encoded, torch.stack(padded))


class Projection(nn.Module):
    """A linear map of a standardised vector, which is all zeros where it is missing."""

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(length, width, bias=False)
        nn.init.normal_(self.linear.weight, std=10 * _INIT_STD / length**0.5)

    def forward(self, ids: Tensor, vectors: Tensor) -> Tensor:
        projected: Tensor = self.linear(vectors)
        return projected


class CountsNetwork(nn.Module):
    """A small MLP over logarithms of counts and ages."""

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(length, _COUNTS_HIDDEN)
        self.output = nn.Linear(_COUNTS_HIDDEN, width, bias=False)

    def forward(self, ids: Tensor, counts: Tensor) -> Tensor:
        # In bf16, the logarithms of neighbouring ages would be equal.
        with torch.autocast(counts.device.type, enabled=False):
            embedded: Tensor = self.output(self.hidden(counts / 2).relu()) * 10 * _INIT_STD
        return embedded
