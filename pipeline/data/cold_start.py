"""Making training rows as unfamiliar as later rows will be.

Where rows are split by time, many of the later ones hold an item or a user that training never saw.
Training rows have almost none, and those few are rare values, which behave differently. So the
model would lean on ids that it will not get, and take every new value for a rare one.

An unknown value will be a young one, and a known value an older one. So training hides each value
mostly in its earliest rows, and the model learns what youth means, as for a fresh article. In an
update, a value that the old model knew is not young, however early it comes in the new rows.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.optimize import brentq

from prectr.modules.schema import UNKNOWN
from prectr.pipeline.data.dataset import MOMENT, Dataset
from prectr.pipeline.data.encoding.id_map import IdMap

_SAMPLED_GROUPS = 16
_MAX_CELLS = 1 << 25
_MAX_FIRSTS = 1 << 20
"""Past this many, ids share their first moments, so some seem older or younger than they are."""
_YOUNGEST = 1e-3
"""Every age is at least this share of the rows' time span, which sets no moment wholly apart."""


class ValueAges(NamedTuple):
    """The chance that a row's value is hidden falls evenly with its age, to none at `span`."""

    rate: float
    """The share of the field's known values that is hidden."""
    firsts: NDArray[np.float64]
    """Each id first appears at this moment, which is minus infinity if that was before the rows."""
    least: float
    span: float

    def chances(self, ids: NDArray[np.int32], moments: NDArray[np.float64]) -> NDArray[np.float64]:
        ages = np.maximum(moments - self.firsts[ids % len(self.firsts)], 0) + self.least
        return np.maximum(1 - ages / self.span, 0)


@dataclass(frozen=True)
class Hiding:
    """Turn some ids of these fields into the out-of-vocabulary id."""

    fields: dict[int, ValueAges]
    by_age: bool
    """Whether the rows' moments tell time. Otherwise all rows of a value are equally young."""

    def __call__(self, rows: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        random, moments = np.random.default_rng(seed), _times(rows, self.by_age)
        for field, ages in self.fields.items():
            ids = rows.column(field).to_numpy()
            is_drawn = random.random(len(rows)) < ages.chances(ids, moments)
            ids = np.where(is_drawn & (ids >= 0), UNKNOWN, ids)
            rows = rows.set_column(field, rows.schema.field(field), pa.array(ids))
        return rows


def _times(rows: pa.RecordBatch, by_age: bool) -> NDArray[np.float64]:
    times: NDArray[np.float64] = rows[MOMENT].to_numpy() if by_age else np.zeros(len(rows))
    return times


def hiding_rates(train: Dataset, after: NDArray[np.float64]) -> dict[int, float]:
    """Return the share of each field's values to hide, for the `unknown_shares` of later rows."""
    shares = zip(train.schema.single_valued, unknown_shares(train), after, strict=True)
    return {field: float((later - now) / (1 - now)) for field, now, later in shares if later > now}


def hiding_for(train: Dataset, rates: Mapping[int, float], maps: Sequence[IdMap] = ()) -> Hiding:
    """Hide each field at its rate. An update gives the maps from its old model's ids."""
    by_age = train.splitting.is_timed
    if not rates:
        return Hiding({}, by_age)
    sample = _spread(train.share(min(1, _MAX_CELLS / len(rates) / len(train))))
    parts = sample.read_ahead(sample.read, sample.groups)
    names = [*(train.schema.keys[field] for field in rates), *[MOMENT] * by_age]
    rows = pa.concat_batches([part.select(names) for part in parts])
    fields = {}
    for (field, rate), ids in zip(rates.items(), rows.columns, strict=False):
        old = maps[field].known if maps else np.zeros(train.schema.sizes[field], np.bool_)
        fields[field] = _value_ages(ids.to_numpy(), _times(rows, by_age), old, rate)
    return Hiding(fields, by_age)


def _value_ages(
    ids: NDArray[np.int32], moments: NDArray[np.float64], old: NDArray[np.bool_], rate: float
) -> ValueAges:
    firsts = np.where(old[:_MAX_FIRSTS], -np.inf, np.inf)
    np.minimum.at(firsts, ids % len(firsts), moments)
    least, known = _YOUNGEST * float(np.ptp(moments) or 1), ids != UNKNOWN
    ages = (moments - firsts[ids % len(firsts)])[known] + least

    def hidden(log_span: float) -> float:
        return float(np.maximum(1 - ages / math.exp(log_span), 0).sum() / max(len(ages), 1))

    shortest, longest = math.log(least / 2), math.log(least / _YOUNGEST**3)
    if hidden(longest) <= rate:
        return ValueAges(hidden(longest), firsts, least, math.exp(longest))
    log_span = brentq(lambda tried: hidden(tried) - rate, shortest, longest, xtol=1e-6)
    return ValueAges(rate, firsts, least, math.exp(log_span))


def _spread(rows: Dataset) -> Dataset:
    return replace(rows, groups=rows.groups[:: math.ceil(len(rows.groups) / _SAMPLED_GROUPS)])


def unknown_shares(rows: Dataset) -> NDArray[np.float64]:
    sample = _spread(rows)
    counts = [
        [np.count_nonzero(part.column(n).to_numpy() == UNKNOWN) for n in rows.schema.single_valued]
        for part in sample.read_ahead(sample.read, sample.groups)
    ]
    shares: NDArray[np.float64] = np.sum(counts, 0) / len(sample)
    return shares
