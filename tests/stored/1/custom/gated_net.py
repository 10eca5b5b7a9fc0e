"""A user's model, with a setting, a buffer and a further table."""

import torch

from prectr.modules.interaction import Interaction


class GatedNet(Interaction):
    """An MLP over gated embeddings, beside first-order weights."""

    class Config(Interaction.Config):
        size: int = 64

    def __init__(self, config, fields, width):
        super().__init__(output_dim=config.size + fields, tables={"first_order": 1})
        self.gate = torch.nn.Linear(width, width)
        self.mlp = torch.nn.Sequential(
            torch.nn.Linear(fields * width, config.size, bias=False),
            torch.nn.BatchNorm1d(config.size),
            torch.nn.ReLU(),
        )

    def forward(self, embeddings, first_order):
        gated = embeddings * self.gate(embeddings).sigmoid()
        return torch.cat([self.mlp(gated.flatten(1)), first_order.flatten(1)], dim=1)
