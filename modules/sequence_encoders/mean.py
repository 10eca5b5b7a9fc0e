"""Mean pooling."""

from torch import Tensor

from prectr.modules.sequence_encoder import SequenceEncoder


class Mean(SequenceEncoder):
    """The mean of the items, whatever the target (Covington et al., 2016)."""

    def forward(self, items: Tensor, target: Tensor, real: Tensor) -> Tensor:
        return items.sum(1) / real.sum(1, keepdim=True)
