"""CUDA and NCCL, on up to two GPUs. `make test-gpu` runs these."""

import copy
import multiprocessing
import os

import numpy as np
import pytest
import support
import torch
from cases import CASES, batch_of, build, encoded_rows, for_scoring
from support import fit, logged, make_rows, read_csv, read_scores, settings
from support.events import event_log, saved, with_lists
from test_any_ranks import PLANS, first_losses
from test_checkpoints import EVERY_FIVE, EXACT, JOB, fit_until
from test_large_vocabularies import as_if_large
from test_sharding import ROWS, compare, exact_settings, train_sharded

import prectr as library
from prectr.modules.embedding.tables import named_tables
from prectr.modules.objective import Uncorrupted
from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.distributed.context import init_distributed
from prectr.pipeline.serving.engines import scores
from prectr.pipeline.serving.placement import move
from prectr.pipeline.training.activations import without_tables
from prectr.pipeline.training.trainer import Trainer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not os.environ.get("PRECTR_TEST_GPUS"), reason="run `make test-gpu`"),
]

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _cuda(monkeypatch):
    assert torch.cuda.device_count(), "torch sees no GPU"
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # A fork cannot use CUDA once its parent has, and importing TorchRec may count as that.
    monkeypatch.setattr(support, "_FORKS", multiprocessing.get_context("spawn"))


def on_one(function, *arguments):
    with init_distributed(owns_process=False) as context:
        return function(context, *arguments)


def on_all(function, *arguments):
    """Run on two GPUs if there are two. Starting ranks is slow, so a test does it once."""
    if torch.cuda.device_count() > 1:
        return support.on_ranks(2, function, *arguments)[0]
    return on_one(function, *arguments)


def each(context, function, calls):
    return [function(context, *arguments) for arguments in calls]


def _fill(_, __, pooled):
    rows = pooled.values()
    waves = torch.arange(rows.numel(), dtype=torch.float64).sin().view(rows.shape) / 10
    rows.data.copy_(waves)


def loss_and_gradients(model, batch):
    loss = sum(model(batch).losses.values())
    loss.backward()
    return loss, {k: p.grad for k, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("case", CASES)
def test_every_case_computes_what_it_does_on_the_cpu_and_trains_in_bf16(tmp_path, case):
    model, schema = build(case, tmp_path)
    for tables in named_tables(without_tables(model)).values():
        tables.bags.register_forward_hook(_fill)
    batch = batch_of(schema)
    trained = copy.deepcopy(model).to(GPU)
    with torch.autocast(GPU.type, torch.bfloat16):
        loss = sum(trained(batch.to(GPU)).losses.values())
    loss.backward()
    assert all(p.grad.isfinite().all() for p in trained.parameters() if p.grad is not None)
    # The devices draw other random numbers, so both get the CPU's corruption, and no dropout.
    batch, model.corruption = model.eval().corruption(batch), Uncorrupted()
    found = loss_and_gradients(copy.deepcopy(model).to(GPU), batch.to(GPU))
    expected = loss_and_gradients(model, batch)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("room", [0, 1e9], ids=["tables on the host", "tables on the GPU"])
@pytest.mark.parametrize("case", ["default with side inputs", "deepfm", "sequences by din"])
def test_scores_are_the_cpu_s(tmp_path, case, room):
    model, schema = build(case, tmp_path)
    network, rows = for_scoring(model, schema), encoded_rows(schema)
    expected = scores(network, rows)
    move(network, GPU, room)
    np.testing.assert_allclose(scores(network, rows), expected, atol=1e-5)


def test_fused_kernels_update_as_a_plain_model_on_the_cpu(tmp_path):
    calls = []
    for bags in ((), (2,)):
        rows, _, _ = make_rows(tmp_path / f"rows{len(bags)}", ROWS, bags=bags)
        for sharding in ("table_wise", "row_wise", "data_parallel"):
            for optimizer in ("rowwise_adagrad", "adamw"):
                tables = {"tables__sharding": sharding, "tables__optimizer": optimizer}
                stage, config = exact_settings("click", **tables)
                calls.append((config, stage, rows, tmp_path / str(len(calls))))
    for found, arguments in zip(on_all(each, train_sharded, calls), calls, strict=True):
        compare(found, *arguments)


def test_fused_adam_is_torch_s_adam_if_each_step_looks_up_every_row(tmp_path):
    ids = [np.arange(ROWS, dtype=np.int32) // run % 2 for run in (1, 2, 5)]
    rows, _, _ = make_rows(tmp_path, ROWS, sizes=(2, 2, 2), ids=ids)
    undecayed = {"finetune__table_decay": 0, "finetune__weight_decay": 0}
    stage, config = exact_settings("click", tables__optimizer="fused_adam", **undecayed)
    compare(on_one(train_sharded, config, stage, rows, tmp_path), config, stage, rows, tmp_path)


def test_every_plan_a_split_sampler_and_reduced_communication_follow_one_gpu(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    rows, _, _ = make_rows(tmp_path, 2500, sizes=(6, 20_000, 12, 300, 9000), bags=(3,))
    ((alone, _),) = on_one(first_losses, rows, "joint", [{}])
    cases = [{"sharding": plan} for plan in PLANS]
    cases += [{"sharding": "row_wise", "communication": wire} for wire in ("fp16", "bf16")]
    found = on_all(as_if_large, first_losses, rows, "joint", cases)
    for case, (losses, _) in zip(cases, found, strict=True):
        assert losses == pytest.approx(alone, abs=2e-2 if "communication" in case else 1e-4), case


def broken_and_unbroken(context, log, folder, job):
    assert isinstance(fit(context, {"train": log}, folder / "a", job), dict)
    fit_until(context, log, folder / "b", job, ("pretrain", 17), (None, 0))


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "fused_adam"])
def test_a_job_resumes_and_predicts_as_on_the_cpu(prectr, log, tmp_path, optimizer):
    job = [*JOB, *EXACT, f"tables.optimizer={optimizer}", "log.every_steps=1", EVERY_FIVE]
    on_all(broken_and_unbroken, log, tmp_path, [*job, "pretrain.objective=rfd"])
    first, second = ([own["loss"] for own in logged(tmp_path / n, "pretrain")] for n in "ab")
    assert len(first) > 20
    assert first == pytest.approx(second, abs=1e-4)
    printed = prectr("predict", tmp_path / "a", log, "--out", tmp_path / "scores.csv")
    assert "Scoring on cuda:0." in printed.err
    header, *cells = read_csv(log)
    expected = library.load(tmp_path / "a").predict(
        [dict(zip(header, row, strict=True)) for row in cells]
    )
    np.testing.assert_allclose(read_scores(tmp_path / "scores.csv"), expected, atol=1e-5)


def fit_on_events(context, log, out, job):
    events = ["data.by=user", "data.order=ts", "data.of=item,kind,click", "data.last=40"]
    job = [*events, "pretrain.objective=none", "batch_size=256", "finetune.refit=false", *job]
    measured = fit(context, {"train": log}, out, job)
    assert isinstance(measured, dict), measured
    return measured["test"]["auc"]


def test_the_default_model_with_histories_trains_and_scores_as_on_the_cpu(prectr, tmp_path):
    rows = event_log(4000)
    log, scores = saved(tmp_path / "log.csv", rows), tmp_path / "scores.csv"
    exact = [*EXACT, "precision=fp32", "finetune.epochs=1", "log.every_steps=1"]
    calls = [(log, tmp_path / "gpu", exact), (log, tmp_path / "run", ["finetune.epochs=6"])]
    _, auc = on_all(each, fit_on_events, calls)
    assert auc > 0.7  # Only a row's history tells of its click.
    with init_distributed(use_gpus=False, owns_process=False) as context:
        fit_on_events(context, log, tmp_path / "cpu", exact)
    found, expected = (
        [line["loss"] for line in logged(tmp_path / name, "finetune")] for name in ("gpu", "cpu")
    )
    assert len(found) > 10
    assert found == pytest.approx(expected, abs=2e-3)
    printed = prectr("predict", tmp_path / "run", log, "--out", scores)
    on_cpu = library.load(tmp_path / "run").predict(with_lists(rows[-300:], rows, 40))
    np.testing.assert_allclose(read_scores(scores)[-300:], on_cpu, atol=1e-5)
    assert "Scoring on cuda:0." in printed.err


def losses_with_room(context, rows, room):
    reserve = 1 - room / context.memory
    model = {"model__name": "dnn", "model__embedding_dim": 16, "model__dropout": 0}
    config = settings(**model, precision="fp32", tables__host_cache=0.05, tables__reserve=reserve)
    trainer = Trainer(config, FINETUNE, rows.schema, len(rows), context)
    losses = [loss.item() for loss in trainer.train(trainer.loader(rows).epoch(0))]
    tables = [table for own in trainer.sharded.plan.plan.values() for table in own.values()]
    return losses, {table.compute_kernel for table in tables}


def test_a_table_in_host_memory_trains_as_one_on_the_gpu(tmp_path):
    rows, _, _ = make_rows(tmp_path, 10_000, sizes=(6, 8_000_000))
    expected, kernels = on_one(losses_with_room, rows, 4e9)
    assert kernels == {"fused"}
    losses, kernels = on_one(losses_with_room, rows, 450e6)
    assert "fused_uvm_caching" in kernels
    assert losses == pytest.approx(expected, abs=1e-4)
