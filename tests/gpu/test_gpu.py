"""CUDA and NCCL, on up to two GPUs. `make test-gpu` runs these."""

import os

import pytest
import torch
from support import fit, logged, make_rows, on_ranks, settings
from test_any_ranks import PLANS, first_losses
from test_checkpoints import EVERY_FIVE, EXACT, JOB, fit_until
from test_sharding import ROWS, compare, exact_settings, train_sharded

from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.training.trainer import Trainer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not os.environ.get("PRECTR_TEST_GPUS"), reason="run `make test-gpu`"),
]


@pytest.fixture
def ranks():
    assert torch.cuda.device_count(), "torch sees no GPU"
    return min(2, torch.cuda.device_count())


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adamw"])
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "data_parallel"])
def test_gpus_update_as_an_unsharded_model_on_the_cpu(tmp_path, ranks, sharding, optimizer):
    rows, _, _ = make_rows(tmp_path, ROWS, bags=(2,))
    stage, config = exact_settings("click", tables__sharding=sharding, tables__optimizer=optimizer)
    found = on_ranks(ranks, train_sharded, config, stage, rows, tmp_path)[0]
    compare(found, config, stage, rows, tmp_path)


@pytest.mark.parametrize("objective", ["rfd", "mfp"])
def test_every_plan_and_reduced_communication_follow_one_gpu(tmp_path, ranks, objective):
    rows, _, _ = make_rows(tmp_path, 2500, sizes=(6, 20_000, 12, 300, 9000), bags=(3,))
    ((alone, _),) = on_ranks(1, first_losses, rows, objective, [{}])[0]
    cases = [{"sharding": plan} for plan in PLANS]
    cases += [{"sharding": "row_wise", "communication": wire} for wire in ("fp16", "bf16")]
    found = on_ranks(ranks, first_losses, rows, objective, cases)[0]
    for case, (losses, _) in zip(cases, found, strict=True):
        assert losses == pytest.approx(alone, abs=2e-2 if "communication" in case else 1e-4), case


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "fused_adam"])
def test_resuming(log, tmp_path, ranks, optimizer):
    job = [*JOB, *EXACT, f"tables.optimizer={optimizer}", "log.every_steps=1", EVERY_FIVE]
    on_ranks(ranks, fit, {"train": log}, tmp_path / "a", job)
    on_ranks(ranks, fit_until, log, tmp_path / "b", job, ("pretrain", 12), (None, 0))
    first, second = ([own["loss"] for own in logged(tmp_path / n, "pretrain")] for n in "ab")
    assert first[:20] == pytest.approx(second[:20], abs=1e-4)


def losses_with_little_room(context, rows, reserve):
    config = settings(precision="fp32", tables__host_cache=0.05, tables__reserve=reserve(context))
    trainer = Trainer(config, FINETUNE, rows.schema, len(rows), context)
    losses = [loss.item() for loss in trainer.train(trainer.loader(rows).epoch(0))]
    tables = [table for own in trainer.sharded.plan.plan.values() for table in own.values()]
    return losses, {table.compute_kernel for table in tables}


def all_the_room(context):
    return 0.15


def room_for_part_of_the_table(context):
    return 1 - 400e6 / context.memory


def test_a_table_in_host_memory_trains_as_one_on_the_gpu(tmp_path, ranks):
    rows, _, _ = make_rows(tmp_path, 10_000, sizes=(6, 8_000_000))
    ((expected, _),) = on_ranks(1, losses_with_little_room, rows, all_the_room)
    ((losses, kernels),) = on_ranks(1, losses_with_little_room, rows, room_for_part_of_the_table)
    assert "fused_uvm_caching" in kernels
    assert losses == pytest.approx(expected, abs=1e-4)
