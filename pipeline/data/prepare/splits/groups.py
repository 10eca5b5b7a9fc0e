"""Finding the rows that share an outcome, by a column or as runs of neighbours.

The rows of an impression share one click, so each tells of the others' labels in reverse. Those of
an order share one label. Neither holds for a row of tomorrow, which is of another impression.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.learnt import Keys, limit_for, mixed
from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.data.prepare.splits.excerpt import Excerpt, collision
from prectr.pipeline.data.prepare.splits.keys import text_keys
from prectr.pipeline.data.prepare.splits.log import Log
from prectr.pipeline.data.roles.sample import words_of
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import quoted

ID_WORDS = frozenset(("id", "uuid", "guid", "key"))
_EVENTS = {
    *("impression", "imp", "request", "req", "session", "visit", "pageview", "slate", "auction"),
    *("search", "srch", "order", "basket", "transaction", "display"),
}
_SAMPLE_ROWS, _SAMPLE_CELLS = 1 << 16, 1 << 21
_FEWEST_GROUPS = 40
_SIGNIFICANT = 4.5
_LARGEST_EVENT, _LARGEST_UNNAMED = 200, 20
"""A row's group has at most so many rows on average. A larger one is a user, and will be back."""
_EXCLUSIVE = 0.7
"""The rows beside a click have at most this share of the usual click rate."""
_SHARED, _SHARED_BY_NEIGHBOURS = 0.9, 0.3
"""The labels of a group correlate at least so much."""


class Groups(NamedTuple):
    """The rows that stay together."""

    columns: Sequence[str]
    are_runs: bool
    """Whether only neighbours with the same values are a group."""
    text: str

    def reader(self, log: Log) -> Callable[[Piece], Keys]:
        """Return what gives each training row its group's key. Every rank must call this."""

        def values(piece: Piece) -> Keys:
            cells, keys = log.cells(piece), np.zeros(piece.origin.size, np.uint64)
            for name in self.columns:
                keys = mixed(keys) + _keys(cells[name])
            return keys[piece.trains()]

        def by_value(piece: Piece) -> Keys:
            keys = values(piece)  # A row without a value is a group by itself.
            return np.where(keys == 0, piece.rows[piece.trains()].astype(np.uint64), keys)

        if not self.are_runs:
            return by_value

        def ends(piece: Piece) -> tuple[int, int, int]:
            keys = values(piece)
            return int(keys[0]), int(keys[-1]), int(_run_numbers(keys)[-1])

        starts, last, runs = {}, None, 0
        for piece, (first, final, count) in zip(log.training, log.each(ends), strict=True):
            starts[piece.path] = runs + (first != last)
            last, runs = final, starts[piece.path] + count
        return lambda piece: (_run_numbers(values(piece)) + starts[piece.path]).astype(np.uint64)


def groups_of(name: str, reason: str) -> Groups:
    return Groups(
        [same_name(name)], False, f"Rows with one {quoted(name)} stay together, {reason}."
    )


def names_an_event(name: str) -> bool:
    words = words_of(name) - ID_WORDS
    return len(words) == 1 and words <= _EVENTS


class _Dependence(NamedTuple):
    """How the labels of one group's rows depend on each other."""

    correlation: float
    deviations: float
    """The correlation in standard errors."""
    rate: float
    """The share of the rarer label."""
    size: float
    """The mean size of a row's group, among those of several rows."""

    @classmethod
    def of(
        cls, groups: NDArray[np.integer], rows: NDArray[Any], clicks: NDArray[Any]
    ) -> "_Dependence":
        sizes, clicked = np.bincount(groups, rows), np.bincount(groups, clicks)
        sizes, clicked = sizes[sizes > 1], clicked[sizes > 1]
        if len(sizes) < _FEWEST_GROUPS or clicked.sum() in (0, sizes.sum()):
            return cls(0, 0, 0.5, np.inf)
        rate = clicked.sum() / sizes.sum()
        squares = clicked * (1 - rate) ** 2 + (sizes - clicked) * rate**2
        products = (((clicked - sizes * rate) ** 2 - squares) / (sizes - 1)).sum() / (
            rate - rate**2
        )
        error = np.sqrt((2 * sizes / (sizes - 1)).sum())
        size = (sizes**2).sum() / sizes.sum()
        return cls(products / sizes.sum(), products / error, min(rate, 1 - rate), size)

    @property
    def is_reversed(self) -> bool:
        return self.deviations < -_SIGNIFICANT

    @property
    def beside_a_click(self) -> float:
        """The click rate of the rows beside a click, as a share of the usual one."""
        return 1 + self.correlation * (1 - self.rate) / self.rate

    def reason(self, are_neighbours: bool) -> str | None:
        """Say why the groups share an outcome, if they do."""
        if self.is_reversed and self.beside_a_click < _EXCLUSIVE:
            return "since they share their clicks"
        least = _SHARED_BY_NEIGHBOURS if are_neighbours else _SHARED
        is_alike = self.deviations > _SIGNIFICANT and self.correlation >= least
        return (
            "since they share their label" if is_alike and self.size <= _LARGEST_UNNAMED else None
        )


def find_groups(log: Log, excerpt: Excerpt) -> tuple[Groups | None, list[str]]:
    """Return the groups, and the inputs whose values each have a fixed share of clicks.

    Those are the users of whole impressions, or values that got their negatives by sampling.
    """
    found, names = _by_column(log, excerpt), log.names
    balanced = [names[name] for name, own in found.items() if own.is_reversed and log.input(name)]
    events = [
        n for n, own in found.items() if names_an_event(names[n]) and own.size < _LARGEST_EVENT
    ]
    if events:
        name = max(events, key=lambda name: found[name].size)
        return groups_of(names[name], "since it names an event"), balanced
    in_runs = [name for name in excerpt.codes if _comes_in_runs(excerpt, name)]
    shared = {
        name: reason
        for name, own in found.items()
        if (reason := own.reason(name in in_runs and _is_contiguous(excerpt, name)))
    }
    if shared:
        name = max(shared, key=lambda name: abs(found[name].correlation))
        return groups_of(names[name], shared[name]), balanced
    if in_runs:
        changes = np.any([np.diff(excerpt.codes[name]) != 0 for name in in_runs], 0)
        known, runs = excerpt.labels >= 0, np.r_[0, changes.cumsum()]
        if reason := _Dependence.of(runs, known, excerpt.labels > 0).reason(False):
            shown = " and ".join(quoted(names[name]) for name in in_runs[:3])
            text = f"Neighbouring rows with the same {shown} stay together, {reason}."
            return Groups(in_runs, True, text), balanced
    return _by_history(log), balanced


def _by_column(log: Log, excerpt: Excerpt) -> dict[str, _Dependence]:
    """Measure each column that may name groups, on all rows of a sample of its values."""
    names = [
        name
        for name in excerpt.cells
        if excerpt.distinct(name) >= _FEWEST_GROUPS
        and (not (column := log.input(name)) or column.role in ("category", "time"))
    ]
    limit = limit_for(log.rows, min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(1, len(names))))

    def count(piece: Piece) -> list[NDArray[np.uint64]]:
        cells, labels = log.cells(piece), piece.first_labels()
        counts, found = piece.trains() & ~piece.are_copies() & (labels >= 0), []
        for name in names:
            if name not in cells:
                found.append(np.empty((3, 0), np.uint64))
                continue
            keys, codes = text_keys(cells[name].dictionary), cells[name].indices.to_numpy()
            is_sampled = (keys > 0) & (keys <= limit)
            rows = np.flatnonzero(is_sampled[codes] & counts)
            sums = (np.bincount(codes[rows], own, len(keys)) for own in (None, labels[rows]))
            found.append(
                np.stack([keys[is_sampled], *(s[is_sampled].astype(np.uint64) for s in sums)])
            )
        return found

    found = {}
    for name, parts in zip(names, zip(*log.each(count), strict=True), strict=True):
        keys, rows, clicks = np.hstack(parts)
        groups = np.unique(keys, return_inverse=True)[1]
        found[name] = _Dependence.of(groups, rows.astype(np.int64), clicks.astype(np.int64))
    return found


def _comes_in_runs(excerpt: Excerpt, name: str) -> bool:
    repeats = (np.diff(excerpt.codes[name]) == 0).sum() / max(1, len(excerpt) - 1)
    return bool(repeats - excerpt.collision(name) > 0.3)


def _is_contiguous(excerpt: Excerpt, name: str) -> bool:
    return bool(np.count_nonzero(np.diff(excerpt.codes[name])) < 1.1 * excerpt.distinct(name))


def _by_history(log: Log) -> Groups | None:
    """Find the column whose rows hold each other's outcomes in their histories."""
    if not (sequences := [column for column in log.columns if column.role == "sequence"]):
        return None

    def user() -> str | None:
        piece = log.training[0]
        cells = log.cells(piece)
        sketches = [_least_items(piece, c, cells[same_name(c.name)]) for c in sequences]
        sketch = max(sketches, key=lambda keys: len(np.unique(keys)))
        rows = np.flatnonzero(sketch)
        by_chance, shares = collision(np.unique(sketch[rows], return_inverse=True)[1]), {}
        for name, own in cells.items():
            is_category = not (column := log.input(name)) or column.role == "category"
            if is_category and len(own.dictionary) >= _FEWEST_GROUPS:
                codes = own.indices.to_numpy()
                order = rows[codes[rows].argsort(stable=True)]
                agree = (np.diff(sketch[order]) == 0)[np.diff(codes[order]) == 0]
                shares[name] = agree.sum() / max(len(rows), 100) - by_chance
        return next(
            (n for n in sorted(shares, key=shares.__getitem__)[::-1] if shares[n] > 0.2), None
        )

    name = log.ranks.on_rank0(user)
    reason = "since their histories hold each other's outcomes"
    return groups_of(log.names[name], reason) if name else None


def _least_items(piece: Piece, column: Column, cells: pa.DictionaryArray) -> Keys:
    """Return the least key among each list's items, in which similar lists often agree."""
    tokens = piece.tokens(column, cells)
    assert tokens.lengths is not None
    items, starts = text_keys(tokens.fields[0])[tokens.places], tokens.lengths.cumsum()
    least: Keys = np.minimum.reduceat(items, starts - tokens.lengths)
    return np.asarray(least[cells.indices.to_numpy()])


def _keys(cells: pa.DictionaryArray) -> Keys:
    return np.asarray(text_keys(cells.dictionary).take(cells.indices.to_numpy()))


def _run_numbers(keys: Keys) -> NDArray[np.int64]:
    numbers: NDArray[np.int64] = np.r_[0, np.cumsum(keys[1:] != keys[:-1])]
    return numbers
