"""The counts and ages of a row's events, against a plain loop."""

import math

import numpy as np
import pytest

from prectr.modules.fields.events import DEPTHS
from prectr.pipeline.data.events.counts import Ranges, counts_of

UNIT = 3.0


def by_loop(history, own, now):
    """A history lists (key, outcome, time). Without an `own` key, all events match."""
    is_value = own is None or own not in (0, 1)
    matches = [
        (n, *event) for n, event in enumerate(history) if own in (None, event[0]) and is_value
    ]

    def age(back):
        return math.log1p((now - matches[-back][3]) / UNIT) if 0 < back <= len(matches) else 0

    def tally(events):
        return [sum(outcome == sign for _, _, outcome, _ in events) for sign in (1, -1)]

    found = []
    for depth in DEPTHS:
        clicks, skips = tally(matches[-depth:])
        found += [age(depth), len(matches) >= depth, 2 * (clicks - skips) / (clicks + skips + 1)]
    since = len(history) - matches[-1][0] if matches else 0
    found += map(math.log1p, (len(matches), *tally(matches), since))
    return [*found, age(len(matches)), 2 * (len(matches) / (len(history) + 1)) ** 0.5]


@pytest.mark.parametrize("is_keyed", [False, True])
def test_counts_equal_a_loop_over_each_history(is_keyed):
    random = np.random.default_rng(0)
    keys, own = (
        random.choice([-(2**31), -7, 0, 1, 2, 2, 2, 2**31 - 1], n).astype(np.int32)
        for n in (400, 200)
    )
    outcomes = random.integers(-1, 2, 400).astype(np.int8)
    times = 1.7e9 + random.choice([0, 0.5, 40, 9000], 400).cumsum()
    stops, waits = random.integers(1, 401, 200), random.random(200).astype(np.float32) * 50
    starts = (stops * random.random(200)).astype(np.int64)
    found = counts_of(
        Ranges(times, starts, stops, waits), UNIT, outcomes, (keys, own) if is_keyed else None
    )
    events = list(zip(keys.tolist(), outcomes, times, strict=True))
    expected = [
        by_loop(events[start:stop], key if is_keyed else None, times[stop - 1] + float(wait))
        for start, stop, key, wait in zip(starts, stops, own.tolist(), waits, strict=True)
    ]
    np.testing.assert_allclose(found, expected, atol=1e-5)
