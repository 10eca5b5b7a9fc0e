"""Windows of events give one run on any number of ranks, and after a resume."""

from itertools import islice

import numpy as np
import pytest
import torch
from support import on_ranks, settings, slow, stage_of
from support.events import FLAGS, event_log, saved

from prectr.launch.cli import main
from prectr.pipeline.data import dataset
from prectr.pipeline.data.dataset import open_splits
from prectr.pipeline.data.loader import BatchLoader
from prectr.pipeline.training.trainer import Trainer

EXACT = {"precision": "fp32", "model__dropout": 0, "model__batch_norm": False, "batch_size": 523}
CASES = [
    ("click", {"tables__sharding": "row_wise"}),
    ("click", {"tables__sharding": "table_wise", "model__sequence_encoder": "hstu"}),
    ("rfd", {"tables__sharding": "row_wise"}),
    ("mfp", {}),
    ("joint", {"tables__shared": True, "tables__sharding": "row_wise"}),
]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    log = saved(folder / "log.parquet", event_log(4000))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataset, "GROUP_ROWS", 700)
        arguments = log, "--label", "click", *FLAGS, "--last", 30, "--out", folder / "data"
        assert main(["prepare", *map(str, arguments)]) == 0
    return open_splits(str(folder / "data"))["train"]


def losses_of(context, rows, cases, epochs=1):
    found = []
    for objective, own in cases:
        stage = stage_of(objective)
        config = settings(**EXACT, **own, **{f"{stage}__objective": objective})
        trainer = Trainer(config, stage, rows.schema, len(rows), context)
        passes = map(trainer.loader(rows).epoch, range(epochs))
        losses = torch.stack([loss for batches in passes for loss in trainer.train(batches)])
        found.append((context.all_reduce_sum(losses) / context.size).tolist())
    return found


@pytest.mark.parametrize("ranks", [3, slow(2)])
def test_losses_agree_with_one_rank(rows, context, ranks):
    for case, alone, shared in zip(
        CASES,
        losses_of(context, rows, CASES),
        on_ranks(ranks, losses_of, rows, CASES)[0],
        strict=True,
    ):
        assert len(set(alone)) == 7
        assert shared == pytest.approx(alone, abs=1e-4), case


def test_the_other_objectives_train_on_windows(rows, context):
    cases = [("cl4ctr", {"finetune__scope": "table"}), ("scarf", {}), ("click_next_item", {})]
    for losses in losses_of(context, rows, cases, epochs=3):
        assert max(losses[-7:]) < np.mean(losses[:7])


@pytest.mark.parametrize(("batch_size", "ranks"), [(64, 1), (523, 3), (2048, 5), (3100, 2)])
def test_an_epoch_has_each_row_once_and_neighbours_share_events(rows, batch_size, ranks):
    def numbers(ranks, skip=0):
        loaders = (BatchLoader(rows, batch_size, 0, rank, ranks) for rank in range(ranks))
        steps = zip(*(loader.epoch(1, skip) for loader in loaders), strict=True)
        return [torch.cat([batch.numbers[batch.real] for batch in step]).tolist() for step in steps]

    alone = numbers(1)
    assert sorted(np.concatenate(alone)) == list(range(len(rows)))
    assert numbers(ranks) == alone
    assert numbers(ranks, skip=1) == alone[1:]
    (batch,) = islice(BatchLoader(rows, batch_size, 0).epoch(1), 1)
    events = batch.events
    assert events.ids.shape[1] < events.counts.sum() / (3 if batch_size > 500 else 0.99)
