"""Multi-head attention from the target to the items."""

import torch
from torch import Tensor, nn

from prectr.modules.sequence_encoder import HistoryShape, SequenceEncoder


class TargetAttention(SequenceEncoder):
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

    def forward(self, items: Tensor, target: Tensor, real: Tensor) -> Tensor:
        queries = self.query(target).unflatten(1, (self.heads, -1))
        scores = queries @ items.mT + self.bias[:, : items.shape[1]]
        means = scores.masked_fill(~real[:, None], -torch.inf).softmax(2) @ items
        output: Tensor = self.output(torch.cat([means, means * target[:, None]], 2).flatten(1))
        return output
