"""DLRM."""

import torch
from torch import Tensor, nn

from prectr.modules.interaction import Interaction
from prectr.modules.layers.mlp import MLP
from prectr.modules.layers.pairs import Pairs


class DLRM(Interaction):
    """An MLP over the inner products of all pairs (Naumov et al., 2019)."""

    class Config(MLP.Config):
        pass

    def __init__(self, config: Config, fields: int, width: int) -> None:
        super().__init__(output_dim=config.hidden[-1])
        # Numbers are bucketed into fields, and a bottom MLP without inputs gives a constant.
        self.bottom = nn.Parameter(torch.randn(width) / width)
        self.pairs = Pairs(fields + 1)
        self.mlp = MLP(config, width + self.pairs.count)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map [B, F, D] embeddings to [B, last hidden size]."""
        bottom = self.bottom.to(embeddings.dtype).expand(embeddings.shape[0], -1)
        vectors = torch.cat([bottom[:, None], embeddings], dim=1)
        q: Tensor = self.mlp(torch.cat([bottom, self.pairs.inner(vectors, vectors)], dim=1))
        return q
