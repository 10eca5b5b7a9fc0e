"""Transformer."""

from typing import Literal

from pydantic import PositiveInt
from torch import Tensor

from prectr.modules.interaction import Interaction
from prectr.modules.layers.transformer import TransformerStack


class Transformer(Interaction):
    """Encoder layers over the fields, post-norm (Vaswani et al., 2017) or pre-norm."""

    class Config(Interaction.Config):
        layers: PositiveInt = 3
        """The number of interaction layers."""
        heads: PositiveInt = 1
        """The number of attention heads."""
        norm: Literal["post", "pre"] = "post"
        """Whether layer normalisation comes after or before each block."""

    def __init__(self, config: Config, fields: int, width: int) -> None:
        super().__init__(output_dim=fields * width)
        self.stack = TransformerStack(
            width, config.layers, config.heads, 4 * width, config.dropout, config.norm == "pre"
        )

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map [B, F, D] embeddings to [B, F * D]."""
        q: Tensor = self.stack(embeddings).flatten(1)
        return q
