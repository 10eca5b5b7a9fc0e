"""FGCNN."""

import math

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from prectr.modules.interaction import Interaction
from prectr.modules.interactions.pnn import IPNN
from prectr.modules.settings import CommaList


class FGCNN(Interaction):
    """IPNN over the fields and new ones, which a CNN makes of a second table (Liu et al., 2019)."""

    class Config(IPNN.Config):
        channels: CommaList[PositiveInt] = Field((8, 10, 12, 14), min_length=1)
        """The number of output channels of each convolution."""
        kernel: PositiveInt = 7
        """The number of fields that a convolution spans."""
        pool: PositiveInt = 2
        """The number of fields that max pooling merges into one."""
        new_maps: PositiveInt = 3
        """The number of new feature maps that each layer generates."""

    def __init__(self, config: Config, fields: int, width: int) -> None:
        super().__init__(output_dim=config.hidden[-1], tables={"second": width})
        self.convolutions, self.recombinations = nn.ModuleList(), nn.ModuleList()
        height = total = fields
        for before, channels in zip((1, *config.channels), config.channels, strict=False):
            height = math.ceil(height / config.pool)
            total += height * config.new_maps
            self.convolutions.append(
                nn.Sequential(
                    nn.Conv2d(
                        before,
                        channels,
                        (config.kernel, 1),
                        padding="same",
                        bias=not config.batch_norm,
                    ),
                    nn.BatchNorm2d(channels) if config.batch_norm else nn.Identity(),
                    nn.MaxPool2d((config.pool, 1), ceil_mode=True),
                    nn.Tanh(),  # It commutes with the maximum, and has less to do after it.
                )
            )
            size = height * width
            self.recombinations.append(nn.Linear(channels * size, config.new_maps * size))
        self.classifier = IPNN(config, total, width)

    def forward(self, embeddings: Tensor, second: Tensor) -> Tensor:
        """Return q, of shape [B, last hidden size]."""
        maps, fields = second[:, None], [embeddings]
        for convolve, recombine in zip(self.convolutions, self.recombinations, strict=True):
            maps = convolve(maps)
            fields.append(recombine(maps.flatten(1)).tanh().unflatten(1, (-1, maps.shape[3])))
        q: Tensor = self.classifier(torch.cat(fields, dim=1))
        return q
