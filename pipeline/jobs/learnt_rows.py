"""Keeping each model's record of the rows that it has learnt, and checking data against it."""

from collections.abc import Sequence

from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.learnt import RowRecord
from prectr.pipeline.data.prepare.splits.overlap import has_learnt
from prectr.pipeline.data.splitting import SPLITS
from prectr.pipeline.errors import UserError
from prectr.pipeline.training.warm_start import WarmStart


def record_of(source: WarmStart | None) -> RowRecord | None:
    """Return the rows that a warm start brings along."""
    if not source or not (record := RowRecord.load(source.folder)):
        return None
    return record if source.continues else record.for_another_label()


def save_record(
    folder: str, rows: Dataset, source: WarmStart | None, learns: Sequence[str]
) -> None:
    """Store the record beside a stage's weights, which have learnt some splits of these rows."""
    own = RowRecord.load(rows.folder)
    parts = record_of(source), own and own.after_training(rows.splitting.refitted, learns)
    if any(parts):
        RowRecord.joined(filter(None, parts)).save(folder)


def check_unlearnt(data: str, record: RowRecord | None, splits: Sequence[str]) -> None:
    """Refuse a prepared folder if a model has learnt any rows of these splits."""
    if not (record and (rows := RowRecord.load(data))):
        return
    for split in splits:
        if has_learnt(record, rows.where(rows.states == SPLITS.index(split))):
            raise UserError(
                f"The model has already learnt {split} rows of {data}. Give raw files, from which"
                " such rows are left out."
            )
