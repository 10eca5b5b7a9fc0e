"""Click prediction."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, linear

from prectr.modules.backbone import Encoding
from prectr.modules.batch import Batch
from prectr.modules.objective import Objective, ObjectiveOutput, Sizes
from prectr.modules.schema import Schema


class Click(Objective):
    """A linear head and binary cross-entropy (Lin et al., 2023, equation 3).

    In an ensemble each member has a separate loss. Under one loss on their mean, they would
    cover for each other's errors, and be no better than one wide model.
    """

    def __init__(self, config: Objective.Config, schema: Schema, sizes: Sizes) -> None:
        super().__init__()
        self.head = nn.Linear(sizes.q, 1)
        self.members = sizes.members

    def forward(self, encoding: Encoding, batch: Batch) -> ObjectiveOutput:
        logits = self._logits(encoding.q).float()
        labels = batch.labels[:, None].expand_as(logits)
        losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return ObjectiveOutput({"click": batch.mean(losses.mean(1))}, logits.mean(1))

    def _logits(self, q: Tensor) -> Tensor:
        """Return [B, members] logits, whose mean is the head's output."""
        rows = self.head.weight.view(self.members, 1, -1) * self.members
        return linear(q, torch.block_diag(*rows), self.head.bias)
