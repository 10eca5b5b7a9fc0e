"""How far a number lies into its bucket, which a piecewise-linear embedding interpolates by."""

from bisect import bisect_right
from itertools import pairwise

import numpy as np

from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.values.numbers import Numbers

_POINT = 1e-6
"""A bucket that is this narrow, for the size of its values, holds one value in two spellings."""


class Positions:
    """A position runs from 0 at a bucket's lower edge to 1 at its upper one.

    The outer buckets end where nearly all training values do, so an outlier moves nothing far.
    """

    def __init__(self, column: Column) -> None:
        self._edges = column.edges
        ends = (column.low or 0.0, *column.edges, column.high or 0.0)
        self._starts = ends[:-1]
        self._slopes = [
            1 / (stop - start) if _POINT * abs(start) + 1e-300 < stop - start < np.inf else 0.0
            for start, stop in pairwise(ends)
        ]

    def of(self, number: float) -> float:
        """Return the position of one number. That of NaN is 0."""
        bucket = bisect_right(self._edges, number)
        position = (number - self._starts[bucket]) * self._slopes[bucket]
        return min(position, 1.0) if position > 0 else 0.0

    def of_all(self, numbers: Numbers) -> Numbers:
        """Return the position of each number."""
        buckets = np.searchsorted(self._edges, numbers, "right")
        with np.errstate(invalid="ignore", over="ignore"):
            positions = (numbers - np.take(self._starts, buckets)) * np.take(self._slopes, buckets)
        return np.where(positions > 0, np.minimum(positions, 1), 0)
