"""The layer that sums a model's side inputs. Training and scoring share it."""

import torch
from torch import Tensor, nn

from prectr.modules.schema import Schema
from prectr.modules.side_inputs.key_index import State, within
from prectr.modules.side_inputs.ranks import Ranks
from prectr.modules.side_inputs.statistics import TargetStatistics

STATISTICS, RANKS = "statistics", "ranks"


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
    ) -> Tensor:
        """Return the [B, F, D] addend of a batch, which has `counts` values of each field."""
        by_field = values.split(counts)
        ids = torch.stack([by_field[field] for field in self.fields]).abs()  # Rare ids are negated.
        if not (self.training or self.scores_out_of_fold) or self.statistics is None:
            return self.addend(ids)
        return self.addend(ids, self.statistics.folds(numbers, moments))

    def addend(self, ids: Tensor, folds: Tensor | None = None) -> Tensor:
        """Map [fields of one id, B] ids to [B, F, D]."""
        parts: list[Tensor] = [] if self.statistics is None else [self.statistics(ids, folds)]
        parts += [] if self.ranks is None else [self.ranks(ids)]
        return sum(parts[1:], parts[0]).transpose(0, 1)
