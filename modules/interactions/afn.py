"""Adaptive factorization networks."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from prectr.modules.interaction import Interaction
from prectr.modules.layers.mlp import MLP

SMALLEST = 1e-5
"""A floor that keeps the logarithm of an embedding finite."""


class AFNPlus(Interaction):
    """Products of learned powers of the fields, beside a separate DNN (Cheng et al., 2020)."""

    class Config(MLP.Config):
        neurons: PositiveInt = 16
        """The number of logarithmic neurons."""

    def __init__(self, config: Config, fields: int, width: int) -> None:
        super().__init__(output_dim=2 * config.hidden[-1], tables={"second": width})
        norm = nn.BatchNorm1d if config.batch_norm else nn.Identity
        self.log_norm, self.exp_norm = norm(fields), norm(config.neurons)
        # Small powers keep the products near 1 without batch norm too.
        self.powers = nn.Parameter(torch.randn(config.neurons, fields) / fields)
        self.afn = MLP(config, config.neurons * width)
        self.dnn = MLP(config, fields * width)

    def forward(self, embeddings: Tensor, second: Tensor) -> Tensor:
        """Return q, of shape [B, 2 * last hidden size]."""
        logarithms = self.log_norm(embeddings.abs().clamp(min=SMALLEST).log())
        products = self.exp_norm((self.powers @ logarithms).exp())
        return torch.cat([self.afn(products.flatten(1)), self.dnn(second.flatten(1))], dim=1)
