"""Telling counts from codes by how their values are spread. Where that fails, both views stay."""

import numpy as np

from prectr.pipeline.data.encoding.columns import Role
from prectr.pipeline.data.roles.buckets import Counts, tally
from prectr.pipeline.data.roles.sample import FEW_VALUES, Sample
from prectr.pipeline.data.values.numbers import Numbers, read_plain

_MANY_VALUES = 500
_UNSEEN_SHARE = 0.02
_RECURRING_SHARE = 0.2
_UNEVEN = 0.1
"""The Kolmogorov-Smirnov distance from a uniform spread, which ids have and counts seldom do."""


def views_of(integers: Sample) -> tuple[Role, ...]:
    """Return the column's role, and then any second view.

    Evenly spread integers may be either kind, and only there does the name decide.
    """
    values, counts = tally(read_plain(integers.cells), integers.counts)
    if len(values) <= FEW_VALUES or integers.has_some("^0[0-9]"):
        return ("category",)
    is_uneven = _is_uneven(values, np.sqrt(counts))
    code: tuple[Role, ...] = ("category",) if _recur(counts) else ()
    # Signed hashes are negative too, but huge.
    is_signed = np.count_nonzero(values < 0) > 2 and np.median(np.abs(values)) < 1e7
    if integers.hint == "quantity" or (is_signed and integers.hint != "code"):
        return ("number",) if is_uneven else ("number", *code)
    if np.median(np.abs(values)) >= 1e12 or not has_unseen_values(integers):
        return ("category",)
    if integers.hint == "code":
        return ("category", "number") if _is_uneven(values, np.ones(len(values))) else ("category",)
    if is_uneven:
        return ("category", "number") if _are_scattered(values, counts) else ("number", *code)
    return ("category",) if _is_key(values, counts) else ("category", "number")


def has_unseen_values(sample: Sample) -> bool:
    """Tell whether new rows will often hold a value that has no id, and so no rank either."""
    rare = sample.counts[sample.counts <= 2].sum()
    return len(sample) >= _MANY_VALUES or (
        len(sample) > FEW_VALUES and bool(rare > _UNSEEN_SHARE * sample.rows)
    )


def _is_uneven(values: Numbers, weights: Numbers) -> bool:
    shares = (weights.cumsum() - weights / 2) / weights.sum()
    low, high = np.interp([0.01, 0.99], shares, values)
    return bool(np.abs(shares - np.interp(values, [low, high], [0.01, 0.99])).max() > _UNEVEN)


def _uncommon(counts: Counts) -> Counts:
    """Leave out the few commonest values, such as 0 or a sentinel, which get their own buckets."""
    return np.where(counts > np.sort(counts)[-8], 0, counts)


def _recur(counts: Counts) -> bool:
    """Tell whether enough rows have a value that is frequent enough to be learnt by itself."""
    uncommon = _uncommon(counts)
    return bool(uncommon[uncommon >= 5].sum() >= _RECURRING_SHARE * counts.sum())


def _are_scattered(values: Numbers, counts: Counts) -> bool:
    """Tell whether values recur far more often than their neighbours occur, as codes do."""
    counts, gaps = _uncommon(counts).astype(float), np.diff(values)
    same = counts @ (counts - 1)
    neighbours = (counts[1:] * counts[:-1])[gaps <= np.quantile(gaps, 0.1)].sum()
    return bool(same > max(2 * neighbours, counts.sum()))


def _is_key(values: Numbers, counts: Counts) -> bool:
    """Tell whether no value repeats, though ten would by chance: a row's number, for example."""
    low, high = np.quantile(values, [0.01, 0.99])
    return bool(np.count_nonzero(counts > 1) <= 1 and len(values) ** 2 > 20 * (high - low))
