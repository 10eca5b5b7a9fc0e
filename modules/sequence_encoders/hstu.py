"""Hierarchical sequential transduction units."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from prectr.modules.layers.attention import check_heads
from prectr.modules.sequence_encoder import HistoryShape, SequenceEncoder


class HSTU(SequenceEncoder):
    """Causal, gated, pointwise attention over the items and then the target (Zhai et al., 2024).

    The result is the target's final state. The relative bias is of positions alone, as a history
    holds no times.
    """

    def __init__(self, shape: HistoryShape) -> None:
        super().__init__(shape)
        heads = shape.heads or math.gcd(shape.width, 2)
        check_heads(shape.width, heads, "model.sequence_heads")
        self.units = nn.ModuleList(
            Unit(shape.width, heads, shape.length + 1) for _ in range(shape.layers or 2)
        )

    def forward(self, items: Tensor, target: Tensor, real: Tensor) -> Tensor:
        state = torch.cat([target[:, None], items], dim=1)
        real = nn.functional.pad(real, (1, 0), value=True)
        for depth, unit in enumerate(self.units, start=1):
            # Of the last unit, only the target's state is used.
            state = unit(state, real, state[:, :1] if depth == len(self.units) else state)
        return state[:, 0]


class Unit(nn.Module):
    """One layer, by the paper's equations 1 to 3, with a residual."""

    def __init__(self, width: int, heads: int, places: int) -> None:
        super().__init__()
        self.heads, self.places = heads, places
        self.input_norm, self.attention_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.gate_and_query = nn.Linear(width, 2 * width)
        self.key_and_value = nn.Linear(width, 2 * width)
        self.bias = nn.Parameter(torch.zeros(places))
        self.output = nn.Linear(width, width)

    def forward(self, state: Tensor, real: Tensor, asking: Tensor) -> Tensor:
        """Return the new state of `asking`, which is `state` or its first positions."""
        gate, query = silu(self.gate_and_query(self.input_norm(asking))).chunk(2, dim=2)
        key, value = silu(self.key_and_value(self.input_norm(state))).chunk(2, dim=2)
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (query, key, value)
        )
        places = torch.arange(state.shape[1], device=state.device)
        age = places - places[: asking.shape[1], None]
        visible = (age >= 0) & real[:, None, None]
        weights = silu(query @ key.mT + self.bias[age.clamp(min=0)]) * visible / self.places
        attended = (weights @ value).transpose(1, 2).flatten(2)
        output: Tensor = asking + self.output(self.attention_norm(attended) * gate)
        return output
