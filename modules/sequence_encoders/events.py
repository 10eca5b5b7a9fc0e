"""The default encoder of events: attention by likeness and age, over items and their outcomes."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from prectr.modules.sequence_encoder import HistoryShape, WindowEncoder, Windows

_HIDDEN = -1e4


class EventAttention(WindowEncoder):
    """Each head averages the earlier events, weighted by their likeness to the target and by age.

    An event's key is its item: the sum of the lists that have a target. Its value is that item
    under a gate of its outcome, beside the outcome itself. So a head's mean tells what the user
    took to, and how the events that it attends to ended.
    """

    def __init__(self, shape: HistoryShape) -> None:
        super().__init__(shape)
        self.heads, self.has_targets = shape.heads or 4, shape.has_targets
        width = shape.width // len(shape.has_targets)
        self.query = nn.Linear(width, self.heads * width)
        sharpness = torch.linspace(1, 0, self.heads).square()
        with torch.no_grad():
            self.query.weight.copy_(torch.kron(sharpness[:, None], torch.eye(width)) / 2)
            self.query.bias.zero_()
        recency = -torch.linspace(0, 1, self.heads).square()
        # Each head's slopes over the logarithms of an event's position and of its age.
        self.bias = nn.Parameter(pad(recency[:, None], (0, int(shape.of_events))))
        self.gate = nn.Linear(width, width)
        self.output = nn.Linear(3 * self.heads * width, shape.width)

    def over(self, windows: Windows, targets: Tensor) -> Tensor:
        (items, outcomes), (target, _) = self._parts(windows.items), self._parts(targets)
        queries = self.query(target).unflatten(2, (self.heads, -1)).transpose(1, 2)
        items, outcomes, target = (part.to(queries.dtype) for part in (items, outcomes, target))
        values = torch.cat([items * self.gate(outcomes), outcomes], dim=2)
        weights = torch.baddbmm(self._bias(windows, queries), queries.flatten(1, 2), items.mT)
        means = (weights.softmax(2) @ values).unflatten(1, (self.heads, -1)).transpose(1, 2)
        liked = means[..., : target.shape[2]] * target[:, :, None]
        output: Tensor = self.output(torch.cat([means, liked], dim=3).flatten(2))
        return output

    def _parts(self, joined: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sums of the lists with and without a target. Either may stand for both."""
        parts = list(zip(joined.chunk(len(self.has_targets), dim=2), self.has_targets, strict=True))
        items, outcomes = ([part for part, has in parts if has == kind] for kind in (True, False))
        items, outcomes = items or outcomes, outcomes or items
        return sum(items[1:], items[0]), sum(outcomes[1:], outcomes[0])

    def _bias(self, windows: Windows, queries: Tensor) -> Tensor:
        """Return the [G, heads x R, T] addend of the scores, as one small matrix product."""
        count, _, rows, _ = queries.shape
        inputs = [~windows.visible, (windows.back.clamp(min=0) + 1).float().log(), windows.ages]
        shape = count, rows, windows.items.shape[1]
        parts = [part.to(queries.dtype).expand(shape) for part in inputs if part is not None]
        slopes = pad(self.bias, (1, 0), value=_HIDDEN).expand(count, -1, -1)
        bias = torch.bmm(slopes, torch.stack(parts, dim=1).flatten(2))
        return bias.unflatten(2, shape[1:]).flatten(1, 2)
