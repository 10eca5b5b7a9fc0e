"""Choosing the edges of a number column's buckets from its sampled values."""

import math
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from prectr.pipeline.data.values.numbers import Numbers, as_float32
from prectr.pipeline.data.values.text import shortest

Counts = NDArray[np.int64]
_TAIL = 0.01
JUST_ABOVE_ZERO = 1e-30
"""The next double after 0 is denormal, and so equals 0 in a process that flushes those."""


def tally(parsed: Numbers, counts: Counts) -> tuple[Numbers, Counts]:
    """Return the distinct finite numbers in order, and how many rows hold each."""
    finite = np.isfinite(parsed)
    values, which = np.unique(parsed[finite] + 0, return_inverse=True)  # -0 + 0 is 0
    return values, np.bincount(which, counts[finite], len(values)).astype(np.int64)


def edges_of(values: Numbers, counts: Counts, buckets: int) -> tuple[float, ...]:
    """Give each frequent value a bucket, and cut the runs of values between them at quantiles."""
    if len(values) <= buckets:
        return tuple(sorted({_lowered(value) for value in values[1:].tolist()}))
    frequent = _frequent(counts, buckets)
    while len(runs := _runs(frequent, len(values))) + len(frequent) > buckets:
        frequent.pop()
    rows, shares = [int(counts[run].sum()) for run in runs], [1] * len(runs)
    for _ in range(buckets - len(frequent) - len(runs)):
        room = [i for i, run in enumerate(runs) if shares[i] < run.stop - run.start]
        shares[max(room, key=lambda i: rows[i] / shares[i])] += 1
    edges = [float(values[place]) for place in frequent if place]
    for run, total, share in zip(runs, rows, shares, strict=True):
        if run.start:  # A value that is only just above a frequent one is not that value.
            above = math.nextafter(max(_spellings(float(values[run.start - 1]))), math.inf)
            above = JUST_ABOVE_ZERO if abs(above) < JUST_ABOVE_ZERO else above
            edges.append(min(above, float(values[run.start])))
        before = counts[run].cumsum() - counts[run]
        places = before.searchsorted(np.arange(1, share) * total / share)
        edges += values[run][np.minimum(places, len(before) - 1)].tolist()
    return tuple(sorted(set(map(_lowered, edges))))


def _frequent(counts: Counts, buckets: int) -> list[int]:
    """Return the places of values that fill a bucket's share of the rows that are left."""
    places, rows = list[int](), int(counts.sum())
    for place in np.argsort(-counts, kind="stable")[: buckets - 1].tolist():
        if counts[place] * (buckets - len(places)) < rows:
            break
        places.append(place)
        rows -= counts[place]
    return places


def _runs(frequent: list[int], size: int) -> list[slice]:
    bounds = pairwise([-1, *sorted(frequent), size])
    return [slice(before + 1, after) for before, after in bounds if after > before + 1]


def _spellings(value: float) -> tuple[float, ...]:
    """A float32 arrives as 0.1 or as 0.10000000149. Return both, if the value lies between."""
    wide = as_float32(value)
    if math.isnan(wide) or wide.is_integer():
        return (value,)
    low, high = sorted((wide, shortest(wide)))
    return (low, high) if low <= value <= high else (value,)


def _lowered(edge: float) -> float:
    """Move an edge so that no float32 has one spelling on each side of it."""
    return min(_spellings(edge))


def usual_range(values: Numbers, counts: Counts) -> tuple[float, float]:
    """Return bounds that leave out the outermost 1% of the rows, and of the distinct values.

    Rows alone would give a column that is nearly always 0 no range at all.
    """
    low, high = counts.cumsum().searchsorted(np.array([_TAIL, 1 - _TAIL]) * counts.sum())
    outer = math.ceil(_TAIL * (len(values) - 1))
    return float(values[min(low, outer)]), float(values[max(high, len(values) - 1 - outer)])
