"""What every head for several labels is, and the layers that heads have in common."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn


class HeadShape(NamedTuple):
    """The sizes of one head. Stored runs that name no size have these defaults."""

    q: int
    labels: int
    tower_hidden: Sequence[int] = (64,)
    expert_hidden: Sequence[int] = (128,)
    experts: int | None = None
    levels: int = 2
    negative_rate: float = 1.0
    """The share of the first label's negatives that the training rows kept."""


def relu_layers(input_dim: int, hidden: Sequence[int]) -> nn.Sequential:
    """Return a linear layer and a ReLU for each hidden size."""
    layers = nn.Sequential()
    for inputs, outputs in pairwise((input_dim, *hidden)):
        layers.extend([nn.Linear(inputs, outputs), nn.ReLU(inplace=True)])
    return layers


class Gate(nn.Module):
    """Mix experts' outputs by the softmax of a linear function of its input."""

    def __init__(self, input_dim: int, experts: int) -> None:
        super().__init__()
        self.linear = nn.Linear(input_dim, experts, bias=False)

    def forward(self, selector: Tensor, outputs: Sequence[Tensor]) -> Tensor:
        """Map the [B, input_dim] selector and each expert's [B, H] output to [B, H]."""
        shares: Tensor = self.linear(selector).softmax(1)
        return (shares[:, :, None] * torch.stack(list(outputs), 1)).sum(1)


class Head(nn.Module):
    """Map q [B, Q] to [B, labels] logits, ending in one tower for each label."""

    def __init__(self, shape: HeadShape, tower_input: int | None = None) -> None:
        """The towers read q, unless `tower_input` gives the width of another input."""
        super().__init__()
        tower_input = tower_input or shape.q
        last = (tower_input, *shape.tower_hidden)[-1]
        self.towers = nn.ModuleList(
            relu_layers(tower_input, shape.tower_hidden).append(nn.Linear(last, 1))
            for _ in range(shape.labels)
        )

    def through_towers(self, inputs: Sequence[Tensor]) -> Tensor:
        """Map each label's [B, tower_input] input to [B, labels] logits."""
        logits = [tower(part) for tower, part in zip(self.towers, inputs, strict=True)]
        return torch.cat(logits, 1).float()

    @staticmethod
    def completed(labels: Tensor) -> Tensor:
        """Fill in those missing [B, labels] labels that follow from the others."""
        return labels

    @staticmethod
    def constrained(logits: Tensor) -> Tensor:
        """Restore any order among the [B, labels] logits that their calibration has upset."""
        return logits


class MemberHeads(nn.Module):
    """Give each member of an ensemble a separate head over its part of q."""

    def __init__(self, kind: type[Head], shape: HeadShape, members: int) -> None:
        super().__init__()
        self.kind, self.width = kind, shape.q // members
        member_shape = shape._replace(q=self.width)
        self.members = nn.ModuleList(kind(member_shape) for _ in range(members))

    def forward(self, q: Tensor) -> Tensor:
        """Map q [B, Q] to [B, members, labels] logits."""
        logits = [
            member(q.narrow(1, number * self.width, self.width))
            for number, member in enumerate(self.members)
        ]
        return torch.stack(logits, 1)

    def first_biases(self) -> list[Tensor]:
        """Return the bias of the first label's logit in each member."""
        return [list(member.get_submodule("towers.0").parameters())[-1] for member in self.members]
