"""Finding what tells when each row was logged: a column, or else the order of the files."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.columns import BadCell, Column
from prectr.pipeline.data.encoding.tokens import parse_all
from prectr.pipeline.data.prepare.splits.excerpt import Excerpt
from prectr.pipeline.data.prepare.splits.groups import names_an_event
from prectr.pipeline.data.prepare.splits.log import Log
from prectr.pipeline.data.roles.inference import decide
from prectr.pipeline.data.roles.sample import Sample, words_of
from prectr.pipeline.data.values.arrays import texts_of
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import UserError, quoted

TIME_WORDS = frozenset(
    ("time", "timestamp", "ts", "date", "datetime", "dt", "day", "week", "epoch", "hour", "at", "t")
)
_EVENT_WORDS = TIME_WORDS | {
    *("event", "log", "logged", "impression", "request", "view", "viewed", "shown", "served"),
    *("server", "utc", "unix", "s", "ms", "index", "number", "no"),
}
_OTHER_DATES = {
    *("birth", "birthday", "birthdate", "dob", "born", "signup", "registered", "registration"),
    *("joined", "since", "published", "publish", "release", "released", "launch", "expiry"),
    *("expires", "expiration", "due", "last", "first", "prev", "previous"),
}
_MOST_MISSING = 0.2
_EARLIEST_LOG = 946_684_800
"""Dates that mostly lie before 2000 are those of births."""
_FEWEST_RETURNS = 5
_SHORT_LIFE = 0.3
"""By chance, five rows lie within this share of a log 3% of the time."""
_FLEETING_ROWS = 0.25


class Timeline(NamedTuple):
    """What puts a log's rows in the order of time."""

    column: Column | None
    """The rules of the column that does, or None if the order of the rows does."""
    reason: str
    direction: int = 1
    """The files run forwards (1), backwards (-1), or in a direction that nothing shows (0)."""


def order_rule(cells: pa.Array, name: str, role: str | None) -> Column:
    """Return the rules that read a sampled column as times, or else as numbers."""
    sample = Sample.of(name, cells)
    is_time = (role or "").strip().lower().startswith("time")
    with suppress(BadCell):  # The first cell that is a list is refused with its file.
        if is_time or not sample.mostly("-?[0-9]{1,7}"):
            column = decide(sample, role if is_time else None, None, 2)
            if column.is_parsed:
                return column
    return Column(name=name, role="number")


def rule_of(log: Log, excerpt: Excerpt, name: str, role: str | None) -> Column:
    """Return the rules that read a column as times or numbers, which are its own if it has any."""
    if (column := log.input(name)) and column.role in ("time", "number"):
        return column
    if same_name(name) not in excerpt.cells:
        raise UserError(f"data.split_by needs one time or number in each row of {quoted(name)}.")
    return order_rule(excerpt.cells[same_name(name)].dictionary_decode(), name, role)


def find_timeline(log: Log, excerpt: Excerpt) -> Timeline | None:
    """Choose the column that most looks like the time of an event, or else test the order."""
    candidates = list(_candidates(log, excerpt))
    if candidates:
        column = max(candidates, key=lambda candidate: candidate[0])[1]
        return Timeline(column, f"{quoted(column.name)} tells when each row was logged")
    if name := _fleeting_column(log, excerpt, np.arange(len(excerpt))):
        reason = f"the values of {quoted(log.names[name])} come and go along the files, as in time"
        return Timeline(None, reason, _direction(log, excerpt, name))
    return None


def _candidates(log: Log, excerpt: Excerpt) -> Iterator[tuple[tuple[float, ...], Column]]:
    """Yield each column that may be the event time, after its claim to be."""
    for key, cells in excerpt.cells.items():
        words, own = words_of(log.names[key]), log.input(key)
        is_named = bool(words & TIME_WORDS) and words <= _EVENT_WORDS
        is_time = own.role == "time" if own else bool(words & TIME_WORDS)
        if words & _OTHER_DATES or not (is_time or is_named):
            continue
        try:
            column = rule_of(log, excerpt, log.names[key], None)
            times = parse_all(column, cells.dictionary)[excerpt.codes[key]]
        except (UserError, BadCell):
            continue
        known = times[np.isfinite(times)]
        if len(known) < (1 - _MOST_MISSING) * len(times):
            continue
        steps = np.sign(np.diff(known))
        is_sorted = abs(steps.sum()) > 0.9 * np.count_nonzero(steps)
        if column.role == "time":
            is_recent = np.median(known) > _EARLIEST_LOG
            is_event = is_named or is_sorted or (is_recent and not _is_attribute(excerpt, key))
        else:  # A bare number may as well be a duration, or the day of a month.
            is_event = is_named and (
                bool(words & {"ts", "timestamp"})
                or (
                    "hour" not in words
                    and bool(_fleeting_column(log, excerpt, times.argsort(stable=True), key))
                )
            )
        if is_event:
            # Of several, the event is the latest, and is logged most finely.
            is_calendar, varies = column.role == "time", bool(np.ptp(known))
            latest = np.median(known) // 86_400 if is_calendar else 0
            yield (varies, is_calendar, is_named, is_sorted, latest, len(cells.dictionary)), column


def _is_attribute(excerpt: Excerpt, name: str) -> bool:
    """Tell whether a date belongs to something that recurs, as a birthday does to a user."""
    dates = excerpt.codes[name]
    if excerpt.collision(name) > 0.5:
        return False
    for other, codes in excerpt.codes.items():
        firsts = np.unique(codes, return_index=True)[1]
        # Rows that follow each other may be those of one impression.
        returns = np.flatnonzero(
            (firsts[codes] < np.arange(len(codes))) & (codes != np.roll(codes, 1))
        )
        is_id = not (words_of(other) & TIME_WORDS or names_an_event(other) or other == name)
        is_entity = is_id and excerpt.collision(other) < 0.1
        agree = dates[returns] == dates[firsts[codes[returns]]]
        if is_entity and len(returns) >= max(100, len(codes) / 10) and agree.mean() > 0.98:
            return True
    return False


def _fleeting_column(
    log: Log, excerpt: Excerpt, order: NDArray[np.intp], sorted_by: str = ""
) -> str | None:
    """Name a column whose values recur for a short while, and never again, in this order of rows.

    Sorting by a column has that effect too, on all that belongs to one of its values. So the
    values must outlive the runs of the label and of every other column.
    """
    codes = {name: own[order] for name, own in excerpt.codes.items() if name != sorted_by}
    sortings: list[NDArray[np.integer]] = [
        excerpt.labels[order],
        *(c for n, c in codes.items() if not words_of(n) & TIME_WORDS),
    ]
    runs = [np.r_[0, np.cumsum(own[1:] != own[:-1])] for own in sortings]
    runs = [run for run in runs if 0 < run[-1] < len(order) / 2]
    for name, own in codes.items():
        if not ((column := log.input(name)) and column.role == "category"):
            continue
        firsts, lasts = np.zeros((2, excerpt.distinct(name)), np.intp)
        places = np.arange(len(own))
        firsts[own[::-1]], lasts[own] = places[::-1], places
        rows, returns = np.bincount(own), np.bincount(own, own != np.roll(own, 1))
        fleeting = (returns >= _FEWEST_RETURNS) & (lasts - firsts < _SHORT_LIFE * len(own))
        if fleeting.sum() < 10 or rows[fleeting].sum() < _FLEETING_ROWS * len(own):
            continue
        if all((run[firsts] == run[lasts])[fleeting].mean() < 0.8 for run in runs):
            return name
    return None


def _direction(log: Log, excerpt: Excerpt, name: str) -> int:
    """Tell which end of the files is the newer: the one that held-out files share values with, or
    the one with the higher ids."""
    values, codes = texts_of(excerpt.cells[name].dictionary), excerpt.codes[name]
    for split in {"valid", "test"} & {piece.split for piece in log.pieces}:
        later = texts_of(Excerpt.of(log, split).cells[name].dictionary)
        recurs = np.asarray(pc.is_in(values, later))[codes]
        first, *_, last = (part.mean() for part in np.array_split(recurs, 4))
        if abs(last - first) > 0.05:
            return 1 if last > first else -1
    texts = values.fill_null("")
    by_size = pa.table({"size": pc.binary_length(texts), "text": texts})
    order = pc.sort_indices(by_size, [("size", "ascending"), ("text", "ascending")])
    trend = np.corrcoef(order.to_numpy().argsort()[codes], np.arange(len(codes)))[0, 1]
    return int(np.sign(trend)) if abs(trend) > 0.7 else 0
