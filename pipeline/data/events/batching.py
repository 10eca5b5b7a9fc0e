"""Cutting the events of a block of rows into those of each step, and choosing its windows."""

import numpy as np
import pyarrow as pa
import torch

from prectr.modules.events import Events
from prectr.modules.seats import Seats, cost_of_items, window_bounds
from prectr.pipeline.data.events.counts import Places
from prectr.pipeline.data.events.histories import Merged

LONGEST_RUN = 32
_FEWEST_RUNS = 64


def run_length(batch_size: int) -> int:
    """Return how many neighbouring rows, which are mostly one user's, go into a batch together.

    Longer runs share more of their events. But batch norm takes its statistics from the batch, and
    with few users in it, those would tell a row of its user's later events.
    """
    return min(LONGEST_RUN, 1 << max(0, (batch_size // _FEWEST_RUNS).bit_length() - 1))


class EventColumns:
    """The events of one rank's rows of several steps, which have `rows` rows each."""

    def __init__(self, views: pa.LargeListViewArray, rows: int) -> None:
        self._counts = views.sizes.to_numpy().reshape(-1, rows)
        self._stops = views.offsets.to_numpy().reshape(-1, rows) + self._counts
        self._times, *self._lists = (column.to_numpy() for column in views.values.flatten())
        self.most = np.array([self._merged(step).ends[-1] for step in range(len(self._stops))])
        """Each step's number of events, which the loader raises to the greatest of any rank."""

    def _merged(self, step: int) -> Merged:
        return Merged.of(self._stops[step], self._counts[step])

    def of_step(self, step: int) -> Events:
        merged, counts = self._merged(step), self._counts[step]
        places = merged.places(self._stops[step])
        parts = (
            np.array([ids[places] for ids in self._lists], np.int64),
            self._times[places],
            merged.is_first.cumsum().repeat(merged.added),
            merged.ends,
            counts.copy(),
        )
        ids, times, users, stops, lengths = map(torch.from_numpy, parts)
        seats, span = _windows(merged, counts)
        return Events(ids, times, users, stops, lengths, seats, span, int(self.most[step]))


def _windows(merged: Merged, counts: Places) -> tuple[Seats, int]:
    """Return the cheapest seats, and the most events that one of their windows covers.

    A row that brings more events than a window has seats opens a new one, or a single window with
    many users' histories would set the length of all.
    """
    choices = []
    for size in (1 << power for power in range(LONGEST_RUN.bit_length())):
        bounds = window_bounds(merged.added > size, size)
        span = int((merged.ends[bounds[1:] - 1] - (merged.ends - counts)[bounds[:-1]]).max())
        choices.append((cost_of_items((len(bounds) - 1) * span, size), size, span, bounds))
    _, size, span, bounds = min(choices)
    return Seats.of_windows(bounds, size), span
