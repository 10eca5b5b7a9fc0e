"""xDeepFM."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from prectr.modules.interactions.wdl import WideAndDeep
from prectr.modules.settings import CommaList


class XDeepFM(WideAndDeep):
    """A compressed interaction network beside wide and deep parts (Lian et al., 2018)."""

    class Config(WideAndDeep.Config):
        cin: CommaList[PositiveInt] = Field((16, 16), min_length=1)
        """The number of feature maps in each layer of the compressed interaction network."""

    def __init__(self, config: Config, fields: int, width: int) -> None:
        super().__init__(config, fields, width)
        self.output_dim += sum(config.cin)
        self.cin = nn.ModuleList(
            nn.Linear(before * fields, maps, bias=False)
            for before, maps in zip((fields, *config.cin), config.cin, strict=False)
        )

    def forward(self, embeddings: Tensor, first_order: Tensor) -> Tensor:
        """Return q, of shape [B, F + last hidden size + all feature maps]."""
        parts = [super().forward(embeddings, first_order)]
        first = maps = embeddings.mT.contiguous()  # [B, D, F]
        *layers, last = self.cin
        for layer in layers:
            maps = layer((maps[..., None] @ first[..., None, :]).flatten(2))
            parts.append(maps.sum(1))
        # Only the sum of the last maps is used, and that can be taken before the layer.
        return torch.cat([*parts, last((maps.mT @ first).flatten(1))], dim=1)
