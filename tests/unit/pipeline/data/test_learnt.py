"""The record of learnt rows, once the columns of its keys have changed."""

import numpy as np
import pytest

from prectr.pipeline.data.learnt import LEARNT, RowRecord, mixed


@pytest.mark.parametrize("seed", range(3))
def test_old_keys_do_not_hide_how_often_new_rows_are_alike_by_chance(seed):
    random = np.random.default_rng(seed)

    def keys(rows, kinds):
        return mixed(random.integers(1, kinds, rows).astype(np.uint64))

    old = RowRecord(keys(20_000, 1 << 60), np.zeros(20_000, np.int8), np.full(20_000, LEARNT))
    splits = random.choice(3, 8000, p=[0.8, 0.1, 0.1]).astype(np.int8)
    drawn = keys(8000, 80_000)
    new = RowRecord(drawn, np.zeros(8000, np.int8), splits).apart_from(old)
    record = RowRecord.joined([old, new.after_training(["valid", "test"])])
    assert record.chance == pytest.approx(np.isin(keys(50_000, 80_000), drawn).mean(), abs=0.012)
