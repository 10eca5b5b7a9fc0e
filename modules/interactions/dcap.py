"""DCAP."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d

from prectr.modules.interaction import Interaction
from prectr.modules.layers.attention import MultiHeadAttention
from prectr.modules.layers.mlp import MLP
from prectr.modules.layers.pairs import Pairs


class DCAP(Interaction):
    """Products of attended fields with the embeddings, below an MLP (Chen et al., 2021)."""

    class Config(MLP.Config):
        layers: PositiveInt = 2
        """The number of interaction layers."""
        heads: PositiveInt = 1
        """The number of attention heads."""

    pooling: Tensor

    def __init__(self, config: Config, fields: int, width: int) -> None:
        super().__init__(output_dim=config.hidden[-1])
        self.pairs = Pairs(fields)
        self.attentions = nn.ModuleList(
            MultiHeadAttention(width, config.heads) for _ in range(config.layers)
        )
        # This matrix average-pools the pairs down to as many as there are fields.
        pooling = adaptive_avg_pool1d(torch.eye(self.pairs.count), fields).T
        self.register_buffer("pooling", pooling, persistent=False)
        self.mlp = MLP(config, fields * width + config.layers * self.pairs.count)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map [B, F, D] embeddings to [B, last hidden size]."""
        state, parts = embeddings, [embeddings.flatten(1)]
        for depth, attention in enumerate(self.attentions, start=1):
            attended = attention(state)
            parts.append(self.pairs.inner(attended, embeddings))
            if depth < len(self.attentions):
                products = torch.mul(*self.pairs(attended, embeddings))
                state = (
                    (self.pooling @ products.flatten(1))
                    .view(-1, *products.shape[1:])
                    .transpose(0, 1)
                )
        q: Tensor = self.mlp(torch.cat(parts, dim=1))
        return q
