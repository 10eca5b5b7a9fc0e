"""The default model: a committee of small MLPs."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from prectr.modules.interaction import Defaults, Interaction
from prectr.modules.layers.dropout import Dropout
from prectr.modules.layers.mlp import MLP
from prectr.modules.settings import CommaList


class Committee(Interaction):
    """Small MLPs side by side, each over its own columns of the embeddings.

    This computes what an ensemble of DNNs does, with one matrix product for all members of a layer.
    """

    class Config(MLP.Config):
        hidden: CommaList[PositiveInt] = Field((64, 64), min_length=1)
        """The width of each hidden layer of each member."""

    defaults = Defaults(
        embedding_dim=8,
        members=4,
        epochs=4,
        lr=0.01,
        hide_values=True,
        side_inputs=("statistics", "ranks"),
        small_data_rows=10_000,
        blends=True,
    )

    def __init__(self, config: Config, fields: int, width: int, members: int = 1) -> None:
        super().__init__(output_dim=members * config.hidden[-1])
        self.members, self.width = members, width
        inputs = (fields * width, *config.hidden)
        self.layers = nn.Sequential(
            *(_Layer(config, members, *sizes) for sizes in zip(inputs, config.hidden, strict=False))
        )

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map [B, F, members x D] embeddings to [B, members x last hidden size]."""
        by_member = embeddings.unflatten(2, (self.members, self.width)).permute(2, 0, 1, 3)
        q: Tensor = self.layers(by_member.flatten(2).transpose(1, 2))
        return q.flatten(0, 1).T


class _Layer(nn.Module):
    """Map [members, inputs, B] to [members, outputs, B].

    With the rows last, batch norm needs no copy between the products.
    """

    def __init__(self, config: MLP.Config, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(members, outputs, inputs).uniform_(-bound, bound))
        self.norm = nn.BatchNorm1d(members * outputs) if config.batch_norm else None
        self.bias = None if config.batch_norm else nn.Parameter(torch.zeros(members, outputs, 1))
        self.dropout = Dropout(config.dropout)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = torch.bmm(self.weight, inputs)
        if self.norm is not None:
            outputs = self.norm(outputs.flatten(0, 1)[None]).view_as(outputs)
        if self.bias is not None:
            outputs = outputs + self.bias.to(outputs.dtype)
        dropped: Tensor = self.dropout(outputs.relu())
        return dropped
