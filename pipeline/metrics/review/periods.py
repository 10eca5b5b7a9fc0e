"""Cutting rows into periods, by a column of times or of numbers."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.columns import BadCell, Column
from prectr.pipeline.data.encoding.tokens import parse_all
from prectr.pipeline.metrics.review.slices import Slice, even_runs, number_text

MOST_PERIODS = 36
_FEWEST_PERIODS = 7
_ROWS_OF_A_PERIOD = 200
"""Fewer rows get fewer periods, down to the days of a week."""
_UNITS = ("s", "10s", "m", "10m", "h", "6h", "D", "W", "M", "3M", "Y", "10Y", "100Y", "1000Y")
_THURSDAY = np.timedelta64(3, "D")
"""NumPy's weeks start on a Thursday, which is this long after a Monday."""


def periods(column: Column, cells: pa.Array) -> list[Slice]:
    """Return the periods in order. A row without a time or a number is in none."""
    try:
        moments = parse_all(column, cells)
    except BadCell:
        return []
    rows = np.flatnonzero(np.isfinite(moments))
    if not len(rows):
        return []
    most = min(max(len(rows) // _ROWS_OF_A_PERIOD, _FEWEST_PERIODS), MOST_PERIODS)
    found = (_by_calendar if column.role == "time" else _by_quantile)(moments[rows], most)
    return [Slice(name, rows[within]) for name, within in found]


def _by_calendar(seconds: NDArray[np.float64], most: int) -> list[Slice]:
    """Take the shortest unit that gives few enough periods, and name each by its start in UTC."""
    times = np.floor(seconds).astype("datetime64[s]")
    for unit in _UNITS:
        shift = _THURSDAY * (unit == "W")
        starts = (times + shift).astype(f"datetime64[{unit}]").astype("datetime64[s]") - shift
        distinct, which = np.unique(starts, return_inverse=True)
        if len(distinct) <= most:
            break
    names = np.datetime_as_string(distinct).tolist()
    for zeros in (":00", "T00:00"):
        if not all(name.endswith(zeros) for name in names):
            break
        names = [name.removesuffix(zeros) for name in names]
    return [
        Slice(name.replace("T", " "), np.flatnonzero(which == place))
        for place, name in enumerate(names)
    ]


def _by_quantile(numbers: NDArray[np.float64], most: int) -> list[Slice]:
    distinct, counts = np.unique(numbers, return_counts=True)
    found = []
    for run in even_runs(counts, most):
        low, high = distinct[run[[0, -1]]]
        name = " to ".join(dict.fromkeys(map(number_text, (low, high))))
        found.append(Slice(name, np.flatnonzero((numbers >= low) & (numbers <= high))))
    return found
