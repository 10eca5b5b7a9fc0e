"""How often, how lately and with what outcome a row's own value occurred in its history."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prectr.modules.fields.events import COUNTS_WIDTH, DEPTHS
from prectr.modules.schema import FIRST_VALUE

Places = NDArray[np.int64]


class Ranges(NamedTuple):
    """Each row's history among some events, of which there is at least one."""

    times: NDArray[np.float64]
    starts: Places
    stops: Places
    waits: NDArray[np.float32]
    """The time from each row's newest event to the row."""


def counts_of(
    ranges: Ranges,
    unit: float,
    outcomes: NDArray[np.int8] | None,
    keys: tuple[NDArray[np.int32], NDArray[np.int32]] | None,
) -> NDArray[np.float32]:
    """Return the [rows, COUNTS_WIDTH] floats of a `CountsField`.

    With the events' and the rows' `keys`, only equal ones count. Sorted by key, those of a history
    are neighbours, so the cost does not grow with its length.
    """
    times, starts, stops, waits = ranges
    order, low, high = np.arange(len(times)), starts, stops
    if keys is not None:
        size, (of_events, of_rows) = len(times) + 1, keys
        placed = np.sort(of_events * np.int64(size) + order)
        low, high = (placed.searchsorted(of_rows * np.int64(size) + end) for end in (starts, stops))
        order, high = placed % size, np.where((of_rows < 0) | (of_rows >= FIRST_VALUE), high, low)
    signs = np.zeros(len(order), np.int8) if outcomes is None else outcomes[order]
    clicks, skips = (np.r_[0, np.cumsum(signs == sign)] for sign in (1, -1))
    count, newest = high - low, times[stops - 1]

    def age(place: Places, exists: NDArray[np.bool_]) -> NDArray[np.float32]:
        gaps = (newest - times[order.take(place, mode="clip")]).astype(np.float32)
        return np.asarray(np.log1p((gaps.clip(0) + waits) / np.float32(unit)) * exists)

    found = []
    for depth in DEPTHS:
        first = np.maximum(high - depth, low)
        clicked, skipped = clicks[high] - clicks[first], skips[high] - skips[first]
        lean = 2 * (clicked - skipped) / (clicked + skipped + 1)
        found += [age(first, count >= depth), count >= depth, lean]
    since = (stops - order.take(high - 1, mode="clip")) * (count > 0)
    sums = count, clicks[high] - clicks[low], skips[high] - skips[low], since
    found += [np.log1p(each.astype(np.float32)) for each in sums]
    found += [age(low, count > 0), 2 * np.sqrt(count / (stops - starts + 1))]
    assert len(found) == COUNTS_WIDTH
    return np.array(found, np.float32).T
