"""Deciding each row's split, from what the log shows of its structure."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from prectr.pipeline.config.presets import PRESETS
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.encoding.columns import BadCell
from prectr.pipeline.data.encoding.encoder import bad_cell
from prectr.pipeline.data.learnt import LEARNT, Keys
from prectr.pipeline.data.prepare.pieces import COPIES, MOMENTS, TIMES, Piece
from prectr.pipeline.data.prepare.splits.copies import Copies, find_copies, mark_copies
from prectr.pipeline.data.prepare.splits.cutting import Cuts, sample_of
from prectr.pipeline.data.prepare.splits.event_time import (
    Timeline,
    find_timeline,
    rule_of,
    times_of,
)
from prectr.pipeline.data.prepare.splits.excerpt import Excerpt
from prectr.pipeline.data.prepare.splits.groups import Groups, find_groups, groups_of
from prectr.pipeline.data.prepare.splits.keys import as_fraction
from prectr.pipeline.data.prepare.splits.log import Floats, Log
from prectr.pipeline.data.splitting import Splitting
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import UserError, quoted

logger = logging.getLogger(__name__)

_FEW_OF_A_CLASS = 100
"""With fewer rows of a class, chance may keep it out of the newest rows."""
_LASTING_GROUPS = 0.5
"""Groups are no events if they would pull this share of the latest rows into training."""

PerRow = Callable[[Piece], Floats]


@dataclass
class Splitter:
    """Splits one labelled log. Every rank makes the same calls."""

    log: Log
    settings: DataSettings
    is_update: bool
    timeline: Timeline | None = None
    copies: Copies | None = None
    _notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        log = self.log
        self._cut = [s for s in ("valid", "test") if all(piece.split != s for piece in log.pieces)]
        self._searches = not self.settings.preset
        names = [*(n for piece in log.pieces for n in piece.others), *(c.name for c in log.columns)]
        self._names = {same_name(name): name for name in names}

    def find_time(self, history_order: str | None, role: str | None) -> None:
        """Store each row's time, if anything tells it. `role` was set for `data.split_by`."""
        log, asked = self.log, self.settings.split_by
        if asked == "" or not (asked or self._searches):
            return

        def find() -> Timeline | None:
            excerpt = Excerpt.of(log)
            if asked:
                return Timeline(
                    rule_of(log, excerpt, asked, role), f"data.split_by is {quoted(asked)}"
                )
            if history_order and same_name(history_order) in excerpt.cells:
                reason = f"{quoted(history_order)} orders the histories"
                return Timeline(rule_of(log, excerpt, history_order, None), reason)
            return find_timeline(log, excerpt, self._names)

        self.timeline = log.ranks.on_rank0(find)
        if self.timeline:
            self.log = log.changed(self._with_times)

    def _with_times(self, piece: Piece) -> Piece:
        assert self.timeline
        column, _, direction = self.timeline
        if column is None:
            return piece.store(TIMES, piece.rows * float(direction or 1))
        if (cells := self.log.cells(piece).get(same_name(column.name))) is None:
            return piece.store(TIMES, np.full(piece.origin.size, np.nan))
        try:
            times = times_of(column, cells)
        except BadCell as error:
            raise bad_cell(piece.origin.files, column.name, error) from None
        if self.settings.split_by and len(bad := np.flatnonzero(np.isnan(times) & piece.trains())):
            place, cell = piece.origin.place_of(bad[0]), quoted(str(cells[bad[0]].as_py() or ""))
            raise UserError(
                f"{place}: {cell} in column {quoted(column.name)} is no time or number,"
                " so data.split_by cannot place it."
            )
        return piece.store(TIMES, times)

    def split(self) -> Splitting:
        """Move the rows to the splits that have no files, or leave that to a random layout."""
        group_numbers, balanced = self._find_groups()
        times = self._times()
        moments, cuts = times, None
        if times:
            moments, cuts = self._by_time(times, group_numbers)
        by_time = cuts is not None or (times is not None and not self._cut)
        must_train = any(self.log.each(lambda piece: LEARNT in piece.states()[piece.trains()]))
        if not by_time:
            moments = group_numbers
            cuts = self._at_random(group_numbers) if group_numbers or must_train else None
        if moments:
            self._store(moments, group_numbers if by_time else None)
        if cuts:
            self._apply(cuts, moments or self._row_numbers, group_numbers)
        column = self.timeline.column if self.timeline else None
        is_timed = by_time and bool(self.timeline and self.timeline.direction)
        return Splitting(
            description=" ".join([self._how(by_time, cuts), *self._notes]),
            column=column.name if column else None,
            is_random=not by_time and "valid" in self._cut,
            has_moments=bool(moments),
            is_timed=is_timed,
            is_calendar=is_timed and bool(column and column.role == "time"),
            is_grouped=bool(group_numbers),
            weighs_copies=any(COPIES in piece.stored for piece in self.log.pieces),
            balanced=balanced if self._cut else [],
            refitted=self._cut if by_time or self.is_update else [],
        )

    def _find_groups(self) -> tuple[PerRow | None, list[str]]:
        """Return what gives each row its group's random number, and the balanced inputs."""
        log, asked = self.log, self.settings.split_group
        groups: Groups | None = groups_of(asked, "as data.split_group asks") if asked else None
        balanced: list[str] = []
        if self._searches and asked != "":
            excerpt = log.ranks.on_rank0(lambda: Excerpt.of(log))
            self._find_copies(excerpt)
            if not asked:
                groups, balanced = find_groups(self.log, excerpt, self._names)
        copies, seed = self.copies, self.settings.split_seed
        if not groups:
            return copies and (
                lambda piece: as_fraction(copies.keys(self.log, piece), seed)
            ), balanced
        self._notes.append(groups.text)
        keys_of = groups.reader(self.log)

        def numbers(piece: Piece) -> Floats:
            return as_fraction(keys_of(piece), seed)

        if copies:
            return self._least(
                "groups", lambda piece: copies.keys(self.log, piece), numbers
            ), balanced
        return numbers, balanced

    def _find_copies(self, excerpt: Excerpt) -> None:
        self.copies = copies = find_copies(self.log, excerpt)
        if not copies:
            return
        # Weights or a rate that the user gave may already make up for the copies.
        if copies.are_certain and not (self.settings.weight or self.settings.negative_rate):
            self.log, later = mark_copies(self.log, copies)
            self._notes.append(
                f"{later:,} rows are copies, which stay with their first and weigh nothing."
            )
        else:
            self._notes.append("Many rows are copies, so rows with the same inputs stay together.")

    def _times(self) -> PerRow | None:
        """Return what gives each row a finite time. A row without one counts as the earliest."""
        if not self.timeline:
            return None
        sampled = sample_of(self.log, lambda piece: piece.load(TIMES)[piece.trains()])
        finite = sampled[np.isfinite(sampled)].tolist() or [0.0]
        first, last = min(finite), max(finite)

        def times(piece: Piece) -> Floats:
            stored: Floats = piece.load(TIMES)[piece.trains()]
            return np.nan_to_num(stored, nan=first, neginf=first, posinf=last)

        return times

    def _by_time(self, times: PerRow, group_numbers: PerRow | None) -> tuple[PerRow, Cuts | None]:
        """Return each row's moment, which is the earliest time of its group, and the cuts."""
        moments, sampled = times, sample_of(self.log, self._unless_learnt(times))
        if group_numbers:
            numbers = group_numbers
            moments = self._least("times", lambda piece: numbers(piece).view(np.uint64), times)
            grouped = sample_of(self.log, self._unless_learnt(moments))
            latest = sampled >= np.quantile(sampled, 0.8, method="lower")
            lasting = (grouped[latest] < sampled[latest].min()).mean() > _LASTING_GROUPS
            if lasting and not self.settings.split_group:
                self._notes[-1] = (
                    "Rows that share an outcome recur over time, and may lie in two splits."
                )
                moments = times
            else:
                sampled = grouped
        if not self._cut:
            return moments, None
        shares = PRESETS[self.settings.preset].shares
        cuts = Cuts.of(sampled, self._cut, shares)
        if not cuts and len(self._cut) == 2:  # Of two days, the second is dealt to both splits.
            cuts = Cuts.of(sampled, ["valid"], (shares[0], shares[1] + shares[2], 0))
        name = quoted(self.timeline.column.name) if self.timeline and self.timeline.column else ""
        if not cuts and self.settings.split_by and not self.is_update:
            raise UserError(
                f"data.split_by needs 2 distinct values, and {name} has 1. Choose a finer column,"
                " or give --valid and --test."
            )
        if not cuts:
            self._notes.insert(0, f"All rows have the same {name}.")
        elif self._lacks_a_class(cuts, moments):
            self._notes.insert(0, "A class is too rare for the newest rows to hold it.")
            return moments, None
        return moments, cuts

    def _lacks_a_class(self, cuts: Cuts, moments: PerRow) -> bool:
        """Tell whether a split would lack a class that is rare, or in an update any class."""
        if self.settings.split_by and not self.is_update:
            return False

        def classes(piece: Piece) -> Floats:
            parts = cuts.starts.searchsorted(moments(piece), "right")
            labels = piece.first_labels()[piece.trains()]
            return np.array([np.bincount(parts, labels == n, len(cuts.starts) + 1) for n in (0, 1)])

        counts = np.sum(self.log.each(classes), 0)
        return not counts.all() and (self.is_update or counts.sum(1).min() < _FEW_OF_A_CLASS)

    def _at_random(self, group_numbers: PerRow | None) -> Cuts | None:
        if not self._cut:
            return None
        sampled = sample_of(self.log, self._unless_learnt(group_numbers or self._row_numbers))
        if cuts := Cuts.of(sampled, self._cut, PRESETS[self.settings.preset].shares):
            return cuts
        if np.isinf(sampled).any():
            raise UserError(
                "The run to start from has learnt all of these rows, so none is left to measure the"
                " new model on. Give new rows, or --valid and --test."
            )
        raise UserError(
            f"{self._notes[-1]} That leaves too few groups to split. Choose a finer column as"
            " data.split_group, or give --valid and --test."
        )

    def _store(self, moments: PerRow, group_numbers: PerRow | None) -> None:
        """Store the moments by which training cuts its folds. Groups that tie are set apart."""
        gaps = np.diff(np.unique(sample_of(self.log, moments))) if group_numbers else ()
        nudge = min(gaps, default=1) / 1000
        training = {piece.path for piece in self.log.training}

        def store(piece: Piece) -> Piece:
            stored = np.full(piece.origin.size, np.nan)
            if TIMES in piece.stored:
                stored[:] = piece.load(TIMES)
            if piece.path in training:
                stored[piece.trains()] = moments(piece)
                if group_numbers:
                    stored[piece.trains()] += nudge * group_numbers(piece)
            return piece.store(MOMENTS, stored)

        self.log = self.log.changed(store)

    def _apply(self, cuts: Cuts, moments: PerRow, group_numbers: PerRow | None) -> None:
        training, placed = {piece.path for piece in self.log.training}, self._unless_learnt(moments)

        def apply(piece: Piece) -> Piece:
            if piece.path not in training:
                return piece
            if len(cuts.splits) == len(self._cut):
                return cuts.apply(piece, placed(piece))
            is_held_out = placed(piece) >= cuts.starts[0]
            halves = is_held_out * (1 + (group_numbers or self._row_numbers)(piece))
            return Cuts(self._cut, np.array([1, 1.5])).apply(piece, halves)

        self.log = self.log.changed(apply)

    def _how(self, by_time: bool, cuts: Cuts | None) -> str:
        if not self._cut:
            return "The validation and test rows come from their own files."
        if not by_time:
            reasons = {
                "data.split_by= asks for it": self.settings.split_by == "",
                "the preset keeps its paper's split": not self._searches and not self.timeline,
                "no column tells when they were logged": not self.timeline,
            }
            reason = next((f", since {text}" for text, holds in reasons.items() if holds), "")
            return f"The rows are split at random{reason}."
        assert self.timeline
        assert cuts
        column, reason, _ = self.timeline
        if column is None:
            return f"The rows are split by their order, since {reason}."
        starts = zip(cuts.splits, cuts.starts.tolist(), strict=True)
        shown = ", and ".join(
            f"{split} starts at {_shown(column.role, at)}" for split, at in starts
        )
        return f"The rows are split by time, since {reason}: {shown}."

    def _row_numbers(self, piece: Piece) -> Floats:
        return as_fraction(
            piece.rows[piece.trains()].astype(np.uint64), self.settings.split_seed + 1
        )

    def _unless_learnt(self, moments: PerRow) -> PerRow:
        """Put the rows that the run to start from has learnt before all others."""
        return lambda piece: np.where(
            piece.states()[piece.trains()] == LEARNT, -np.inf, moments(piece)
        )

    def _least(self, name: str, keys: Callable[[Piece], Keys], values: PerRow) -> PerRow:
        """Return what gives each row the least value among the rows with its key."""
        stored = f"least-{name}"
        self.log.least(
            f"by-{name}",
            lambda piece: (keys(piece), values(piece)),
            lambda piece, least: piece.store(stored, least),
        )
        return lambda piece: piece.load(stored)


def _shown(role: str, moment: float) -> str:
    if role != "time":
        return f"{moment:.15g}"
    return str(np.datetime64(int(moment), "s")).replace("T", " ").removesuffix(" 00:00:00")
