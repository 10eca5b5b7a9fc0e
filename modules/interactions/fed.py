"""FED."""

import torch
from torch import Tensor

from prectr.modules.interaction import Interaction
from prectr.modules.layers.attention import SelfAttention
from prectr.modules.layers.mlp import MLP


class FED(Interaction):
    """Attention over the dimensions, then over the fields and beside an MLP (Zhao et al., 2020)."""

    class Config(MLP.Config):
        pass

    def __init__(self, config: Config, fields: int, width: int) -> None:
        super().__init__(output_dim=2 * fields * width + config.hidden[-1])
        self.over_dimensions = SelfAttention(fields, fields)
        self.over_fields = SelfAttention(width, width)
        self.mlp = MLP(config, fields * width)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map [B, F, D] embeddings to [B, 2 * F * D + last hidden size]."""
        related = self.over_dimensions(embeddings.mT).mT + embeddings
        flat, attended = related.flatten(1), self.over_fields(related) + related
        return torch.cat([flat, attended.flatten(1), self.mlp(flat)], dim=1)
