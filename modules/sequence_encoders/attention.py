"""Multi-head attention from the target to the items."""

import torch
from torch import Tensor, nn

from prectr.modules.sequence_encoder import HistoryShape, WindowEncoder, Windows


class TargetAttention(WindowEncoder):
    """Softmax attention of the target over the items, with a learned bias for their recency.

    The heads start out different: the first attends to the items most like the target, and the last
    to the newest ones. Each head's mean item, and that mean's product with the target, go through
    one linear layer. No matrix is applied to each item, so the cost is a small part of DIN's.
    """

    def __init__(self, shape: HistoryShape) -> None:
        super().__init__(shape)
        width, self.heads = shape.width, shape.heads or 4
        self.query = nn.Linear(width, self.heads * width)
        sharpness = torch.linspace(1, 0, self.heads).square()
        with torch.no_grad():
            self.query.weight.copy_(torch.kron(sharpness[:, None], torch.eye(width)) / 2)
            self.query.bias.zero_()
        ages = torch.arange(1, shape.length + 1).log()
        self.bias = nn.Parameter(-torch.linspace(0, 1, self.heads).square()[:, None] * ages)
        self.output = nn.Linear(2 * self.heads * width, width)

    def over(self, windows: Windows, targets: Tensor) -> Tensor:
        items, by_head = windows.items, (-1, self.heads)
        queries = self.query(targets).unflatten(2, (self.heads, -1)).flatten(1, 2)
        bias = nn.functional.embedding(windows.back.clamp(0, self._longest - 1), self.bias.T).mT
        scores = torch.unflatten(queries @ items.mT, 1, by_head) + bias
        weights = scores.masked_fill(~windows.visible[:, :, None], -torch.inf).softmax(3)
        means = torch.unflatten(weights.flatten(1, 2) @ items, 1, by_head)
        output: Tensor = self.output(torch.cat([means, means * targets[:, :, None]], 3).flatten(2))
        return output
