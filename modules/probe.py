"""What a frozen model knows of a row, as one vector that a linear probe can read."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from prectr.modules.side_inputs.key_index import State, within
from prectr.modules.side_inputs.ranks import RankPieces


class Views(NamedTuple):
    """Each view has the shape [B, its width]. A probe reads them side by side, in this order."""

    logits: Tensor
    """A model that was only pretrained has none."""
    indicators: Tensor
    """Whether a field's id lies in a range, for columns that the model's own sources lack."""
    q: Tensor
    embeddings: Tensor
    """The interaction's input, which holds any target statistics."""
    ranks: Tensor
    """The order of numeric categories, which their embeddings hardly keep."""


class Probe(nn.Module):
    """Hold the ranks of a frozen model's values, and once it is fitted, a weight for each label."""

    weight: Tensor
    indicators: Tensor | None
    """For each of [3, K], its field's place among those of one id, and its first and last id."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.ranks = RankPieces(ranks) if (ranks := within(state, "ranks")) else None
        for name in ("weight", "indicators"):
            self.register_buffer(name, state.get(name))

    def views(self, logits: Tensor, q: Tensor, embeddings: Tensor, ids: Tensor) -> Views:
        """Gather the views of rows that have these [fields of one id, B] ids."""
        ranks = q[:, :0] if self.ranks is None else self.ranks.of(ids).transpose(0, 1).flatten(1)
        indicators = q[:, :0]
        if self.indicators is not None:
            columns, lows, highs = self.indicators
            values = ids.index_select(0, columns).T
            indicators = ((values >= lows) & (values <= highs)).float()
        return Views(logits, indicators, q, embeddings.flatten(1), ranks)

    def of_ids(self, ids: Tensor) -> Views:
        none = ids.T[:, :0].float()
        return self.views(none, none, none, ids)

    def forward(self, views: Views) -> Tensor:
        """Return the [B, labels] addend of the logits."""
        return torch.cat([view for view in views if view.shape[1]], dim=1) @ self.weight
