"""One pass over all rows, shared among the ranks, that adds them up by key and by fold."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from prectr.modules.side_inputs.statistics import FOLDS
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.training.side_inputs.crosses import Cross
from prectr.pipeline.training.side_inputs.folds import Folds
from prectr.pipeline.training.side_inputs.keys import Places
from prectr.pipeline.training.side_inputs.sample import RowSample, places_among, rate_of
from prectr.pipeline.training.side_inputs.value_shards import dealt, own_rows

_MANY_UNLABELLED = 20
"""Unlabelled rows may be those to score, and each would then count itself. So a key's count only
has them where they are so many that one makes no difference."""

Sums = NDArray[np.float64]


class Counter:
    """Hold [channels, places, FOLDS] sums.

    The channels are each label's weights and then its clicks. Any rows whose label is hidden
    follow, and then those that may be scored.
    """

    def __init__(
        self, places: Places, folds: Folds, shape: tuple[int, int], ranks: RankGroup
    ) -> None:
        """A tally has the `shape` [sums, labels]."""
        self._places, self._folds, self._ranks = places, folds, ranks
        self._sums, self._labels = shape
        channels = 2 * self._labels + 2 * (self._sums > 2)
        self._rows = int(places.layout[3].sum())
        self.own = own_rows(self._rows, ranks)
        self.keyed = np.zeros((channels, sum(map(len, places.keys)), FOLDS))
        self.values = np.zeros((channels, len(self.own), FOLDS))
        self._totals = np.zeros((channels, 1, FOLDS))

    def count(self, crosses: Sequence[Cross], chunks: Iterable[RowSample]) -> None:
        """Add this rank's chunks. Every rank must call this, with equally many."""
        keys, (large, _, starts, _) = self._places.keys, self._places.layout.tolist()
        firsts = np.cumsum([0, *map(len, keys)])
        for chunk in chunks:
            folds, channels = self._folds.of(chunk), self._channels(chunk)
            _add(self._totals, folds, channels.items())
            for number in self._places.counted:
                cross = crosses[number]
                if number in large:
                    rows = chunk.known(cross)
                    places = (
                        chunk.ids[cross[0]][rows].astype(np.int64) + starts[large.index(number)]
                    )
                else:
                    found, rows = chunk.keys(number, cross)
                    places = places_among(found, keys[number])
                    rows, places = rows[places >= 0], places[places >= 0] + firsts[number]
                cells = places * FOLDS + folds[rows]
                addends = {channel: values[rows] for channel, values in channels.items()}
                if number in large:
                    self._add_to_values(cells, addends)
                else:
                    _add(self.keyed, cells, addends.items())
        self._ranks.add_up(self.keyed)
        self._ranks.add_up(self._totals)

    @property
    def weights(self) -> Sums:
        """The sum of each label's weights."""
        return np.asarray(self._totals[: self._labels].sum((1, 2)))

    @property
    def rates(self) -> Sums:
        """The [FOLDS + 1, labels] click rates that each fold sees, and then those of all rows."""
        weights, clicks = np.split(self._folds.seen(self._totals[: 2 * self._labels, 0]), 2)
        return rate_of(clicks, weights).T

    def tallies(self, sums: Sums) -> NDArray[np.float32]:
        """Turn sums into the [places, FOLDS + 1, sums, labels] tallies that each fold sees."""
        labels = self._labels
        tallies = np.empty((sums.shape[1], FOLDS + 1, self._sums, labels), np.float32)
        for label, rate in enumerate(self.rates.T):
            weights, clicks = map(self._folds.seen, (sums[label], sums[labels + label]))
            tallies[:, :, 0, label], tallies[:, :, 1, label] = weights, clicks - weights * rate
        if self._sums > 2:
            hidden, scored = sums[2 * labels :]
            are_many = scored.sum(1, keepdims=True) >= _MANY_UNLABELLED
            tallies[:, :, 2] = self._folds.seen(hidden + scored * are_many)[..., None]
        return tallies

    def _channels(self, chunk: RowSample) -> dict[int, Sums]:
        if chunk.is_labelled:
            return dict(enumerate([*chunk.weights, *chunk.clicks]))
        return {2 * self._labels + chunk.may_be_scored: np.ones(chunk.ids.shape[1])}

    def _add_to_values(self, cells: NDArray[np.int64], addends: dict[int, Sums]) -> None:
        # A frequent value's rows are added up first, lest its rank get work for each of them.
        cells, places = np.unique(cells, return_inverse=True)
        summed = (np.bincount(places, values, len(cells)) for values in addends.values())
        received = dealt(cells // FOLDS, np.stack([cells, *summed], 1), self._rows, self._ranks)
        cells = received[:, 0].astype(np.int64) - self.own.start * FOLDS
        _add(self.values, cells, zip(addends, received.T[1:], strict=True))


def _add(sums: Sums, cells: NDArray[np.int64], addends: Iterable[tuple[int, Sums]]) -> None:
    for channel, values in addends:
        np.add.at(sums[channel].reshape(-1), cells, values)
