"""Deep and cross networks."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from prectr.modules.interaction import Defaults, Interaction
from prectr.modules.layers.cross import CrossNetV1, CrossNetV2
from prectr.modules.layers.mlp import MLP


class CrossNet(Interaction):
    """DCN's cross layers alone: x <- x0 (w.x) + b + x (Wang et al., 2017)."""

    class Config(Interaction.Config):
        cross_layers: PositiveInt = 3
        """The number of cross layers."""

    defaults = Defaults(epochs=30, patience=10)  # Without an MLP it learns slowly.

    def __init__(self, config: Config, fields: int, width: int) -> None:
        super().__init__(output_dim=fields * width)
        self.cross = CrossNetV1(fields * width, config.cross_layers)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map [B, F, D] embeddings to [B, F * D]."""
        q: Tensor = self.cross(embeddings.flatten(1))
        return q


class DCN(CrossNet):
    """Cross layers of rank one beside an MLP (Wang et al., 2017)."""

    class Config(MLP.Config, CrossNet.Config):
        pass

    defaults = Defaults()

    def __init__(self, config: Config, fields: int, width: int) -> None:
        super().__init__(config, fields, width)
        self.mlp = MLP(config, fields * width)
        self.output_dim += self.mlp.output_dim

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map [B, F, D] embeddings to [B, F * D + last hidden size]."""
        return torch.cat([super().forward(embeddings), self.mlp(embeddings.flatten(1))], dim=1)


class DCNv2(Interaction):
    """Cross layers of full rank, beside an MLP or below it (Wang et al., 2021)."""

    class Config(DCN.Config):
        structure: Literal["parallel", "stacked"] = "parallel"
        """Whether the MLP stands beside the cross layers or on top of them."""

    def __init__(self, config: Config, fields: int, width: int) -> None:
        size, stacked = fields * width, config.structure == "stacked"
        super().__init__(output_dim=config.hidden[-1] + (0 if stacked else size))
        self.stacked = stacked
        self.cross = CrossNetV2(size, config.cross_layers)
        self.mlp = MLP(config, size)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map [B, F, D] embeddings to [B, F * D (if parallel) + last hidden size]."""
        first = embeddings.flatten(1)
        crossed = self.cross(first)
        parts = [self.mlp(crossed)] if self.stacked else [crossed, self.mlp(first)]
        return torch.cat(parts, dim=1)
