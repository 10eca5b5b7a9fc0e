"""Refusing a warm start that would go wrong because its columns have changed."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from prectr.modules.schema import UNKNOWN
from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.config.schema import Config
from prectr.pipeline.data.dataset import Dataset, Prepared, open_splits
from prectr.pipeline.data.encoding.encoder import load_schema
from prectr.pipeline.data.learnt import LEARNT, MAX_ROWS, RowRecord, limit_for, mixed
from prectr.pipeline.data.prepare.splits.overlap import has_learnt
from prectr.pipeline.data.targets import LABEL, NO_LABEL
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.jobs.inputs import Splits
from prectr.pipeline.training.table_growth import id_maps
from prectr.pipeline.training.warm_start import WarmStart

_PROBED_GROUPS = 16


def check_changed_columns(source: WarmStart, config: Config, splits: Splits) -> None:
    old, fields = load_schema(source.run.folder).fields, splits["train"].schema.fields
    if len(fields) > len(old) and config.finetune.freezes("embeddings"):
        raise UserError(
            f"finetune.freeze={config.finetune.freeze} would keep random embeddings for the new"
            f" field {quoted(fields[len(old)].name)}. Leave out that setting, or name its column in"
            " data.drop."
        )
    lost = [a.name for a, b in zip(old, fields, strict=False) if b.is_absent and not a.is_absent]
    if lost and source.continues and _repeats_learnt_rows(source, splits):
        raise UserError(
            f"The data repeats rows that {source.run.folder} has learnt, and without"
            f" {quoted(lost[0])} the model cannot tell which they are. Give only the new rows."
        )


def _repeats_learnt_rows(source: WarmStart, splits: Splits) -> bool:
    """Look for a sample of the source's prepared rows among the new ones, by the ids that stay."""
    weights, data, new = Weights.load(source.folder), source.run.data, splits["train"]
    if not (weights.epoch and Prepared.holds(data, weights.fingerprint)):
        return False
    old = open_splits(data)["train"]
    fields = [n for n in old.schema.single_valued if not new.schema.fields[n].is_absent]
    if not fields:
        return False
    maps = id_maps(source.run.folder, new.folder, weights)
    # Both sides read a value as out of vocabulary unless both vocabularies have it.
    moved = {n: maps[n].new_ids(np.arange(maps[n].old_size)) for n in fields}
    moved = {n: np.where(ids < 0, UNKNOWN, ids) for n, ids in moved.items()}
    known = {n: np.where(maps[n].known, np.arange(maps[n].new_size), UNKNOWN) for n in fields}
    labelled = [rows for name, rows in splits.items() if name != "unlabelled"]
    limit = limit_for(sum(map(len, labelled)), MAX_ROWS)
    probes = _record([replace(old, groups=old.groups[:_PROBED_GROUPS])], moved, limit)
    return has_learnt(_record(labelled, known, limit), probes)


def _record(
    splits: Iterable[Dataset], ids: Mapping[int, NDArray[np.int64]], limit: int
) -> RowRecord:
    """Key the rows by these fields, each with what its stored ids stand for."""
    parts = []
    for split in splits:
        for rows in split.read_ahead(split.read, split.groups):
            keys = np.zeros(len(rows), np.uint64)
            for field, of_field in ids.items():
                keys = mixed(keys + of_field[rows.column(field).to_numpy()].astype(np.uint64) + 1)
            labels = rows[LABEL].fill_null(NO_LABEL).to_numpy()
            record = RowRecord(keys, labels, np.full(len(rows), LEARNT, np.int8), limit)
            parts.append(record.where(keys <= limit))
    return RowRecord.joined(parts)
