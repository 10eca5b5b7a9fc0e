"""Preparing a task's rows once more for each source, in the same places and in its vocabulary."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from prectr.pipeline.data.dataset import Prepared
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.sources import SOURCES, beside, places_of, source_folder
from prectr.pipeline.data.learnt import RowRecord
from prectr.pipeline.data.prepare.fitting import Fitting
from prectr.pipeline.data.prepare.parts import write_splits
from prectr.pipeline.data.prepare.splits.overlap import Taught
from prectr.pipeline.data.prepare.splits.rows import SplitRows
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage


class SourceData(NamedTuple):
    encoder: Encoder | None
    """None if the source has the task's vocabulary."""
    record: RowRecord | None


def taught(sources: Sequence[SourceData], columns: Sequence[Column]) -> list[Taught]:
    """Return the sources' records, of those whose columns are all among these present ones."""
    found, names = [], [column.name for column in columns]
    for encoder, record in sources:
        keyed, places = columns, list(range(len(columns)))
        if encoder and (read := beside(encoder, columns)).names == encoder.names:
            keyed, places = [c for c in read.columns if not c.is_absent], places_of(read, names)
        elif encoder:
            continue
        if record:
            pairs = [pair for pair in zip(keyed, places, strict=True) if not pair[0].is_added]
            found.append(Taught(record, pairs))
    return found


def source_encoders(sources: Sequence[SourceData], own: Sequence[Column]) -> dict[int, Encoder]:
    encoders = {n: beside(found, own) for n, (found, _) in enumerate(sources) if found}
    if not all(encoder.names for encoder in encoders.values()):
        raise UserError(
            "The data shares no column with a run that this one reuses. Keep one of its columns, or"
            " train a new model."
        )
    return encoders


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
    for name in (Prepared.FILE, SOURCES) if sources else ():
        work.group.on_rank0(partial(storage.remove, storage.join(folder, name)))
    for number, encoder in sources.items():
        picked = tuple(places_of(encoder, own.names))
        its = rows._replace(pieces=[piece._replace(picked=picked) for piece in rows.pieces])
        unjudged = replace(work, folder=source_folder(work.folder, number), skew=None)
        write_splits(
            source_folder(folder, number), unjudged, its, encoder, part_rows, extra_targets
        )
