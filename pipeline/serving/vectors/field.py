"""`prectr embed --field`: a vector for each value of a field."""

import logging
from collections.abc import Iterator
from functools import reduce
from operator import add

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.modules.schema import FIRST_VALUE
from prectr.pipeline.checkpoint.run_dir import REFIT, RunDir
from prectr.pipeline.data.dataset import Dataset, Prepared, open_splits
from prectr.pipeline.data.encoding.encoder import Encoder, owners
from prectr.pipeline.data.table_writer import vector_column
from prectr.pipeline.distributed.group import SINGLE_PROCESS, RankGroup
from prectr.pipeline.errors import UserError
from prectr.pipeline.serving.loading import Export, RunTensors, last_stage, settings_of
from prectr.pipeline.serving.vectors.context_averages import context_averages, unit
from prectr.pipeline.serving.vectors.values import table_of, typed_values

logger = logging.getLogger(__name__)

_BATCH_FLOATS = 1 << 22
_ROW_LENGTH = 0.5
"""The length of a table row beside its context average, which finds neighbours far better."""


def field_vectors(
    folder: str, name: str, group: RankGroup = SINGLE_PROCESS
) -> Iterator[pa.RecordBatch]:
    """Return batches of `value` and `vector`. Every rank must call this, and one may read them.

    A vector is the value's context average. In a finetuned run its table row follows, which holds
    what the labels taught. The whole has unit length.
    """
    if group.on_rank0(lambda: Export.is_in(folder)):
        raise UserError(f"{folder} is an export, which holds no raw values. Give its run.")
    stage = group.on_rank0(lambda: last_stage(folder))
    config = group.on_rank0(lambda: settings_of(folder, False, stage))
    encoder, width = Encoder.load(folder, group=group), config.model.table_width
    owner = table_of(encoder, name, folder)
    source = group.on_rank0(lambda: RunTensors(folder, config, encoder.schema, stage))
    size, step, averages = encoder.schema.sizes[owner], _BATCH_FLOATS // width, None

    def table(first: int, count: int) -> NDArray[np.float32]:
        return source.field_rows(owner, first, min(count, size - first))[:, :width].numpy()

    if rows := _counted_rows(folder, encoder, group):
        # A vector may tell of no label that was kept from the model.
        is_whole = config.finetune.label_fraction == 1
        is_refitted = source.folder == RunDir(folder).path(REFIT)
        by_label = stage.supervised and is_whole and (is_refitted or not rows.splitting.refitted)
        blocks = (table(first, step) for first in range(0, size, step))
        averages = context_averages(blocks, width, owner, rows, by_label, group)

    def batches() -> Iterator[pa.RecordBatch]:
        first, vocabulary = FIRST_VALUE, encoder.vocabularies[owner]
        field = encoder.schema.fields[owner]
        for block in typed_values(owners(encoder.columns)[owner], vocabulary):
            for values in (block.slice(start, step) for start in range(0, len(block), step)):
                parts = [] if averages is None else [averages[first : first + len(values)]]
                if stage.supervised or averages is None:
                    parts.append(_ROW_LENGTH * unit(table(first, len(values)).astype(float)))
                is_rare = field.has_rare & (field.counts[first : first + len(values)] == 1)
                first += len(values)
                vectors = vector_column(unit(np.hstack(parts)))
                yield pa.record_batch({"value": values, "vector": vectors}).filter(~is_rare)

    return batches()


def _counted_rows(folder: str, encoder: Encoder, group: RankGroup) -> Dataset | None:
    """Return the run's rows that its vocabulary counts, if they are still there."""
    data, fingerprint = RunDir(folder).data, encoder.schema.fingerprint
    if group.on_rank0(lambda: Prepared.holds(data, fingerprint)):
        splits = open_splits(data)
        names = ("train", "unlabelled", *splits["train"].splitting.refitted)
        return reduce(add, (splits[name] for name in names if name in splits)).for_training()
    logger.warning(
        f"The prepared rows of {folder} are no longer in {data}, so each vector is its table row"
        " alone, whose neighbours may be no better than chance. Put the rows back to average them."
    )
    return None
