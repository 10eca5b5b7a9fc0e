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
    q: Tensor
    embeddings: Tensor
    """The interaction's input, which holds any target statistics."""
    ranks: Tensor
    """The order of numeric categories, which their embeddings hardly keep."""


class Probe(nn.Module):
    """Hold the ranks of a frozen model's values, and once it is fitted, a weight for each label."""

    weight: Tensor

    def __init__(self, state: State) -> None:
        super().__init__()
        self.ranks = RankPieces(ranks) if (ranks := within(state, "ranks")) else None
        self.register_buffer("weight", state.get("weight"))

    def views(self, logits: Tensor, q: Tensor, embeddings: Tensor, ids: Tensor) -> Views:
        """Gather the views of rows that have these [fields of one id, B] ids."""
        ranks = q[:, :0] if self.ranks is None else self.ranks.of(ids).transpose(0, 1).flatten(1)
        return Views(logits, q, embeddings.flatten(1), ranks)

    def forward(self, views: Views) -> Tensor:
        """Return the [B, labels] addend of the logits."""
        return torch.cat([view for view in views if view.shape[1]], dim=1) @ self.weight
