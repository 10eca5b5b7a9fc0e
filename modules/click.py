"""Click prediction, for one label or for several."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from prectr.modules.backbone import Encoding
from prectr.modules.batch import Batch
from prectr.modules.heads.base import MemberHeads
from prectr.modules.objective import Objective, ObjectiveOutput, Sizes
from prectr.modules.schema import Schema


class Click(Objective):
    """A linear head and binary cross-entropy (Lin et al., 2023, equation 3).

    In an ensemble each member has a separate loss. Under one loss on their mean, they would
    cover for each other's errors, and be no better than one wide model.

    Several labels come with their `heads`. Their losses add up, and a missing label adds nothing.
    """

    parts: Tensor
    """[members, Q]: each member's factor for each column of q, which is 0 for the others'."""

    def __init__(
        self,
        config: Objective.Config,
        schema: Schema,
        sizes: Sizes,
        heads: MemberHeads | None = None,
    ) -> None:
        super().__init__()
        self.head = heads or LinearHead(sizes)
        parts = torch.eye(sizes.members).repeat_interleave(sizes.q // sizes.members, dim=1)
        self.register_buffer("parts", parts * sizes.members, persistent=False)

    def forward(self, encoding: Encoding, batch: Batch) -> ObjectiveOutput:
        logits, labels = self._logits(encoding.q).float(), batch.labels
        if isinstance(self.head, MemberHeads):
            labels = self.head.kind.completed(labels)
        targets = labels[:, None].expand_as(logits)
        losses = binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
        loss = batch.mean(_weighted_sum(losses, labels, batch))
        return ObjectiveOutput({"click": loss}, logits.mean(1))

    @torch.no_grad()
    def shift_first_label(self, shift: float) -> None:
        """Add a constant to every logit of the first label."""
        head = self.head
        for bias in head.first_biases() if isinstance(head, MemberHeads) else [head.bias]:
            bias.add_(shift)

    def _logits(self, q: Tensor) -> Tensor:
        """Return [B, members, labels] logits, whose mean over the members is the head's output."""
        if isinstance(self.head, MemberHeads):
            logits: Tensor = self.head(q)
            return logits
        # The committee stores q with the rows last, where `linear` takes ten times as long.
        return torch.addmm(self.head.bias, self.head.weight * self.parts, q.T).T.unsqueeze(2)


class LinearHead(nn.Linear):
    """Start as the paper's sum on the columns that it adds up, and at random on the others.

    Under small weights of mixed signs, an FM learns nothing from its pairs for many epochs.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes.q, 1)
        is_mixed = 0 < len(sizes.summed) < sizes.q
        self._random_start = deepcopy(self.state_dict()) if is_mixed else None
        if sizes.summed:
            with torch.no_grad():
                self.weight[0, list(sizes.summed)] = 1 / sizes.members
                self.bias.zero_()

    def start_on_trained_backbone(self) -> None:
        """Go back to random weights, unless the sum is the whole model.

        Terms that another head has trained add up to large logits, which drown an MLP's part.
        """
        if self._random_start is not None:
            self.load_state_dict(self._random_start)


def _weighted_sum(losses: Tensor, labels: Tensor, batch: Batch) -> Tensor:
    """Reduce the [B, labels] losses to each row's.

    Dropping negatives shifts the first label's logit by a constant, which scoring takes back. It
    distorts the other labels in no such simple way, so they learn from the traffic's weights.
    """
    if labels.shape[1] == 1:
        return losses[:, 0] if batch.weights is None else losses[:, 0] * batch.weights.float()
    known = losses * (labels >= 0)
    first, others = known[:, 0], known[:, 1:].sum(1)
    if batch.weights is not None:
        first = first * batch.weights.float()
    if batch.traffic_weights is not None:
        others = others * batch.traffic_weights.float()
    return first + others
