"""The shared-bottom model."""

from torch import Tensor

from prectr.modules.heads.base import Head


class SharedBottom(Head):
    """Each label has a tower on the one backbone (Ma et al., KDD 2018, equation 1)."""

    def forward(self, q: Tensor) -> Tensor:
        return self.through_towers([q] * len(self.towers))
