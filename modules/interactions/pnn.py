"""Product-based neural networks."""

import torch
from torch import Tensor

from prectr.modules.interaction import Interaction
from prectr.modules.layers.mlp import MLP
from prectr.modules.layers.pairs import Bilinear, Pairs


class IPNN(Interaction):
    """An MLP over the embeddings and their inner products (Qu et al., 2016)."""

    class Config(MLP.Config):
        pass

    def __init__(self, config: Config, fields: int, width: int) -> None:
        super().__init__(output_dim=config.hidden[-1])
        self.pairs = Pairs(fields)
        self.mlp = MLP(config, fields * width + self.pairs.count)

    def products(self, embeddings: Tensor) -> Tensor:
        """Map [B, F, D] embeddings to [B, P]."""
        return self.pairs.inner(embeddings, embeddings)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map [B, F, D] embeddings to [B, last hidden size]."""
        q: Tensor = self.mlp(torch.cat([embeddings.flatten(1), self.products(embeddings)], dim=1))
        return q


class OPNN(IPNN):
    """An MLP over the embeddings and their kernel-weighted outer products (Qu et al., 2018)."""

    def __init__(self, config: IPNN.Config, fields: int, width: int) -> None:
        super().__init__(config, fields, width)
        self.kernels = Bilinear(fields, width)

    def products(self, embeddings: Tensor) -> Tensor:
        products: Tensor = self.kernels(embeddings).sum(2)
        return products
