import numpy as np
import pytest
import torch
from support import cells, make_rows

from prectr.pipeline.data import dataset
from prectr.pipeline.data import loader as stream
from prectr.pipeline.data.loader import BatchLoader
from prectr.pipeline.errors import UserError


@pytest.fixture(autouse=True)
def _small_groups_and_windows(monkeypatch):
    monkeypatch.setattr(dataset, "GROUP_ROWS", 16)
    monkeypatch.setattr(stream, "WINDOW_STEPS", 4)
    monkeypatch.setattr(stream, "WINDOW_ROWS", 1)


def numbered(folder, count):
    """Rows whose one field is the row's number."""
    return make_rows(folder, count, sizes=(count,), ids=np.arange(count, dtype=np.int32)[None])[0]


def global_batches(rows, batch_size, ranks, epoch=0):
    streams = [BatchLoader(rows, batch_size, 3, rank, ranks) for rank in range(ranks)]
    batches = []
    for parts in zip(*(own.epoch(epoch) for own in streams), strict=True):
        assert len({len(part.shares) for part in parts}) == 1
        assert len(parts[0].shares) >= 2
        weights = torch.cat([part.shares for part in parts])
        assert weights.sum().item() == pytest.approx(ranks)
        ids = torch.cat([part.features.values() for part in parts])
        assert torch.equal(torch.cat([part.labels[:, 0] for part in parts]), (ids % 3 == 0).float())
        batches.append(ids[weights > 0].tolist())
    assert len(batches) == streams[0].steps
    return batches


@pytest.mark.parametrize("seed", range(40))
def test_each_row_comes_once_and_batches_ignore_the_rank_count(tmp_path, seed):
    random = np.random.default_rng(seed)
    count, batch_size = (int(limit ** random.random()) for limit in (400, 100))
    rows = numbered(tmp_path, count)
    batches = global_batches(rows, batch_size, 1)
    assert sorted(row for batch in batches for row in batch) == list(range(count))
    assert max(map(len, batches)) <= batch_size
    assert global_batches(rows, batch_size, int(random.integers(2, 8))) == batches


@pytest.mark.parametrize("ranks", [1, 3])
def test_bags_stay_with_their_rows(tmp_path, ranks):
    ids = [np.arange(101, dtype=np.int32), None, None]
    rows, ids, _ = make_rows(tmp_path, 101, sizes=(101, 9, 30), ids=ids, bags=(1, 2))
    batches = (
        batch for rank in range(ranks) for batch in BatchLoader(rows, 7, 0, rank, ranks).epoch(0)
    )
    seen = [row for batch in batches for row in cells(batch.features)]
    assert len(seen) >= 101
    for (number,), first, second in seen:
        assert (first, second) == (ids[1][number].tolist(), ids[2][number].tolist())


def test_epochs_mix_rows_anew(tmp_path):
    rows = numbered(tmp_path, 256)
    first, second = (set(map(frozenset, global_batches(rows, 32, 1, epoch))) for epoch in (0, 1))
    assert not first & second


def test_a_rank_reads_about_its_share(tmp_path, monkeypatch):
    rows, read, original = numbered(tmp_path, 1600), [], dataset.Dataset.read
    monkeypatch.setattr(
        dataset.Dataset, "read", lambda *a, **k: read.append(a[1]) or original(*a, **k)
    )
    list(BatchLoader(rows, 200, 0, rank=1, ranks=4).epoch(0))
    assert 25 <= len(read) <= 28


def test_a_share_is_the_first_rows(tmp_path):
    batches = global_batches(numbered(tmp_path, 200).share(0.2), 7, 2)
    assert sorted(row for batch in batches for row in batch) == list(range(40))


def test_an_id_out_of_range_is_refused(tmp_path):
    rows, _, _ = make_rows(tmp_path, 4, sizes=(3,), ids=np.array([[0, 1, 2, 1]], dtype=np.int32))
    make_rows(tmp_path, 4, sizes=(4,), ids=np.array([[0, 1, 3, 1]], dtype=np.int32))
    with pytest.raises(UserError, match="outside its vocabulary"):
        list(BatchLoader(rows, 2, 0).epoch(0))
