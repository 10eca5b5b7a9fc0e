"""The default encoder of events: attention by likeness and age, over items and their outcomes."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from prectr.modules.sequence_encoder import HistoryShape, WindowEncoder, Windows

_HIDDEN = 128
_UNSEEN = -1e4


class EventAttention(WindowEncoder):
    """Each head averages the earlier events, weighted by their likeness to the target and by age.

    An event's key is its item: the sum of the lists that have a target. Its value is that item
    under a gate of its outcome, beside the outcome itself. So a head's mean tells what the user
    took to, and how the events that it attends to ended. An MLP reads the means.

    A head only reweighs the target's dimensions. With a matrix for its query, the scores grow too
    sharp at the learning rate of the other layers.
    """

    def __init__(self, shape: HistoryShape) -> None:
        super().__init__(shape)
        self.heads, self.has_targets = shape.heads or 4, shape.has_targets
        width = shape.width // len(shape.has_targets)
        # The first head starts with the items most like the target, and the last with the newest.
        ramp = torch.linspace(0, 1, self.heads)
        self.sharpness = nn.Parameter((1 - ramp).pow(1.5) * 32 / width)
        self.emphasis = nn.Parameter(torch.ones(self.heads, width))
        # Each head's slopes over the logarithms of an event's position and of its age.
        self.bias = nn.Parameter(pad(-2 * ramp.pow(1.5)[:, None], (0, int(shape.of_events))))
        self.gate = nn.Linear(width, width)
        self.hidden = nn.Linear((3 * self.heads + 1) * width, _HIDDEN)
        self.output = nn.Linear(_HIDDEN, shape.width)

    def over(self, windows: Windows, targets: Tensor) -> Tensor:
        (items, outcomes), (target, _) = self._parts(windows.items), self._parts(targets)
        gates = self.gate(outcomes)
        queries = target[:, None] * (self.sharpness[:, None] * self.emphasis / 4)[:, None]
        # Under autocast, the gates have the precision in which all else should be too.
        items, outcomes, target, queries = (
            part.to(gates.dtype) for part in (items, outcomes, target, queries)
        )
        scores = torch.baddbmm(self._bias(windows, queries), queries.flatten(1, 2), items.mT)
        means = scores.softmax(2) @ torch.cat([items * gates, outcomes], dim=2)
        means = means.unflatten(1, (self.heads, -1)).transpose(1, 2)
        liked = means[..., : target.shape[2]] * target[:, :, None]
        inputs = torch.cat([means.flatten(2), liked.flatten(2), target], dim=2)
        output: Tensor = self.output(self.hidden(inputs).relu())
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
        positions = (windows.back.clamp(min=0) + 1).to(self.bias.dtype).log()
        shape, inputs = (
            (count, rows, windows.items.shape[1]),
            (~windows.visible, positions, windows.ages),
        )
        parts = [part.to(queries.dtype).expand(shape) for part in inputs if part is not None]
        slopes = pad(self.bias, (1, 0), value=_UNSEEN).expand(count, -1, -1)
        bias = torch.bmm(slopes, torch.stack(parts, dim=1).flatten(2))
        return torch.unflatten(bias, 2, shape[1:]).flatten(1, 2)
