"""ESMM, the entire-space multi-task model."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from prectr.modules.heads.base import HeadShape
from prectr.modules.heads.shared_bottom import SharedBottom


class ESMM(SharedBottom):
    """A conversion's probability is pCTR x pCVR, learnt on all rows (Ma et al., SIGIR 2018).

    The second tower gives pCVR, and has no loss but that of the product. Any further label
    follows the one before it in the same way.
    """

    def __init__(self, shape: HeadShape) -> None:
        super().__init__(shape)
        self.correction = math.log(shape.negative_rate)

    def forward(self, q: Tensor) -> Tensor:
        first, *conditional = super().forward(q).unbind(1)
        # The first tower learns the down-sampled rows' rate, and the product needs the true one.
        _, *joint = accumulate(conditional, _logit_of_product, initial=first + self.correction)
        return torch.stack([first, *joint], 1)

    @staticmethod
    def completed(labels: Tensor) -> Tensor:
        """Take a missing label for 0 where an earlier one is 0, as logs leave it empty there."""
        return labels.masked_fill((labels < 0) & ((labels == 0).cumsum(1) > 0), 0)

    @staticmethod
    def constrained(logits: Tensor) -> Tensor:
        """Keep each label at most as likely as the one before it."""
        return torch.stack(list(accumulate(logits.unbind(1), torch.minimum)), 1)


def _logit_of_product(a: Tensor, b: Tensor) -> Tensor:
    """Return logit(sigmoid(a) x sigmoid(b)), in a form that neither overflows nor rounds to 1."""
    return -torch.stack([-a, -b, -a - b], 1).logsumexp(1)
