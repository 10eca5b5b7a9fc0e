"""Histograms of numbers on a log scale, along which a change of unit is a plain shift."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from prectr.pipeline.data.values.numbers import Numbers

Histogram = NDArray[np.float64]
"""The count or share of the absolute values in each bin. Zeros are left out."""

PER_DECADE = 16
TINY = 1e-20
"""Anything smaller counts as zero."""
_ONE = 20 * PER_DECADE
BINS = 2 * _ONE + 1
_LEVELS = np.r_[0, 1 / (1 + np.exp(-np.linspace(-9, 9, 127))), 1]
"""The stored quantiles, which lie closer together in the tails."""
_WEIGHTS = np.diff(np.r_[0, (_LEVELS[1:] + _LEVELS[:-1]) / 2, 1])


def histogram(numbers: Numbers, weights: NDArray[np.number] | None = None) -> Histogram:
    """Count numbers that are finite and not zero."""
    bins = (np.log10(np.abs(numbers)) * PER_DECADE + (_ONE + 0.5)).astype(np.intp)
    return np.bincount(bins.clip(0, BINS - 1), weights, BINS).astype(np.float64)


def quantiles(counts: Histogram, levels: Sequence[float] | Numbers = _LEVELS) -> list[int]:
    """Return the bin at each level, from 0 for the least value to 1 for the greatest."""
    (used,) = counts.nonzero()
    if not len(used):
        return []
    places = (counts[used].cumsum() / counts.sum()).searchsorted(levels)
    return list(map(int, used[places.clip(max=len(used) - 1)]))


def from_quantiles(bins: Sequence[int]) -> Histogram:
    """Return the shares that stored quantiles stand for."""
    if not bins:
        return np.zeros(BINS)
    return np.bincount(bins, _WEIGHTS, BINS).astype(np.float64)


def median(counts: Histogram) -> float:
    return float(f"{10 ** ((quantiles(counts, [0.5])[0] - _ONE) / PER_DECADE):.2g}")


def decades(counts: Histogram, low: float, high: float) -> float:
    """Return the powers of ten between two quantiles."""
    first, last = quantiles(counts, [low, high])
    return (last - first) / PER_DECADE


def distance(now: Histogram, before: Histogram, shift: int = 0) -> float:
    """Return the Kolmogorov-Smirnov distance from `before` shifted, with a bin's slack."""
    ours, theirs = now.cumsum() / now.sum(), before.cumsum() / before.sum()
    theirs = np.interp(np.arange(BINS) - shift, np.arange(BINS), theirs, 0, 1)
    return float(max((ours[:-1] - theirs[1:]).max(), (theirs[:-1] - ours[1:]).max()))


def best_shift(now: Histogram, before: Histogram) -> tuple[float, float]:
    """Return the factor that maps `before` best onto `now`, and the distance that is left."""
    gap = round(float(np.arange(BINS) @ (now / now.sum() - before / before.sum())))
    shifts = sorted(range(gap - 4, gap + 5), key=lambda shift: abs(shift - gap))
    best = min(shifts, key=lambda shift: distance(now, before, shift))
    return 10 ** (best / PER_DECADE), distance(now, before, best)


def largest_part(now: Histogram, before: Histogram) -> float:
    """Return the largest share of `before` that could be distributed as `now` is.

    The end of a sorted file, or the dear goods of a shop, are such a part. Each tail of `now` that
    has ten values bounds it.
    """
    bounds, total = [1.0], now.sum()
    for tail in (tail for tail in (0.5, 0.1, 0.03) if tail * total >= 10):
        low, high = quantiles(now, [tail, 1 - tail])
        bounds += [before[: low + 2].sum() / tail, before[max(0, high - 1) :].sum() / tail]
    return float(min(bounds) / before.sum())


def share_beyond(now: Histogram, before: Histogram, factor: float) -> float:
    """Return the share of `now` that is `factor` times above all of `before`, or else below."""
    (least, greatest), margin = quantiles(before, [0, 1]), round(math.log10(factor) * PER_DECADE)
    return float(
        max(now[: max(0, least - margin)].sum(), now[greatest + margin :].sum()) / now.sum()
    )
