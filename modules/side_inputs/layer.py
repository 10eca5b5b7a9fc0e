"""The layer that sums a model's side inputs. Training and scoring share it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from prectr.modules.schema import Schema
from prectr.modules.side_inputs.key_index import State, within
from prectr.modules.side_inputs.ranks import Ranks
from prectr.modules.side_inputs.statistics import TargetStatistics

STATISTICS, RANKS = "statistics", "ranks"


class Addend(NamedTuple):
    """What the side inputs do to [B, F, D] embeddings."""

    values: Tensor
    kept: Tensor | None
    """Any [B, F, 1] factors, which are 0 where statistics take an embedding's place."""

    def added_to(self, embeddings: Tensor) -> Tensor:
        if self.kept is not None:
            embeddings = embeddings * self.kept.to(embeddings.dtype)
        return embeddings + self.values


class SideInputs(nn.Module):
    """The side inputs that a state holds, whose shapes follow from the data."""

    def __init__(self, state: State, schema: Schema, width: int, members: int) -> None:
        super().__init__()
        statistics, ranks = within(state, STATISTICS), within(state, RANKS)
        self.statistics = TargetStatistics(statistics, width, members) if statistics else None
        self.ranks = Ranks(ranks, width) if ranks else None
        self.fields = schema.single_valued
        self.scores_out_of_fold = False
        """Whether the rows that are evaluated are training rows, and so have folds."""

    def take(self, state: State) -> None:
        """Replace what was counted by other counts of the same fields, and keep the weights."""
        for name, layer in ((STATISTICS, self.statistics), (RANKS, self.ranks)):
            if layer is not None:
                layer.take(within(state, name))
                layer.to(layer.weight.device)

    def forward(
        self, values: Tensor, counts: list[int], numbers: Tensor, moments: Tensor | None
    ) -> Addend:
        """Return the addend of a batch, which has `counts` values of each field."""
        by_field = values.split(counts)
        ids = torch.stack([by_field[field] for field in self.fields]).abs()  # Rare ids are negated.
        if not (self.training or self.scores_out_of_fold) or self.statistics is None:
            return self.addend(ids)
        return self.addend(ids, self.statistics.folds(numbers, moments))

    def addend(self, ids: Tensor, folds: Tensor | None = None) -> Addend:
        """Return the addend of [fields of one id, B] ids."""
        parts, kept = [] if self.ranks is None else [self.ranks(ids)], None
        if self.statistics is not None:
            values, kept = self.statistics(ids, folds)
            parts.insert(0, values)
        summed = sum(parts[1:], parts[0]).transpose(0, 1)
        return Addend(summed, None if kept is None else kept.T[..., None])
