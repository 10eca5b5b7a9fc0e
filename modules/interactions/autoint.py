"""AutoInt."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from prectr.modules.interaction import Interaction
from prectr.modules.layers.attention import SelfAttention
from prectr.modules.layers.mlp import MLP


class AutoInt(Interaction):
    """Multi-head self-attention over the fields, with residuals (Song et al., 2019)."""

    class Config(Interaction.Config):
        layers: PositiveInt = 3
        """The number of interaction layers."""
        heads: PositiveInt = 2
        """The number of attention heads."""
        attention_dim: PositiveInt = 16
        """The width of each attention head."""

    def __init__(self, config: Config, fields: int, width: int) -> None:
        size = config.heads * config.attention_dim
        super().__init__(output_dim=fields * size)
        inputs = [width, *[size] * (config.layers - 1)]
        self.attentions = nn.ModuleList(SelfAttention(dim, size, config.heads) for dim in inputs)
        self.residuals = nn.ModuleList(nn.Linear(dim, size, bias=False) for dim in inputs)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map [B, F, D] embeddings to [B, F * heads * attention_dim]."""
        for attention, residual in zip(self.attentions, self.residuals, strict=True):
            embeddings = (attention(embeddings) + residual(embeddings)).relu()
        return embeddings.flatten(1)


class AutoIntPlus(AutoInt):
    """AutoInt beside an MLP (Song et al., 2019)."""

    class Config(MLP.Config, AutoInt.Config):
        pass

    def __init__(self, config: Config, fields: int, width: int) -> None:
        super().__init__(config, fields, width)
        self.mlp = MLP(config, fields * width)
        self.output_dim += self.mlp.output_dim

    def forward(self, embeddings: Tensor) -> Tensor:
        return torch.cat([super().forward(embeddings), self.mlp(embeddings.flatten(1))], dim=1)
