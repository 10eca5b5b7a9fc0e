"""The part of a model that pretraining hands on to finetuning."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from prectr.modules.interaction import Interaction
from prectr.modules.schema import Schema
from prectr.modules.tables import Tables

INIT_STD = 0.01


class Encoding(NamedTuple):
    embeddings: Tensor
    """[B, F, D]."""
    q: Tensor
    """[B, Q]."""


class Mask(nn.Module):
    """MAP's <MASK> token: one learned vector for all fields."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.randn(width) * INIT_STD)

    def forward(self, embeddings: Tensor, masked: Tensor | None) -> Tensor:
        if masked is not None:
            embeddings = torch.where(masked[..., None], self.vector, embeddings)
        # One cast here keeps an interaction's element-wise steps in the reduced precision too.
        device = embeddings.device.type
        if torch.is_autocast_enabled(device):
            return embeddings.to(torch.get_autocast_dtype(device))
        return embeddings


class Backbone(nn.Module):
    """The tables and an interaction."""

    def __init__(self, schema: Schema, width: int, interaction: Interaction) -> None:
        super().__init__()
        self.tables = Tables(dict(zip(schema.keys, schema.sizes, strict=True)), width, INIT_STD)
        self.mask = Mask(width)
        self.interaction = interaction

    def forward(self, features: KeyedJaggedTensor, masked: Tensor | None = None) -> Encoding:
        embeddings = self.mask(self.tables(features), masked)
        return Encoding(embeddings, self.interaction(embeddings))
