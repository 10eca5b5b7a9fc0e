"""Writing the encoded rows as the parts of a prepared folder's splits."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from prectr.pipeline.data import dataset, held_out, late_values, learnt
from prectr.pipeline.data.dataset import (
    LACKING,
    MOMENT,
    Prepared,
    Split,
    stored_columns,
    write_part,
)
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.derived import DerivedColumn
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.sequences import SequenceColumn
from prectr.pipeline.data.encoding.sources import SOURCES
from prectr.pipeline.data.encoding.vectors import VectorColumn
from prectr.pipeline.data.events.histories import EVENTS
from prectr.pipeline.data.prepare import carryover
from prectr.pipeline.data.prepare.events import pointer_columns
from prectr.pipeline.data.prepare.fitting import Fitting
from prectr.pipeline.data.prepare.held_out_cells import HeldOutCells
from prectr.pipeline.data.prepare.lookups import Lookups
from prectr.pipeline.data.prepare.ordering import buckets_of, deal, in_order
from prectr.pipeline.data.prepare.pieces import Piece, kinds_of_lacking
from prectr.pipeline.data.prepare.splits.layout import LEFT_OUT, SPLITS
from prectr.pipeline.data.prepare.splits.rows import SplitRows
from prectr.pipeline.data.sql import threads_of
from prectr.pipeline.data.targets import WEIGHT
from prectr.pipeline.io import storage
from prectr.pipeline.io.threads import in_threads

_PART_VALUES = 1 << 24
_FILES = (held_out.FILE, late_values.FILE, learnt.FILE)
CONTENTS = ("encoder", *SPLITS, EVENTS, *_FILES)
ENCODER_FILES = (
    "encoder/encoder.json",
    "encoder/vocabulary.parquet",
    carryover.FILE,
    carryover.EVENTS_FILE,
)
PREPARED_FILES = (
    Prepared.FILE,
    *_FILES,
    *ENCODER_FILES,
    f"{SOURCES}/*[0-9]/",
    *(f"{split}/part-{'[0-9]' * 5}.parquet" for split in (*SPLITS, EVENTS)),
)
"""Patterns of the files that preparing writes."""


def rows_of_a_part(columns: Sequence[Column]) -> int:
    """A part is put in order in memory, so it has fewer row groups where rows are long."""
    values = sum(c.length for c in columns if isinstance(c, SequenceColumn)) + len(columns)
    values += sum(len(c.means) for c in columns if isinstance(c, VectorColumn))
    values += sum(c.floats for c in columns if isinstance(c, DerivedColumn))
    groups = _PART_VALUES // (values * dataset.GROUP_ROWS)
    return dataset.GROUP_ROWS * max(1, min(groups, dataset.GROUPS_PER_PART))


def write_splits(
    folder: str,
    work: Fitting,
    split: SplitRows,
    encoder: Encoder,
    part_rows: int,
    extra_targets: Collection[str],
    for_metrics: Sequence[str] = (),
) -> dict[str, Split]:
    """Ranks share the pieces to encode, and then the buckets of parts to write."""
    pieces, splitting = split.pieces, split.splitting
    group, places, columns = work.group, split.layout.places, stored_columns(encoder.schema)
    buckets = buckets_of(range(math.ceil(max(span.stop for span in places.values()) / part_rows)))
    threads, held_cells = (
        threads_of(work.database),
        HeldOutCells(encoder, split.layout, for_metrics),
    )
    lookups = Lookups(encoder, work.folder, pieces)
    lookups.run(group, threads)
    kinds = list(kinds_of_lacking(pieces, encoder.columns))
    narrow = _narrowed(columns, encoder.schema.sizes)

    def encode(piece: Piece) -> pa.RecordBatch:
        *cells, labels = piece.read().columns
        ids = work.encode(piece, cells, lookups.encoder_of(piece))
        rows = pa.record_batch([*ids, labels, piece.rows], schema=columns)
        rows = _with_types(rows, narrow)
        targets = piece.targets()
        for name in extra_targets:
            rows = rows.append_column(name, targets[name])
        for name, values in pointer_columns(piece, encoder, cells, ids).items():
            rows = rows.append_column(name, pa.array(values))
        if splitting.weighs_copies:
            rows = rows.append_column(WEIGHT, pa.array(1.0 - piece.are_copies()))
        if splitting.has_moments:
            rows = rows.append_column(MOMENT, pa.array(piece.moments()))
        if kinds:
            kind = np.full(len(rows), kinds.index(piece.lacking), np.int32)
            rows = rows.append_column(LACKING, pa.array(kind))
        if work.skew:
            held_cells.add(piece, cells, ids)
            storage.remove(piece.path)
        rows = rows.append_column("place", pa.array(piece.places()))
        return rows.filter(piece.places() >= 0) if piece.sizes[LEFT_OUT] else rows

    def clear() -> None:
        for name in (Prepared.FILE, *CONTENTS):
            storage.remove(storage.join(folder, name))

    def write(index: int) -> list[tuple[str, Split]]:
        written, paths = [], [files[index] for files in dealt if index in files]
        for part in in_order(paths, buckets[index], part_rows):
            first = part["place"][0].as_py()
            name = next(name for name, span in places.items() if first in span)
            number = (first - places[name].start) // part_rows
            rows = _with_types(part.drop_columns("place"), columns)
            written.append((name, write_part(folder, name, number, rows)))
        return written

    prefix = storage.join(work.folder, f"bucket-{group.rank}")
    encoded = in_threads(encode, group.local_share(pieces), threads)
    dealt = group.on_all_ranks(lambda: deal(encoded, buckets, part_rows, prefix))
    if work.skew:
        work.skew.finish(group)
        group.on_rank0(clear)
        group.on_rank0(lambda: held_cells.save(folder, pieces))
    by_bucket = group.map_sharded(write, range(len(buckets)), threads)
    parts = [part for of_bucket in by_bucket for part in of_bucket]
    return {name: Split.joined(part for of, part in parts if of == name) for name in places}


def _narrowed(columns: pa.Schema, sizes: Sequence[int]) -> pa.Schema:
    """Give each field's ids the fewest bytes, in which they are quicker to shuffle and to spill."""
    for number, size in enumerate(sizes):
        kind, field = pa.from_numpy_dtype(np.min_scalar_type(size)), columns.field(number)
        is_jagged = pa.types.is_nested(field.type)
        columns = columns.set(number, field.with_type(pa.large_list(kind) if is_jagged else kind))
    return columns


def _with_types(rows: pa.RecordBatch, first: pa.Schema) -> pa.RecordBatch:
    """Cast the first columns, and keep any others."""
    schema = pa.schema([*first, *list(rows.schema)[len(first) :]], first.metadata)
    return rows.cast(schema, safe=False)
