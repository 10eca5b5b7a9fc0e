"""What the validation rows show of the rows to come, by which the statistics are chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from prectr.modules.schema import UNKNOWN
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.encoder import load_columns, owners
from prectr.pipeline.data.encoding.id_map import IdMap
from prectr.pipeline.data.late_values import LateValues
from prectr.pipeline.training.side_inputs.sample import CountedRows, RowSample

_DAY = 86_400
_FEWEST_ROWS = 500
_FIRST_SHARE = 0.02
_OLD_SHARE = 0.1
"""In a log of about a day, so many of the first rows stand for the days before it."""


@dataclass(frozen=True)
class Outlook:
    """The rows of the model that is measured.

    That model must last through its validation and test rows. A refit has learnt those, and meets
    the next day's, so it goes by the first day of the validation rows.
    """

    train: Dataset
    valid: Dataset
    splits: Mapping[str, Dataset]
    is_refit: bool
    looks_back: bool = True
    """Whether a row's statistics may come from its past alone, where the log has times."""

    @property
    def earlier(self) -> RowSample:
        return self._train.sample

    @cached_property
    def later(self) -> list[RowSample]:
        """The samples on one of which a statistic must hold. The last is the likest to come."""
        if self.train.splitting.is_random:
            return []
        return [self._valid, self.soonest] if self.is_refit else [self._valid]

    @cached_property
    def soonest(self) -> RowSample:
        """The validation rows of their first day, or their earlier half if days are unknown."""
        sample, splitting = self._valid, self.valid.splitting
        if sample.moments is None or not splitting.is_timed or np.isnan(sample.moments).any():
            return sample
        times = np.sort(sample.moments)
        day = times.searchsorted(times[0] + _DAY) if splitting.is_calendar else len(times) // 2
        last = times[min(max(day, _FEWEST_ROWS), len(times)) - 1]
        return sample.take(np.flatnonzero(sample.moments <= last))

    def unknown_next_day(self, maps: Sequence[IdMap]) -> NDArray[np.float64]:
        """Return each field's share of rows that a refit will embed as out of vocabulary.

        The `soonest` rows of an update or a short log may span an hour, in which few values are
        new. So it also goes by what appeared in the course of a day: an update's first, given the
        maps from its old model's ids, or else the last of the training rows.
        """
        late, schema = self.valid.late or LateValues({}), self.valid.schema
        by_field = zip(schema.single_valued, self.soonest.ids, strict=True)
        shares = np.array([((ids == UNKNOWN) | late.among(n, ids)).mean() for n, ids in by_field])
        moments, held_out = self.earlier.moments, self._valid.moments
        if moments is None or held_out is None or not self.train.splitting.is_calendar:
            return shares
        if maps:
            start = moments.min()
            by_field = zip(schema.single_valued, self.earlier.ids, strict=True)
            are_new = (~maps[field].known[ids] for field, ids in by_field)
        elif np.ptp(held_out) < _DAY:
            start = max(moments.max() - _DAY, np.quantile(moments, _OLD_SHARE))
            # That a log's last day brought its first Saturday says nothing of the next day.
            columns = owners(load_columns(self.train.folder))
            by_field = zip(schema.single_valued, self.earlier.ids, strict=True)
            are_new = (
                ~np.isin(ids, ids[moments < start]) & (columns[field].role != "time")
                for field, ids in by_field
            )
        else:
            return shares
        # What is new from the first rows on, as after a gap or in a new market, is new only once.
        since = moments >= start
        soon = np.quantile(moments[since], _FIRST_SHARE)
        first, day = since & (moments <= soon), since & (moments < soon + _DAY)
        appeared = [new[day].mean() - new[first].mean() for new in are_new]
        return np.asarray(np.maximum(shares, appeared))

    def labelled(self, train: Dataset) -> CountedRows:
        """Return the rows to count, for the measured model's rows or the refit's."""
        return CountedRows(train) if self.is_refit else self._train

    def without_labels(self) -> list[CountedRows]:
        """Return the rows whose label is hidden, and those that have none."""
        whole = replace(self.splits["train"], order=self.train.order, late=self.train.late)
        found = []
        if len(self.train) < len(whole):
            found.append(CountedRows(whole, len(self.train)))
        if "unlabelled" in self.splits:
            rows = replace(self.splits["unlabelled"].masked(), late=self.train.late)
            found.append(CountedRows(rows, 0, may_be_scored=True))
        return found

    @cached_property
    def _train(self) -> CountedRows:
        return CountedRows(self.train)

    @cached_property
    def _valid(self) -> RowSample:
        return RowSample.of(self.valid.with_moments())
