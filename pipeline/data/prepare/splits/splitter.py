"""Deciding each row's split from its moment, and saying how."""

import numpy as np
from numpy.typing import NDArray

from prectr.pipeline.config.presets import PRESETS
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.prepare.pieces import COPIES, MOMENTS, TAUGHT, TIMES, Piece
from prectr.pipeline.data.prepare.splits.cutting import Cuts, sample_of
from prectr.pipeline.data.prepare.splits.event_time import (
    Timeline,
)
from prectr.pipeline.data.prepare.splits.keys import as_fraction
from prectr.pipeline.data.prepare.splits.layout import TRAIN
from prectr.pipeline.data.prepare.splits.log import Floats, Log, PerRow
from prectr.pipeline.data.prepare.splits.sharing import Sharing
from prectr.pipeline.data.prepare.splits.timing import finite_times
from prectr.pipeline.data.splitting import Splitting
from prectr.pipeline.errors import AllLearnt, UserError, quoted

_FEW_OF_A_CLASS = 100
"""With fewer rows of a class, chance may keep it out of the newest rows."""
_LASTING_GROUPS = 0.5
"""Groups are no events if they would pull this share of the latest rows into training."""


class Splitter:
    """Cuts one labelled log, which is `log` afterwards. Every rank makes the same calls."""

    def __init__(
        self,
        log: Log,
        settings: DataSettings,
        timeline: Timeline | None,
        sharing: Sharing,
        is_update: bool,
    ) -> None:
        self.log, self.settings, self.is_update = log, settings, is_update
        self.timeline, self._sharing = timeline, sharing
        self._cut, self._notes = log.cut, list(sharing.notes)

    def split(self) -> Splitting:
        """Move the rows to the splits that have no files, or leave that to a random layout."""
        group_numbers, balanced = self._sharing.numbers, self._sharing.balanced
        times = finite_times(self.log) if self.timeline else None
        moments, cuts = times, None
        if times:
            moments, cuts = self._by_time(times, group_numbers)
        by_time = cuts is not None or (times is not None and not self._cut)
        must_train = any(self.log.each(lambda piece: _are_learnt(piece).any()))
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
            is_known_to_sources=any(TAUGHT in piece.stored for piece in self.log.pieces),
        )

    def _by_time(self, times: PerRow, group_numbers: PerRow | None) -> tuple[PerRow, Cuts | None]:
        """Return each row's moment, which is the earliest time of its group, and the cuts."""
        moments, sampled = times, sample_of(self.log, self._unless_learnt(times))
        if group_numbers:
            numbers = group_numbers
            moments = self.log.least("time", lambda piece: numbers(piece).view(np.uint64), times)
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
        if not cuts and self.settings.split_by and not (self.is_update or np.isinf(sampled).any()):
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
            raise AllLearnt(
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

        def store(piece: Piece) -> Piece:
            stored = np.full(piece.origin.size, np.nan)
            if TIMES in piece.stored:
                stored[:] = piece.load(TIMES)
            if piece.sizes[TRAIN]:
                stored[piece.trains()] = moments(piece)
                if group_numbers:
                    stored[piece.trains()] += nudge * group_numbers(piece)
            return piece.store(MOMENTS, stored)

        self.log = self.log.changed(store)

    def _apply(self, cuts: Cuts, moments: PerRow, group_numbers: PerRow | None) -> None:
        placed = self._unless_learnt(moments)

        def apply(piece: Piece) -> Piece:
            if not piece.sizes[TRAIN]:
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
                "the preset keeps its paper's split": self.settings.preset and not self.timeline,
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
        return lambda piece: np.where(_are_learnt(piece), -np.inf, moments(piece))


def _are_learnt(piece: Piece) -> NDArray[np.bool_]:
    return piece.are_learnt()[piece.trains()]


def _shown(role: str, moment: float) -> str:
    if role != "time":
        return f"{moment:.15g}"
    return str(np.datetime64(int(moment), "s")).replace("T", " ").removesuffix(" 00:00:00")
