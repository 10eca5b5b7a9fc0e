"""Preparing a task's rows once more for each source, in the same places and in its vocabulary."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from prectr.pipeline.data.dataset import Prepared
from prectr.pipeline.data.encoding.absent import staged
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.derived import times_column
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.sources import SOURCES, beside, places_of, source_folder
from prectr.pipeline.data.learnt import RowRecord
from prectr.pipeline.data.prepare.fitting import Fitting
from prectr.pipeline.data.prepare.parts import write_splits
from prectr.pipeline.data.prepare.splits.overlap import Taught
from prectr.pipeline.data.prepare.splits.rows import SplitRows
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.distributed.removal import remove_all
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.io import storage


class SourceData(NamedTuple):
    encoder: Encoder | None
    """None if the source has the task's vocabulary."""
    record: RowRecord | None


def taught(sources: Sequence[SourceData], own: Sequence[Column]) -> list[Taught]:
    """Return the records of the sources whose columns the task's files all have."""
    found, names = [], [column.name for column in staged(own)]
    for encoder, record in sources:
        keyed = dict(enumerate(staged(own)))
        if encoder:
            read = beside(encoder, own)
            if len(staged(read.columns)) < len(staged(encoder.columns)):
                continue
            keyed = dict(zip(places_of(read, names), staged(read.columns), strict=True))
        if record:
            found.append(Taught(record, {n: c for n, c in keyed.items() if not c.is_added}))
    return found


def source_encoders(sources: Sequence[SourceData], own: Sequence[Column]) -> dict[int, Encoder]:
    encoders = {n: beside(found, own) for n, (found, _) in enumerate(sources) if found}
    if not all(staged(encoder.columns) for encoder in encoders.values()):
        raise UserError(
            "The data shares no column with a run that this one reuses. Keep one of its columns, or"
            " train a new model."
        )
    for encoder in encoders.values():
        _check_histories(encoder, own)
    return encoders


def _check_histories(source: Encoder, own: Sequence[Column]) -> None:
    """A source of events reads the task's histories, which must be made as its own were."""
    if not (theirs := times_column(source.columns)):
        return
    ours, order = times_column(own), same_name(theirs.item.name)
    is_same = ours and not theirs.is_absent and ours.last == theirs.last
    if not (is_same and order in map(same_name, source.names)):
        raise UserError(
            f"The source reads the last {theirs.last:,} events in the order of"
            f" {quoted(theirs.item.name)}. Keep its --order and --last, and that column's role."
        )
    if theirs.has_candidates and ours and not ours.has_candidates:
        raise UserError("The source took its histories from --events. Give the task's --events.")


def write_for_sources(
    folder: str,
    work: Fitting,
    rows: SplitRows,
    own: Encoder,
    sources: Mapping[int, Encoder],
    part_rows: int,
    extra_targets: Collection[str],
) -> None:
    """Call this before the task's own rows are written, which uses the pieces up."""
    if sources:
        stale = [storage.join(folder, name) for name in (Prepared.FILE, SOURCES)]
        work.passes.once("clearing", None, partial(remove_all, stale, work.group))
    for number, encoder in sources.items():
        picked = tuple(places_of(encoder, [column.name for column in staged(own.columns)]))
        its = rows._replace(pieces=[piece._replace(picked=picked) for piece in rows.pieces])
        passes = replace(work.passes, folder=source_folder(work.folder, number))
        unjudged = replace(work, passes=passes, skew=None)
        write_splits(
            source_folder(folder, number), unjudged, its, encoder, part_rows, extra_targets
        )
