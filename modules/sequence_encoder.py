"""The base classes of the sequence encoders, and the windows that they read.

Shapes: G windows, each of R rows and T items, which are W wide.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from prectr.modules.seats import Seats


class HistoryShape(NamedTuple):
    """The sizes that a sequence encoder is built for."""

    width: int
    """W, the width of an item: the embeddings of all lists of its history, side by side."""
    length: int
    """The most items in a row."""
    layers: int | None = None
    heads: int | None = None
    """`layers` and `heads` are the user's settings. Where one is None, the encoder chooses."""
    has_targets: tuple[bool, ...] = (True,)
    """Whether a row has a value of its own for each list. It has none for past outcomes."""
    of_events: bool = False
    """Whether the items are events, which have ages and which a user's rows share."""


class Windows(NamedTuple):
    """Runs of items, the newest first, each with the rows whose histories lie in it.

    A list that one row carries is a window with R = 1, and equal lists are a window of their rows.
    """

    items: Tensor
    """[G, T, W]."""
    users: Tensor
    """[G, T] numbers, which are equal where items may lie in one history."""
    back: Tensor
    """Each item's position in each row's history, which broadcasts to [G, R, T]."""
    visible: Tensor
    """Whether an item is in a row's history. It broadcasts likewise, and every row has one."""
    ages: Tensor | None = None
    """For events, the [G, R, T] values of log(1 + age / unit)."""
    seats: Seats | None = None
    """Where the batch's rows are. Without seats, a window is one row's list, or that of all."""

    @classmethod
    def of_lists(
        cls, items: Tensor, real: Tensor, ages: Tensor | None = None, seats: Seats | None = None
    ) -> "Windows":
        back = torch.arange(items.shape[1], device=items.device)[None, None]
        return cls(items, real.long(), back, real[:, None], ages, seats)


def for_each_row(values: Tensor, rows: int) -> Tensor:
    """Repeat a tensor of one row, which all rows share. One that has every row stays as it is."""
    if torch.compiler.is_exporting():  # An exported `expand` would insist on one of the two cases.
        last = torch.arange(values.shape[0]).max()
        return values.index_select(0, torch.arange(rows).minimum(last))
    return values.expand(rows, *[-1] * (values.dim() - 1))


def by_window(values: Tensor, windows: int, seats: Seats | None) -> Tensor:
    """Map [B, ...] to [G, R, ...]."""
    if seats is not None:
        return seats.seated(values)
    if torch.compiler.is_exporting():  # An exported `view` would fix one of the two sizes.
        each = values.shape[0] // windows
        return values[torch.arange(windows)[:, None] * each + torch.arange(each)]
    return values.reshape(windows, -1, *values.shape[1:])


class SequenceEncoder(nn.Module):
    """Sum up a history for one target. It is built as `Subclass(shape)`.

    `forward(items, target, real)` maps [B, L, W], [B, W] and a [B, L] mask to [B, W]. Position 0 is
    the newest item, and L is any length up to `shape.length`. Every row has a real item, and items
    that are not real are zeros, which must not change the result.
    """

    def __init__(self, shape: HistoryShape) -> None:
        super().__init__()
        self._longest = shape.length

    def encode(self, windows: Windows, targets: Tensor) -> Tensor:
        """Map the [B, W] targets to [B, W], by giving each row a copy of its history."""
        items, real, seats = windows.items, windows.visible, windows.seats
        if seats is None:
            rows = targets.shape[0]
            items, real = for_each_row(items, rows), for_each_row(real[:, 0], rows)
        else:
            count, span = items.shape[:2]
            back = torch.arange(min(span, self._longest), device=items.device)
            starts = torch.arange(count, device=items.device)[:, None, None] * span
            real = back < seats.by_row(real.sum(2, keepdim=True))
            places = (seats.by_row(starts - windows.back[..., :1]) + back) * real
            items = nn.functional.embedding(places, items.flatten(0, 1)) * real[..., None]
        encoded: Tensor = self(items, targets, real)
        return encoded


class WindowEncoder(SequenceEncoder):
    """An encoder that works on each item once for all the rows of its window."""

    def forward(self, items: Tensor, target: Tensor, real: Tensor) -> Tensor:
        return self.encode(Windows.of_lists(items, real), target)

    def encode(self, windows: Windows, targets: Tensor) -> Tensor:
        encoded = self.over(windows, by_window(targets, windows.items.shape[0], windows.seats))
        if windows.seats is not None:
            return windows.seats.by_row(encoded)
        encoded = encoded.flatten(0, 1)
        if torch.compiler.is_exporting():  # It cannot tell that G x R is the number of rows.
            return encoded.index_select(0, torch.arange(targets.shape[0]))
        return encoded

    def over(self, windows: Windows, targets: Tensor) -> Tensor:
        """Map [G, R, W] targets to [G, R, W]."""
        raise NotImplementedError
