"""Storing each row's time, by the column that the user names or that `event_time` finds."""

import numpy as np

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.encoding.columns import BadCell
from prectr.pipeline.data.encoding.encoder import bad_cell
from prectr.pipeline.data.encoding.tokens import parse_all
from prectr.pipeline.data.prepare.header import Header
from prectr.pipeline.data.prepare.pieces import TIMES, Piece
from prectr.pipeline.data.prepare.splits.cutting import sample_of
from prectr.pipeline.data.prepare.splits.event_time import Timeline, find_timeline, rule_of
from prectr.pipeline.data.prepare.splits.excerpt import Excerpt
from prectr.pipeline.data.prepare.splits.log import Floats, Log, PerRow
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import UserError, quoted


def choose_timeline(
    log: Log, settings: DataSettings, header: Header, excerpt: Excerpt | None
) -> Timeline | None:
    """Search the log if there is an `excerpt` of it, and `data.split_by` is unset."""
    if asked := settings.split_by:
        column = rule_of(log, excerpt or Excerpt.of(log), asked, header.role_of_moments)
        return Timeline(column, f"data.split_by is {quoted(asked)}")
    if asked == "" or not excerpt:
        return None
    if header.order and same_name(header.order) in excerpt.cells:
        column = rule_of(log, excerpt, header.order, None)
        return Timeline(column, f"{quoted(header.order)} orders the histories")
    return find_timeline(log, excerpt)


def with_times(log: Log, timeline: Timeline, needs_all: bool) -> Log:
    """Store each row's time, or NaN. If it `needs_all`, a training row without one is refused."""
    column, _, direction = timeline

    def store(piece: Piece) -> Piece:
        if column is None:
            return piece.store(TIMES, piece.rows * float(direction or 1))
        if (cells := log.cells(piece).get(same_name(column.name))) is None:
            return piece.store(TIMES, np.full(piece.origin.size, np.nan))
        try:
            times = parse_all(column, cells.dictionary)[cells.indices.to_numpy()]
        except BadCell as error:
            raise bad_cell(piece.origin.files, column.name, error) from None
        if needs_all and len(bad := np.flatnonzero(np.isnan(times) & piece.trains())):
            place, cell = piece.origin.place_of(bad[0]), quoted(str(cells[bad[0]].as_py() or ""))
            raise UserError(
                f"{place}: {cell} in column {quoted(column.name)} is no time or number,"
                " so data.split_by cannot place it."
            )
        return piece.store(TIMES, times)

    return log.changed(store)


def finite_times(log: Log) -> PerRow:
    """Read the stored times, with the earliest for a row that has none."""

    def stored(piece: Piece) -> Floats:
        return np.asarray(piece.load(TIMES)[piece.trains()])

    sampled = sample_of(log, stored)
    finite = sampled[np.isfinite(sampled)]
    first, last = (finite.min(), finite.max()) if len(finite) else (0.0, 0.0)
    return lambda piece: np.nan_to_num(stored(piece), nan=first, neginf=first, posinf=last)
