"""Which of a batch's B rows share each of G windows, in which there are R seats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Places = NDArray[np.int64]
Lists = tuple[NDArray[Any], NDArray[np.integer]]
"""The values of all rows in turn, and each row's count of them, which is at least 1."""

_ROWS_PER_ITEM = 8
"""An item of a window costs about as much as its scores for so many rows."""
_FEWEST_ROWS = 16
_WORTH_SHARING = 2 / 3
"""Windows must cost less than this part of a list for each row, to pay for their gathering."""


@dataclass(frozen=True)
class Movable:
    """A part of a batch, whose tensors go to the device with it."""

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        return self._mapped(lambda part: part.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._mapped(lambda part: part.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        self._mapped(lambda part: part.record_stream(stream))

    def _mapped(self, change: Callable[[Tensor | Movable], Any]) -> Self:
        parts = {k: part for k, part in vars(self).items() if isinstance(part, Tensor | Movable)}
        return replace(self, **{name: change(part) for name, part in parts.items()})


@dataclass(frozen=True)
class Seats(Movable):
    rows: Tensor
    """The [G, R] row in each seat. A window's last row also fills its spare seats."""
    places: Tensor
    """Each row's own seat among the G x R, of shape [B]."""

    @classmethod
    def of_windows(cls, bounds: Places, size: int) -> Seats:
        """Seat the rows between each two neighbouring bounds in one window."""
        firsts, counts = bounds[:-1], np.diff(bounds)
        rows = np.minimum(firsts[:, None] + np.arange(size), bounds[1:, None] - 1)
        places = np.arange(bounds[-1]) + (np.arange(len(firsts)) * size - firsts).repeat(counts)
        return cls(torch.from_numpy(rows), torch.from_numpy(places))

    @classmethod
    def of_equal(cls, history: Sequence[Lists]) -> Seats | None:
        """Seat rows together if all their lists are equal, unless too few rows would share."""
        if len(history[0][1]) < _FEWEST_ROWS:
            return None
        # Equal lists have equal sums. Those are far cheaper, and settle most batches.
        sums = np.zeros(len(history[0][1]), np.int64)
        for values, lengths in history:
            ends = lengths.cumsum()
            for part in (np.add.reduceat(values, ends - lengths), values[ends - 1]):
                sums = sums * 1_000_003 + part.astype(np.int64)
        if not _best_size(np.unique(sums, return_counts=True)[1]):
            return None
        seen: dict[tuple[bytes, ...], int] = {}
        contents = zip(*map(_as_bytes, history), strict=True)
        groups = np.array([seen.setdefault(content, len(seen)) for content in contents])
        if not (size := _best_size(np.bincount(groups))):
            return None
        order = groups.argsort(stable=True)
        seats = cls.of_windows(window_bounds(np.diff(groups[order], prepend=-1) > 0, size), size)
        return cls(torch.from_numpy(order)[seats.rows], seats.places[order.argsort()])

    def seated(self, of_rows: Tensor) -> Tensor:
        """Map [B, ...] to [G, R, ...]."""
        return torch.unflatten(of_rows.index_select(0, self.rows.flatten()), 0, self.rows.shape)

    def by_row(self, of_seats: Tensor) -> Tensor:
        """Map [G, R, ...], or what broadcasts to it, to [B, ...]."""
        whole = of_seats.expand(*self.rows.shape, *of_seats.shape[2:])
        return whole.flatten(0, 1).index_select(0, self.places)


def window_bounds(opens: NDArray[np.bool_], size: int) -> Places:
    """Cut rows into windows of at most `size`. The first row and each that `opens` start one."""
    rows = np.arange(len(opens))
    return np.append(rows[(rows - np.maximum.accumulate(rows * opens)) % size == 0], len(rows))


def cost_of_items(items: int, size: int) -> int:
    """Estimate the work on so many items, in windows of `size` seats."""
    return items * (_ROWS_PER_ITEM + size)


def _best_size(groups: NDArray[np.integer]) -> int | None:
    """Return the seats of a window that suit groups of these sizes, if windows pay."""
    sizes = (1 << power for power in range(int(groups.max() - 1).bit_length() + 1))
    cost, size = min((cost_of_items(int(np.ceil(groups / n).sum()), n), n) for n in sizes)
    return size if cost < _WORTH_SHARING * cost_of_items(int(groups.sum()), 1) else None


def _as_bytes(lists: Lists) -> list[bytes]:
    values, lengths = lists
    content, bounds = values.tobytes(), np.r_[0, lengths.cumsum()] * values.itemsize
    return [content[start:stop] for start, stop in pairwise(bounds.tolist())]
