"""Cutting a task's training rows into folds, where its validation rows are too few to go by."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.data.dataset import MOMENT, Dataset, RowGroup

FOLDS = 4
_MANY_MOMENTS = 100
_ENOUGH_OF_A_CLASS = 500
_ROWS_FOR_QUARTERS = {10_000: 4, 40_000: 2, 100_000: 1}
"""Up to so many training rows, the model is trained again without each of so many quarters."""


def folds_of(rows: Dataset) -> NDArray[np.int64]:
    """Return each row's fold. Rows that share an outcome, or are close in time, share one."""
    if rows.order:
        moments = np.concatenate([rows.read(group)[MOMENT].to_numpy() for group in rows.groups])
        moments = np.nan_to_num(moments, nan=-np.inf)
        if rows.splitting.is_grouped or len(np.unique(moments)) >= _MANY_MOMENTS:
            return np.asarray(np.sort(moments).searchsorted(moments) * FOLDS // len(rows))
    return np.arange(len(rows)) % FOLDS


def held_out_quarters(folds: NDArray[np.int64], rarer_class: int) -> list[NDArray[np.bool_]]:
    """Choose the newest quarters to hold out in turn, by the validation rows' rarer class."""
    count = next((n for rows, n in _ROWS_FOR_QUARTERS.items() if len(folds) <= rows), 0)
    count *= rarer_class < _ENOUGH_OF_A_CLASS
    quarters = [folds == FOLDS - 1 - number for number in range(count)]
    return [quarter for quarter in quarters if 0 < quarter.mean() <= 0.5]


@dataclass(frozen=True, eq=False)
class _Subset(Dataset):
    kept: Mapping[tuple[str, int], NDArray[np.bool_]]

    def _read(self, group: RowGroup, names: list[str]) -> pa.RecordBatch:
        kept = self.kept[group.file, group.number]
        return super()._read(group._replace(rows=len(kept)), names).filter(kept)[: group.rows]


def subset(rows: Dataset, chosen: NDArray[np.bool_]) -> Dataset:
    """Return the chosen rows, in their order."""
    pairs = list(zip(rows.groups, np.split(chosen, rows.firsts[1:]), strict=True))
    groups = tuple(group._replace(rows=int(kept.sum())) for group, kept in pairs if kept.any())
    same: dict[str, Any] = {field.name: getattr(rows, field.name) for field in fields(Dataset)}
    kept = {(group.file, group.number): of_group for group, of_group in pairs}
    return replace(_Subset(**same, kept=kept), groups=groups)
