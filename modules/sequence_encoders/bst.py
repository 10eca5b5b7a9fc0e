"""The behaviour sequence transformer."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, linear, pad

from prectr.modules.layers.attention import check_heads
from prectr.modules.layers.dropout import Dropout
from prectr.modules.sequence_encoder import HistoryShape, SequenceEncoder


class BST(SequenceEncoder):
    """Transformer blocks over the target and the items together (Chen et al., 2019).

    A learned vector tells each position, where the paper has the time since the item. The outputs
    of all positions are concatenated, as there, and a linear layer brings them to one item's width.
    """

    def __init__(self, shape: HistoryShape) -> None:
        super().__init__(shape)
        width, places = shape.width, shape.length + 1
        heads = shape.heads or math.gcd(width, 2)
        check_heads(width, heads, "model.sequence_heads")
        self.positions = nn.Parameter(torch.randn(places, width) * 0.1)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(shape.layers or 1))
        self.output = nn.Linear(places * width, width, bias=False)

    def forward(self, items: Tensor, target: Tensor, real: Tensor) -> Tensor:
        state, real = torch.cat([target[:, None], items], dim=1), pad(real, (1, 0), value=True)
        state = state + self.positions[: state.shape[1]]
        for block in self.blocks:
            state = block(state, real)
        flat = (state * real[..., None]).flatten(1)
        return linear(flat, self.output.weight[:, : flat.shape[1]])


class Block(nn.Module):
    """Self-attention and a feed-forward network, each with a residual and a layer norm after it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.expand, self.contract = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = Dropout(0.2)

    def forward(self, state: Tensor, real: Tensor) -> Tensor:
        parts = self.project(state).unflatten(2, (3, self.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        scores = query / query.shape[3] ** 0.5 @ key.mT
        weights = scores.masked_fill(~real[:, None, None], -torch.inf).softmax(3)
        attended = self.merge((weights @ value).transpose(1, 2).flatten(2))
        state = self.first_norm(state + self.dropout(attended))
        fed = self.contract(leaky_relu(self.expand(state)))
        output: Tensor = self.second_norm(state + self.dropout(fed))
        return output
