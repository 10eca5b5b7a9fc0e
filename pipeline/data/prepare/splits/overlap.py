"""Finding the rows of new files that a model has met before, and not those alike by chance.

A run of neighbours that the record has in the same order is no chance. Other rows count only if
far more of them match than chance explains. Either way their labels must match too, since a log
may ask about the same candidates every day.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.learnt import (
    ALL_KEYS,
    LEARNT,
    NEW,
    Codes,
    Keys,
    RowRecord,
)
from prectr.pipeline.data.prepare.pieces import IDENTITIES, STATES, TAUGHT, TIMES, Piece
from prectr.pipeline.data.prepare.splits.log import Log
from prectr.pipeline.errors import UserError

_NEIGHBOURS = 8
_DENSE = 0.3


class Matches(NamedTuple):
    """The counts of some rows that the record would hold if it had met them."""

    rows: int = 0
    alike: int = 0
    other_label: int = 0
    """So many of the alike rows differ in their label."""
    clicks: int = 0

    def are_the_same_rows(self, chance: float, recorded: int) -> bool:
        excess = self.alike - chance * self.rows
        error = math.sqrt(self.rows * chance * (1 - chance) * (1 + self.rows / max(1, recorded)))
        if excess < min(self.rows, max(4 * error + 3, self.alike / 4)) or not self.alike:
            return False
        rate = self.clicks / self.rows
        # Two rows that are only alike differ in their label with about this chance.
        differing = 2 * rate * (1 - rate)
        return self.other_label <= differing * (self.alike - 0.75 * excess)


class Comparison:
    """Some rows' keys and labels, set against a record."""

    def __init__(self, record: RowRecord, keys: Keys, labels: Codes) -> None:
        self._states, self._labels = record.states_of(keys), labels
        self._alike = self._states != NEW
        self._differs = self._alike.copy()
        self._differs[self._alike] = ~record.has_labels(keys[self._alike], labels[self._alike])
        self._in_run = np.zeros(len(keys), np.bool_)
        if self._alike.sum() > 1:
            places = record.places_of(keys)
            if self._matches(places >= 0).are_the_same_rows(0, 1):
                self._in_run = places >= 0
                # Where most rows are alike a learnt one, only its place tells a row's own state.
                if record.chance > _DENSE:
                    self._states[self._in_run] = record.states[places[self._in_run]]

    @property
    def scattered(self) -> Matches:
        return self._matches(~self._in_run)

    def states(self, with_scattered: bool) -> Codes:
        return np.where(self._in_run | with_scattered, self._states, NEW).astype(np.int8)

    def _matches(self, rows: NDArray[np.bool_]) -> Matches:
        parts = rows, self._alike[rows], self._differs[rows], self._labels[rows] > 0
        return Matches(*(int(part.sum()) for part in parts))


def has_learnt(record: RowRecord, rows: RowRecord) -> bool:
    """Tell whether a model has learnt more of another record's rows than chance explains."""
    rows = rows.where(rows.keys <= record.limit)
    learnt = record.where(record.states == LEARNT)
    compared = Comparison(learnt, rows.keys, rows.labels)
    is_overlap = compared.scattered.are_the_same_rows(learnt.chance, len(learnt.keys))
    return bool(compared.states(is_overlap).any())


def with_identities(log: Log, record: RowRecord | None, has_lost_columns: bool) -> Log:
    """Know the rows as a record does that began before the columns changed.

    Added columns are no part of a row's key. A key that held a column which is gone cannot be made
    again, so a row takes that of its place in a long run of the same labels.
    """
    first = [place for place, column in enumerate(log.columns) if not column.is_added]
    by_labels = record if has_lost_columns and record and record.limit == ALL_KEYS else None
    if len(first) == len(log.columns) and not by_labels:
        return log

    def store(piece: Piece) -> Piece:
        keys = piece.keys().copy()
        if 0 < len(first) < len(log.columns):
            keys = log.keys(piece, first)
        if by_labels:
            rows = np.flatnonzero(piece.are_labelled())
            places = by_labels.places_of_labels(piece.first_labels()[rows])
            keys[rows[places >= 0]] = by_labels.keys[places[places >= 0]]
        return piece.store(IDENTITIES, keys)

    return log.changed(store)


class Taught(NamedTuple):
    """A frozen source's record, and the columns that key it, by their places in a piece."""

    record: RowRecord
    columns: Mapping[int, Column]

    def keys(self, log: Log, piece: Piece) -> Keys:
        columns = [self.columns.get(place, own) for place, own in enumerate(log.columns)]
        return replace(log, columns=columns).keys(piece, list(self.columns))


def with_taught(log: Log, sources: Sequence[Taught], split: str) -> Log:
    """Mark the rows of one split's files that a source has learnt, for whichever label."""

    def mark(piece: Piece, states: Codes) -> Piece:
        taught = piece.are_taught() | (states == LEARNT)
        return piece.store(TAUGHT, taught) if taught.any() else piece

    for source in sources:
        log = with_states(
            log, source.record.for_another_label(), split, partial(source.keys, log), mark
        )
    return log


def with_states(
    log: Log,
    record: RowRecord,
    split: str,
    keys_of: Callable[[Piece], Keys] = Piece.identities,
    keep: Callable[[Piece, Codes], Piece] = lambda piece, states: piece.store(STATES, states),
) -> Log:
    """Store what the record's model has done with each row of one split's files."""
    pieces = [piece for piece in log.pieces if piece.split == split]

    def compare(piece: Piece) -> tuple[Comparison, NDArray[np.bool_]]:
        keys = keys_of(piece)
        sampled = (keys <= record.limit) & piece.are_labelled()
        return Comparison(record, keys[sampled], piece.first_labels()[sampled]), sampled

    def tally(piece: Piece) -> tuple[Matches, bool]:
        compared, _ = compare(piece)
        return compared.scattered, bool(compared.states(False).any())

    tallies, in_runs = zip(*log.each(tally, pieces), strict=True) if pieces else ((), ())
    matches = Matches(*map(sum, zip(*tallies, strict=True)))
    is_overlap = matches.are_the_same_rows(record.chance, len(record.keys))
    if not (is_overlap or any(in_runs)):
        return log

    def store(piece: Piece) -> Piece:
        if piece.split != split:
            return piece
        compared, sampled = compare(piece)
        states = np.zeros(len(sampled), np.int8)
        states[sampled] = compared.states(is_overlap)
        if record.limit < ALL_KEYS and states.any():
            states = _spread(piece, states, sampled, _orders(piece))
        return keep(piece, np.where(piece.are_labelled(), states, NEW).astype(np.int8))

    return log.changed(store)


def _orders(piece: Piece) -> Sequence[NDArray[np.intp]]:
    by_time = [piece.load(TIMES).argsort(stable=True)] if TIMES in piece.stored else []
    return [np.arange(piece.origin.size), *by_time]


def _spread(
    piece: Piece, states: Codes, sampled: NDArray[np.bool_], orders: Sequence[NDArray[np.intp]]
) -> Codes:
    """Judge the rows that a thinned record cannot know by the sampled ones on either side.

    That needs an order in which the met rows come in long stretches.
    """

    def changes(order: NDArray[np.intp]) -> int:
        return int(np.count_nonzero(np.diff(states[order][sampled[order]] != NEW)))

    order = min(orders, key=changes)
    if changes(order) > 2 * len(piece.origin.spans) + sampled.sum() / 50:
        raise UserError(
            f"{piece.origin.files}: about {(states[sampled] != NEW).mean():.0%} of the rows have"
            " been learnt already, and lie scattered among new ones. After so many rows, the model"
            " cannot tell which they are. Give only the new rows."
        )
    places = np.flatnonzero(sampled[order])
    known = np.pad(states[order][places], _NEIGHBOURS)
    windows = np.lib.stride_tricks.sliding_window_view(known, 2 * _NEIGHBOURS)
    # Between two sampled rows, a row was met if either was, and may be as learnt as any near it.
    between = windows.max(1) * windows[:, _NEIGHBOURS - 1 : _NEIGHBOURS + 1].any(1)
    spread = np.empty_like(states)
    spread[order] = between[places.searchsorted(np.arange(len(order)))]
    return np.where(sampled, states, spread).astype(np.int8)
