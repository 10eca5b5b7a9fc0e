"""The steps from staged rows to their places, which leave out what a model has already learnt."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data import learnt
from prectr.pipeline.data.learnt import LEARNT, RowRecord, limit_for
from prectr.pipeline.data.prepare.header import Header
from prectr.pipeline.data.prepare.pieces import KEYS, Piece, numbered
from prectr.pipeline.data.prepare.splits.copies import Copies
from prectr.pipeline.data.prepare.splits.event_time import TIME_WORDS
from prectr.pipeline.data.prepare.splits.excerpt import Excerpt
from prectr.pipeline.data.prepare.splits.groups import ID_WORDS, names_an_event
from prectr.pipeline.data.prepare.splits.layout import LEFT_OUT, SPLITS, Layout, Numbers
from prectr.pipeline.data.prepare.splits.log import Log
from prectr.pipeline.data.prepare.splits.overlap import (
    Taught,
    with_identities,
    with_states,
    with_taught,
)
from prectr.pipeline.data.prepare.splits.sharing import find_sharing
from prectr.pipeline.data.prepare.splits.splitter import Splitter
from prectr.pipeline.data.prepare.splits.stratifying import stratified
from prectr.pipeline.data.prepare.splits.timing import choose_timeline, with_times
from prectr.pipeline.data.roles.sample import words_of
from prectr.pipeline.data.splitting import Splitting
from prectr.pipeline.errors import AllLearnt, UserError

logger = logging.getLogger(__name__)

Arrange = Callable[[Mapping[str, int]], Layout]
"""Lays out splits that have so many rows before any random cut."""

_HELD_OUT = ("valid", "test")


@dataclass(frozen=True)
class Earlier:
    """What the model that is updated or evaluated has met."""

    record: RowRecord | None = None
    is_updated: bool = False
    """Whether its head and statistics go on, and so must not meet a row twice."""
    data: str | None = None
    """The prepared folder that it was trained on."""
    left_out: Numbers = field(default_factory=lambda: np.empty(0, np.int64))
    """The numbers of further rows to leave out, which a model to compare it with has learnt."""
    has_lost_columns: bool = False
    """Whether a column is absent by which the record knew some of its rows."""
    sources: Sequence[Taught] = ()

    @property
    def digest(self) -> str:
        assert self.record
        return sha256(self.record.keys.tobytes() + self.record.states.tobytes()).hexdigest()


class SplitRows(NamedTuple):
    pieces: Sequence[Piece]
    layout: Layout
    splitting: Splitting
    has_record: bool
    """Whether the scratch folder holds the rows that a run on this data adds to its record."""
    left_out: Numbers


def may_tell_structure(name: str) -> bool:
    """Tell whether a column is worth reading for the split, even if it is no input."""
    return bool(words_of(name) & (TIME_WORDS | ID_WORDS)) or names_an_event(name)


def split_rows(
    log: Log, header: Header, settings: DataSettings, earlier: Earlier, arrange: Arrange
) -> SplitRows:
    """Split the rows, and write their places. Every rank must call this."""
    trains, record = bool(header.labels and log.training), earlier.record
    if trains or record:
        log = log.changed(partial(_with_keys, log))
        log = with_identities(log, record, earlier.has_lost_columns)
    splitting, copies = Splitting(), None
    if trains:
        log, splitting, copies = _split(log, header, settings, earlier)

    def lay_out(log: Log) -> tuple[Log, Layout]:
        pieces, sources = numbered(log.pieces)
        return replace(log, pieces=pieces), arrange(sources)._replace(shuffled=splitting.refitted)

    log, layout = lay_out(log)
    layout = stratified(layout, log.pieces, header.labels, log.ranks)
    log.each(lambda piece: piece.write_places(layout), log.pieces)
    if trains:
        own = _record_of(log, layout, copies)
        own = own.apart_from(record) if record and earlier.has_lost_columns else own
        log.ranks.on_rank0(lambda: own.save(log.folder))
        if not settings.preset:  # A paper's files are its splits, whatever they share.
            learnt_now = own.after_training(splitting.refitted)
            record = RowRecord.joined(filter(None, (record, learnt_now)))
    given = [split for split in _HELD_OUT if split not in log.cut]
    for split in given:
        log = with_states(log, record, split) if record else log
        log = _without_learnt(with_taught(log, earlier.sources, split), split, earlier.left_out)
    lacking = [piece for piece in log.pieces if piece.split in given and piece.sizes[LEFT_OUT]]
    left_out = log.each(lambda piece: piece.rows[piece.splits() == LEFT_OUT], lacking)
    if lacking:
        moves, (log, layout) = layout.moves, lay_out(log)
        layout = layout._replace(moves=moves)
        log.each(lambda piece: piece.write_places(layout), log.pieces)
    return SplitRows(
        log.pieces, layout, splitting, trains, np.concatenate([earlier.left_out[:0], *left_out])
    )


def _with_keys(log: Log, piece: Piece) -> Piece:
    return piece.store(KEYS, log.keys(piece, range(len(log.columns))))


def _split(
    log: Log, header: Header, settings: DataSettings, earlier: Earlier
) -> tuple[Log, Splitting, Copies | None]:
    def excerpt_of(log: Log) -> Excerpt | None:
        return None if settings.preset else log.ranks.on_rank0(lambda: Excerpt.of(log))

    excerpt, rows = excerpt_of(log), log.rows
    timeline = log.ranks.on_rank0(partial(choose_timeline, log, settings, header, excerpt))
    if timeline:
        log = with_times(log, timeline, needs_all=bool(settings.split_by))
    if earlier.record:
        log = with_states(log, earlier.record, "train")
        if earlier.is_updated:
            log = _without_learnt(log, "train")
    log = with_taught(log, earlier.sources, "train")
    log, sharing = find_sharing(log, settings, excerpt if log.rows == rows else excerpt_of(log))
    splitter = Splitter(log, settings, timeline, sharing, earlier.is_updated)
    splitting = splitter.split()
    return splitter.log, splitting, sharing.copies


def _without_learnt(log: Log, split: str, others: Numbers | Sequence[int] = ()) -> Log:
    def change(piece: Piece) -> Piece:
        if piece.split != split:
            return piece
        return piece.without(piece.are_learnt() | np.isin(piece.rows, others))

    log = log.changed(change)
    pieces = [piece for piece in log.pieces if piece.split == split]
    left_out = sum(piece.sizes[LEFT_OUT] for piece in pieces)
    kept = sum(piece.sizes[SPLITS.index(split)] for piece in pieces)
    files = " to ".join(
        dict.fromkeys((pieces[0].origin.spans[0].file, pieces[-1].origin.spans[-1].file))
    )
    if not kept:
        if split != "train" and log.training:
            raise AllLearnt(
                f"{files}: all {left_out:,} rows are training rows too. Give --{split} other rows."
            )
        way_out = ", or evaluate the run without files to repeat its figures" * (split != "train")
        raise UserError(
            f"{files}: the model has learnt all {left_out:,} rows. Give new rows{way_out}."
        )
    if left_out:
        fate = "are not learnt again" if split == "train" else "count in no metric"
        logger.warning(
            f"{files}: {left_out:,} of the {left_out + kept:,} rows are among the model's training"
            f" rows, and {fate}."
        )
    return log


def _record_of(log: Log, layout: Layout, copies: Copies | None) -> RowRecord:
    """Gather the labelled rows of the training files, but for those that are on record already."""
    pieces = [piece for piece in log.pieces if piece.split == "train"]
    limit = limit_for(sum(sum(piece.sizes[:3]) for piece in pieces), learnt.MAX_ROWS)
    chance = copies.twinned / copies.excess if copies else 0.0

    def record(piece: Piece) -> RowRecord:
        keys, splits = piece.identities(), layout.splits(piece.places())
        whole = RowRecord(keys, piece.first_labels(), splits, limit, chance)
        is_new = piece.are_labelled() & ~piece.are_copies() & (piece.states() != LEARNT)
        return whole.where(is_new & (keys <= limit))

    return RowRecord.joined(log.each(record, pieces))
