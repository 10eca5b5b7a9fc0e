"""Choosing the fields, and the pairs of fields, that get target statistics."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import combinations, islice

import numpy as np
from numpy.typing import NDArray

from prectr.modules.schema import Schema
from prectr.modules.side_inputs.tally_table import ID_LIMIT, MAX_CROSSES
from prectr.pipeline.training.side_inputs.sample import RowSample, numbered, rate_of

Cross = tuple[int, int]
"""Two places among the fields of one id. A single field has its place twice."""

_MAX_PAIRS = 32
_MOST_COMPARED = 96
"""Among more pairs than this, forward selection finds those that fit the sample by chance."""
_PAIRED_FIELDS = 24
_ROWS = 1 << 16
_TELLING, _CONVINCING = 2, 3
"""The t-statistics that make a field a favourite for pairing, and let a pair in."""
_NEW_SHARE = 0.01
"""A pair is left out if the chosen crosses explain all but this share of its guesses' variance."""
_LASTING = 0.5
"""On later rows, a cross must keep this share of what it tells about the training rows."""


class _Evidence:
    """Measure how well the rows with a key predict the first label of others."""

    def __init__(self, sample: RowSample) -> None:
        self._sample, clicks, weights = sample, sample.clicks[0], sample.weights[0]
        rate = rate_of(clicks.sum(), weights.sum())
        self._excess, self._variance = clicks - weights * rate, weights * rate * (1 - rate)

    def t_statistic(self, cross: Cross) -> float:
        guess, rows = self._guesses(cross)
        noise = np.sqrt(2 * (self._variance[rows] * guess**2).sum() + 1e-9)
        return float((self._excess[rows] * guess).sum() / noise)

    def by_news(
        self, crosses: Sequence[Cross], known: Sequence[Cross], is_fit: Callable[[Cross], bool]
    ) -> Iterator[Cross]:
        """Yield the fit cross that adds most to the known and the yielded ones, while any adds.

        This is forward selection in a regression on the guesses. By what each tells alone, pairs
        that only repeat a telling field would take every place.
        """
        crosses = [*known, *crosses]
        guesses = np.zeros((len(crosses), len(self._excess)), np.float32)
        for own, cross in zip(guesses, crosses, strict=True):
            guess, rows = self._guesses(cross)
            own[rows] = guess
        told = (guesses @ self._excess.astype(np.float32)).astype(float)
        guesses *= np.sqrt(self._variance)
        overlaps = (guesses @ guesses.T).astype(float)
        least = _NEW_SHARE * overlaps.diagonal()
        for turn in range(len(crosses)):
            left = overlaps.diagonal()
            news = np.where(left > least, told**2 / np.maximum(left, 1e-12), -1)
            best = turn if turn < len(known) else int(news.argmax())
            least[best] = np.inf
            if news[best] >= 0 and (turn < len(known) or is_fit(crosses[best])):
                shares = overlaps[best] / left[best]
                told = told - shares * told[best]
                overlaps = overlaps - np.outer(shares, overlaps[best])
                if turn >= len(known):
                    yield crosses[best]

    def recurs(self, cross: Cross) -> bool:
        """Tell whether keys recur outside a group. Otherwise training learns nothing of them."""
        return not self._sample.is_grouped or bool(
            (abs(self._guesses(cross)[0]) > 1e-9).sum() > 0.01 * len(self._excess)
        )

    def lasts(self, cross: Cross, later: "_Evidence") -> bool:
        """Tell whether the guesses cover later rows, and still hold there."""
        guess, rows = self._guesses(cross)
        told = (self._excess[rows] * guess).sum() / self._variance.sum()
        if cross[0] == cross[1] and told > 0:
            # Even a fading effect is better told by its statistic than learnt through other fields.
            return True
        (keys, _), (later_keys, later_rows) = (own._sample.keys(0, cross) for own in (self, later))
        distinct, places = numbered(np.r_[keys, later_keys])
        excess, variance = (
            np.bincount(places[: len(keys)], own[rows], len(distinct))[places[len(keys) :]]
            for own in (self._excess, self._variance)
        )
        kept = (later._excess[later_rows] * excess / (variance + 1)).sum()
        # Rows of one impression share one click, so within it they tell of each other in reverse.
        return bool(kept * np.sign(told) >= _LASTING * abs(told) * later._variance.sum())

    def _guesses(self, cross: Cross) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """Return a guess for each row that has a key, from the rows with it in other groups."""
        keys, rows = self._sample.keys(0, cross)
        places = numbered(keys)[1]
        owners = np.arange(len(rows))
        if self._sample.is_grouped and self._sample.moments is not None:
            groups = numbered(self._sample.moments[rows].view(np.int64))[1]
            owners = numbered(places * len(rows) + groups)[1]
        excess, variance = (
            np.bincount(places, own[rows])[places] - np.bincount(owners, own[rows])[owners]
            for own in (self._excess, self._variance)
        )
        return excess / (variance + 1), rows


def choose_crosses(
    sample: RowSample,
    schema: Schema,
    later: Sequence[RowSample] = (),
    balanced: Collection[int] = (),
) -> list[Cross]:
    """Return the fields and the pairs whose statistics best predict the first label.

    Validation rows that may be `later` in time rule out what holds only within a day or a session.
    The other rows of a `balanced` field's value would give a row's label away.
    """
    evidence = _Evidence(sample.spread(_ROWS))
    held_out = [_Evidence(rows.spread(_ROWS)) for rows in later]
    sizes = [schema.sizes[field] for field in schema.single_valued]

    def lasts(cross: Cross) -> bool:
        # The sample has too few rows of a large field's values to show that it tells anything.
        is_large = cross[0] == cross[1] and sizes[cross[0]] > _ROWS and alone[cross] > -_TELLING
        return not held_out or is_large or any(evidence.lasts(cross, rows) for rows in held_out)

    fields = [
        (place, place)
        for place, field in enumerate(schema.single_valued)
        if not schema.fields[field].is_absent
    ]
    alone = {field: evidence.t_statistic(field) for field in fields}
    telling = (
        field
        for field in sorted(alone, key=lambda field: -alone[field])
        if schema.single_valued[field[0]] not in balanced and evidence.recurs(field)
    )
    singles = list(islice(filter(lasts, telling), MAX_CROSSES - _MAX_PAIRS))
    # The network finds the pairs of small fields by itself, so the large ones come first.
    favourites = sorted(alone, key=lambda f: (-sizes[f[0]] * (alone[f] > _TELLING), -alone[f]))
    paired = [place for place, _ in favourites if sizes[place] <= ID_LIMIT]
    pairs = combinations(sorted(paired[:_PAIRED_FIELDS]), 2)
    convincing = {pair: t for pair in pairs if (t := evidence.t_statistic(pair)) > _CONVINCING}
    ranked = sorted(convincing, key=lambda pair: -convincing[pair])
    compares = _MAX_PAIRS < len(ranked) <= _MOST_COMPARED
    chosen = evidence.by_news(ranked, singles, lasts) if compares else filter(lasts, ranked)
    return sorted(singles) + list(islice(chosen, _MAX_PAIRS))


def hosts(crosses: Sequence[Cross], schema: Schema, first: int = 0) -> NDArray[np.int64]:
    """Give each cross to whichever of its fields has fewer, and return each field's slots.

    No field before the `first` gets any.
    """
    hosted: list[list[int]] = [[] for _ in schema.fields]
    fields = schema.single_valued
    for number, cross in enumerate(crosses):
        able = (hosted[fields[place]] for place in cross if fields[place] >= first)
        min(able, key=len).append(number)
    slots = max(map(len, hosted))
    return np.array([numbers + [len(crosses)] * (slots - len(numbers)) for numbers in hosted])
