"""FINT."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from prectr.modules.interaction import Interaction
from prectr.modules.layers.mlp import MLP


class FINT(Interaction):
    """Field-aware products, V <- V * (W V0) + u V, below an MLP (Zhao et al., 2022)."""

    class Config(MLP.Config):
        layers: PositiveInt = 3
        """The number of interaction layers."""

    def __init__(self, config: Config, fields: int, width: int) -> None:
        super().__init__(output_dim=config.hidden[-1])
        self.mixes = nn.Parameter(torch.randn(config.layers, fields, fields))
        self.residuals = nn.ParameterList(torch.ones(fields) for _ in range(config.layers))
        self.mlp = MLP(config, fields * width)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map [B, F, D] embeddings to [B, last hidden size]."""
        state = embeddings
        for mix, residual in zip(self.mixes, self.residuals, strict=True):
            state = state * (mix @ embeddings + residual[:, None])
        q: Tensor = self.mlp(state.flatten(1))
        return q
