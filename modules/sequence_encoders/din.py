"""The deep interest network's attention."""

import torch
from torch import Tensor, nn

from prectr.modules.sequence_encoder import HistoryShape, SequenceEncoder

HIDDEN = 36


class DIN(SequenceEncoder):
    """A sum of the items, weighted by an activation unit with no softmax (Zhou et al., 2018).

    The unit is a small MLP over an item, the target and their product, as in the paper's figure 2.
    It uses PReLU, and not Dice, whose batch statistics would depend on the rank count.
    """

    def __init__(self, shape: HistoryShape) -> None:
        super().__init__(shape)
        self.hidden = nn.Linear(3 * shape.width, HIDDEN)
        self.activation = nn.PReLU()
        self.weigh = nn.Linear(HIDDEN, 1)

    def forward(self, items: Tensor, target: Tensor, real: Tensor) -> Tensor:
        of_item, of_product, of_target = self.hidden.weight.T.chunk(3)
        # For one target the layer is linear in the item, so no item's three inputs are formed.
        matrices = torch.addcmul(of_item, target[..., None], of_product)
        biases = target @ of_target + self.hidden.bias
        weights = self.weigh(self.activation(torch.baddbmm(biases[:, None], items, matrices)))
        pooled: Tensor = weights.mT @ items
        return pooled[:, 0]
