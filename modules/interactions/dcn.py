"""Deep and cross networks."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from prectr.modules.interaction import Interaction
from prectr.modules.layers.mlp import MLP


class DCNv2(Interaction):
    """Bounded-degree feature crosses beside an MLP (Wang et al., 2021, equation 1)."""

    class Config(MLP.Config):
        cross_layers: PositiveInt = 3

    def __init__(self, config: Config, fields: int, width: int) -> None:
        size = fields * width
        super().__init__(output_dim=size + config.hidden[-1])
        # TorchRec's CrossNet is slower, and its bias is a matrix that weight decay would shrink.
        self.cross = nn.ModuleList(nn.Linear(size, size) for _ in range(config.cross_layers))
        self.mlp = MLP(config, size)

    def forward(self, embeddings: Tensor) -> Tensor:
        """[B, F, D] -> [B, F * D + last hidden size]."""
        first = crossed = embeddings.flatten(1)
        for layer in self.cross:
            crossed = torch.addcmul(crossed, first, layer(crossed))
        return torch.cat([crossed, self.mlp(first)], dim=1)
