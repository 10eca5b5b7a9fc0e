"""Hierarchical sequential transduction units."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from prectr.modules.layers.attention import check_heads
from prectr.modules.sequence_encoder import HistoryShape, WindowEncoder, Windows


class HSTU(WindowEncoder):
    """Causal, gated, pointwise attention over the items and then the target (Zhai et al., 2024).

    The result is the target's final state. An event's state serves all the rows that follow it, so
    it must not depend on where their histories start. The layers therefore share the length
    between them: each attends so far back that together they reach the oldest event.
    """

    def __init__(self, shape: HistoryShape) -> None:
        super().__init__(shape)
        heads, layers = shape.heads or math.gcd(shape.width, 2), shape.layers or 2
        check_heads(shape.width, heads, "model.sequence_heads")
        self.span = math.ceil(shape.length / layers) if shape.of_events else shape.length
        self.units = nn.ModuleList(
            Unit(shape.width, heads, self.span + 1, shape.of_events) for _ in range(layers)
        )

    def over(self, windows: Windows, targets: Tensor) -> Tensor:
        items, users = windows.items, windows.users
        places = torch.arange(items.shape[1], device=items.device)
        gaps = places - places[:, None]
        among_items = (gaps >= 0) & (gaps < self.span) & (users[:, :, None] == users[:, None])
        of_targets = windows.visible & (windows.back < self.span)
        for depth, unit in enumerate(self.units, start=1):
            assert isinstance(unit, Unit)
            keys, values = unit.keys_and_values(items)
            targets = unit(targets, keys, values, windows.back + 1, of_targets, windows.ages, True)
            if depth < len(self.units):
                items = unit(items, keys, values, gaps[None], among_items)
        return targets


class Unit(nn.Module):
    """One layer, by the paper's equations 1 to 3, with a residual."""

    def __init__(self, width: int, heads: int, places: int, sees_ages: bool) -> None:
        super().__init__()
        self.heads, self.places = heads, places
        self.input_norm, self.attention_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.gate_and_query = nn.Linear(width, 2 * width)
        self.key_and_value = nn.Linear(width, 2 * width)
        self.bias = nn.Parameter(torch.zeros(places))
        self.age_bias = nn.Parameter(torch.zeros(1)) if sees_ages else None
        self.output = nn.Linear(width, width)

    def keys_and_values(self, state: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = silu(self.key_and_value(self.input_norm(state))).chunk(2, dim=2)
        return self._by_head(keys), self._by_head(values)

    def forward(
        self,
        state: Tensor,
        keys: Tensor,
        values: Tensor,
        gaps: Tensor,
        visible: Tensor,
        ages: Tensor | None = None,
        are_targets: bool = False,
    ) -> Tensor:
        """Return the new [G, N, W] state. `gaps` and `visible` broadcast to [G, N, T]."""
        gate, query = silu(self.gate_and_query(self.input_norm(state))).chunk(2, dim=2)
        query, bias = self._by_head(query), self.bias[gaps.clamp(0, self.places - 1)]
        if ages is not None and self.age_bias is not None:
            bias = bias + self.age_bias * ages
        scores = query @ keys.mT
        attended = (silu(scores + bias[:, None].to(scores.dtype)) * visible[:, None]) @ values
        if are_targets:  # A target attends to itself too, and is no item.
            key, value = self.keys_and_values(state)
            attended = attended + silu((query * key).sum(3, keepdim=True) + self.bias[0]) * value
        attended = attended.transpose(1, 2).flatten(2) / self.places
        output: Tensor = state + self.output(self.attention_norm(attended) * gate)
        return output

    def _by_head(self, state: Tensor) -> Tensor:
        return torch.unflatten(state, 2, (self.heads, -1)).transpose(1, 2)
