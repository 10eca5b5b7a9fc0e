"""Sharded training against training without TorchRec.

The comparison fails on each of TorchRec's silent traps that this code could meet: tables that
train by SGD, replicated tables that ignore their optimizer, decay that is ignored, a schedule that
is a step late, a second update in a step, padding rows that count, and an idle second epoch.
"""

import math
from unittest.mock import patch

import pytest
import torch
from support import WITHOUT_HISTORIES, make_rows, on_ranks, reference, settings, stage_of

from prectr.modules.interactions import INTERACTIONS
from prectr.pipeline.checkpoint.local_shards import local_shards
from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.weights import load_weights, save_weights
from prectr.pipeline.config.stage import FINETUNE, PRETRAIN
from prectr.pipeline.data.loader import BatchLoader
from prectr.pipeline.errors import UserError
from prectr.pipeline.sharding.planner import describe_plan
from prectr.pipeline.training import optimizers
from prectr.pipeline.training.trainer import Trainer

ROWS, BATCH, EPOCHS = 100, 37, 2


def exact_settings(objective, **more):
    stage = stage_of(objective)
    own = {"objective": objective, "epochs": EPOCHS, "lr": 0.003, "weight_decay": 5}
    own |= {"table_lr": 0.05, "table_decay": 0.7, "schedule": "cosine"}
    values = {f"{stage}__{key}": value for key, value in own.items()}
    values |= {"model__dropout": 0, "model__batch_norm": False}
    if "hidden" in INTERACTIONS[more.get("model__name", "dcnv2")].Config.model_fields:
        values["model__hidden"] = 12
    values |= {"model__embedding_dim": 10, "batch_size": BATCH, "precision": "fp32"}
    return stage, settings(**values | more)


def save(trainer, folder):
    trainer.optimizer.fold_scale()
    weights = save_weights(local_shards(trainer.model), str(folder), "test", 1, trainer.context)
    trainer.context.on_rank0(lambda: weights.save(str(folder)))


def train_sharded(context, config, stage, rows, folder):
    trainer = Trainer(config, stage, rows.schema, len(rows), context)
    save(trainer, folder / "start")
    losses = []
    for epoch in range(EPOCHS):
        losses += trainer.train(trainer.loader(rows).epoch(epoch))
        trainer.evaluate(rows)  # which must change nothing
    save(trainer, folder / "end")
    return {
        "losses": (context.all_reduce_sum(torch.stack(losses)) / context.size).tolist(),
        "plan": describe_plan(trainer.sharded.plan),
        "seed": trainer.loader(rows).seed,
        "overlapped": len(trainer.pipeline._pipelined_modules),
    }


def train_plainly(result, config, stage, rows, folder, l2_period=1):
    model = reference.plain_model(config, stage, rows.schema)
    start = reference.without_padding(reference.read_whole(folder / "start"), model)
    model.load_state_dict(start)
    stream = BatchLoader(rows, BATCH, result["seed"])
    batches = [batch for epoch in range(EPOCHS) for batch in stream.epoch(epoch)]
    losses = reference.train(model, config, stage, batches, stream.steps, l2_period)
    assert len(losses) == 6
    return losses, start, model


def compare(result, config, stage, rows, folder, l2_period=1):
    losses, start, model = train_plainly(result, config, stage, rows, folder, l2_period)
    assert result["losses"] == pytest.approx(losses, abs=2e-5)
    end = reference.without_padding(reference.read_whole(folder / "end"), model)
    torch.testing.assert_close(end, dict(model.state_dict()), atol=5e-5, rtol=0)
    assert all((end[name] - start[name]).abs().max() > 1e-3 for name in end if ".rows." in name)


@pytest.mark.parametrize("objective", ["click", "rfd", "mfp"])
@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adamw"])
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "data_parallel"])
def test_two_ranks_update_as_an_unsharded_model(tmp_path, sharding, optimizer, objective):
    rows, _, _ = make_rows(tmp_path, ROWS, bags=(2,))
    stage, config = exact_settings(
        objective, tables__sharding=sharding, tables__optimizer=optimizer
    )
    result = on_ranks(2, train_sharded, config, stage, rows, tmp_path)[0]
    tables = [table for module in result["plan"].values() for table in module.values()]
    assert {table["sharding"] for table in tables} == {sharding}
    assert result["overlapped"] == len(result["plan"])
    compare(result, config, stage, rows, tmp_path)


@pytest.mark.parametrize("objective", ["rfd", "mfp"])
@pytest.mark.parametrize(("ranks", "sharding"), [(1, "auto"), (3, "auto"), (3, "row_wise")])
def test_mixed_plans_update_as_an_unsharded_model(tmp_path, ranks, sharding, objective):
    rows, _, _ = make_rows(tmp_path, ROWS, sizes=(2, 20_000, 4, 300, 9000))
    stage, config = exact_settings(objective, tables__sharding=sharding)
    result = on_ranks(ranks, train_sharded, config, stage, rows, tmp_path)[0]
    compare(result, config, stage, rows, tmp_path)


@pytest.mark.parametrize(
    ("objective", "more"),
    [
        ("rfd", {"pretrain__replacement": "field_uniform"}),
        ("rfd", {"pretrain__replacement": "global_frequency"}),
        ("rfd", {"pretrain__replacement": "global_uniform", "tables__sharding": "data_parallel"}),
        ("mfp", {"pretrain__noise_group": 1, "tables__shared": True}),
        ("joint", {"pretrain__replacement": "global_uniform", "tables__sharding": "table_wise"}),
        ("joint", {"pretrain__noise_group": 5, "pretrain__corrupt_ratio": 0.5}),
        ("mf4uip", {}),
        # Alignment pairs the rows of one rank, and the masks are drawn like dropout.
        ("cl4ctr", {"finetune__alpha": 0, "finetune__alignment": False, "finetune__beta": 1}),
        (
            "cl4ctr",
            {"finetune__alpha": 0, "finetune__alignment": False, "finetune__scope": "table"},
        ),
    ],
    ids=str,
)
def test_every_objective_updates_as_an_unsharded_model(tmp_path, objective, more):
    rows, _, _ = make_rows(tmp_path, ROWS, bags=(0, 2))
    more = {"model__name": "deepfm", "tables__sharding": "row_wise"} | more
    stage, config = exact_settings(objective, **more)
    result = on_ranks(2, train_sharded, config, stage, rows, tmp_path)[0]
    assert result["overlapped"] == len(result["plan"])
    compare(result, config, stage, rows, tmp_path)


def train_with_short_periods(context, *arguments):
    with patch.object(optimizers, "_SHORTEST_PERIOD", 2):
        return train_sharded(context, *arguments)


@pytest.mark.parametrize(
    ("ranks", "sharding", "sizes", "period"),
    [
        (1, "auto", (3, 11, 50, 7), 2),
        (2, "data_parallel", (3, 11, 50, 7), 2),
        (2, "table_wise", (3, 11, 50, 7), 2),
        (3, "row_wise", (2, 11, 400, 7), 3),
    ],
)
def test_an_ensemble_with_an_l2_penalty_updates_as_an_unsharded_model(
    tmp_path, ranks, sharding, sizes, period
):
    rows, _, _ = make_rows(tmp_path, ROWS, sizes=sizes, bags=(2,))
    more = {"model__name": "deepfm", "model__members": 3, "finetune__table_l2": 0.01}
    stage, config = exact_settings("click", tables__sharding=sharding, **more)
    result = on_ranks(ranks, train_with_short_periods, config, stage, rows, tmp_path)[0]
    compare(result, config, stage, rows, tmp_path, period)


@pytest.mark.parametrize("name", INTERACTIONS)
def test_every_model_on_two_ranks_has_the_losses_of_an_unsharded_one(tmp_path, name):
    rows, _, _ = make_rows(tmp_path, ROWS, bags=(2,))
    stage, config = exact_settings("joint", model__name=name, tables__sharding="row_wise")
    result = on_ranks(2, train_sharded, config, stage, rows, tmp_path)[0]
    tables = [table for module in result["plan"].values() for table in module.values()]
    assert {table["sharding"] for table in tables} == {"row_wise"}
    assert result["overlapped"] == len(result["plan"])
    losses, _, _ = train_plainly(result, config, stage, rows, tmp_path)
    # AFN's gradient goes as 1 / embedding, which soon magnifies any difference in rounding.
    steps = 2 if name == "afn+" else 6
    assert result["losses"][:steps] == pytest.approx(losses[:steps], abs=1e-4)


def dense_weights_after_training(context, config, stage, rows):
    trainer = Trainer(config, stage, rows.schema, len(rows), context)
    losses = [loss.item() for loss in trainer.train(trainer.loader(rows).epoch(0))]
    assert all(map(math.isfinite, losses))
    return [own.tensor.tolist() for own in local_shards(trainer.model) if own.replicated]


@pytest.mark.parametrize("objective", WITHOUT_HISTORIES)
@pytest.mark.parametrize("batch_size", [BATCH, 1])
def test_two_ranks_keep_one_model_even_if_one_has_only_padding(tmp_path, objective, batch_size):
    rows, _, _ = make_rows(tmp_path, 3 * batch_size, bags=(2,))
    stage = stage_of(objective)
    config = settings(**{f"{stage}__objective": objective}, batch_size=batch_size, model__hidden=8)
    first, second = on_ranks(2, dense_weights_after_training, config, stage, rows)
    assert first == second


@pytest.mark.parametrize("width", [1, 4, 33])
def test_any_width_and_folding_the_decay_in_mid_epoch(tmp_path, context, monkeypatch, width):
    monkeypatch.setitem(optimizers._SMALLEST_SCALE, "fp32", 0.7)
    rows, _, _ = make_rows(tmp_path, ROWS)
    stage, config = exact_settings("click", model__embedding_dim=width)
    compare(train_sharded(context, config, stage, rows, tmp_path), config, stage, rows, tmp_path)


def load(trainer, folder, fingerprint="test"):
    weights = Weights.load(str(folder))
    load_weights(trainer.model, str(folder), weights, fingerprint, trainer.context)


def initial_weights(context, config, rows, folder, source=None):
    trainer = Trainer(config, PRETRAIN, rows.schema, len(rows), context)
    if source:
        load(trainer, source)
    save(trainer, folder)
    return sum(shard.tensor.numel() for shard in local_shards(trainer.model.backbone.tables))


def test_initial_and_loaded_weights_depend_on_no_plan(tmp_path):
    rows, _, _ = make_rows(tmp_path, ROWS, sizes=(40_000, 40_000))
    row_wise = settings(tables__sharding="row_wise")
    (whole,) = on_ranks(1, initial_weights, settings(), rows, tmp_path / "one")
    assert on_ranks(2, initial_weights, row_wise, rows, tmp_path / "two") == [whole // 2] * 2
    one = reference.read_whole(tmp_path / "one")
    torch.testing.assert_close(reference.read_whole(tmp_path / "two"), one, atol=0, rtol=0)
    tables = torch.cat([one["backbone.tables.rows.f0"], one["backbone.tables.rows.f1"]])
    assert len(tables.unique(dim=0)) == 80_000
    assert tables.std().item() == pytest.approx(0.01, rel=0.01)

    other = settings(tables__sharding="row_wise", seed=1)
    on_ranks(1, initial_weights, other, rows, tmp_path / "other")
    assert not any(
        torch.equal(tensor, one[name])
        for name, tensor in reference.read_whole(tmp_path / "other").items()
        if tensor.ndim == 2
    )
    on_ranks(3, initial_weights, other, rows, tmp_path / "three", tmp_path / "two")
    torch.testing.assert_close(reference.read_whole(tmp_path / "three"), one, atol=0, rtol=0)


def test_a_small_table_starts_as_the_first_rows_of_a_large_one(tmp_path, context):
    for size in (21, 20_000):
        rows, _, _ = make_rows(tmp_path / str(size), ROWS, sizes=(size, 5))
        initial_weights(context, settings(model__embedding_dim=3), rows, tmp_path / f"{size}-saved")
    small, large = (
        reference.read_whole(tmp_path / f"{size}-saved")["backbone.tables.rows.f0"]
        for size in (21, 20_000)
    )
    assert len(small) == 21
    assert torch.equal(small, large[:21])


def test_loading_skips_nothing(tmp_path, context):
    rows, _, _ = make_rows(tmp_path, ROWS)
    initial_weights(context, settings(), rows, tmp_path / "saved")
    trainer = Trainer(settings(model__hidden="8"), PRETRAIN, rows.schema, ROWS, context)
    with pytest.raises(UserError, match="does not fit"):
        load(trainer, tmp_path / "saved")
    with pytest.raises(UserError, match="another vocabulary"):
        load(trainer, tmp_path / "saved", "other")


@pytest.mark.parametrize("objective", WITHOUT_HISTORIES)
def test_bf16_follows_fp32(tmp_path, context, objective):
    rows, _, _ = make_rows(tmp_path, ROWS)
    losses = {}
    for precision in ("fp32", "bf16"):
        stage, config = exact_settings(objective, precision=precision)
        losses[precision] = train_sharded(context, config, stage, rows, tmp_path)["losses"]
    assert losses["bf16"] != losses["fp32"]
    assert losses["bf16"] == pytest.approx(losses["fp32"], rel=0.01)


def test_batch_norm_statistics_are_right_from_the_first_step(tmp_path, context):
    rows, _, _ = make_rows(tmp_path, ROWS)
    config = settings(batch_size=ROWS, model__name="dcnv2")
    trainer = Trainer(config, FINETUNE, rows.schema, ROWS, context)
    layer, seen = trainer.model.backbone.interaction.mlp[1], []
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().float()))
    list(trainer.train(trainer.loader(rows).epoch(0)))
    torch.testing.assert_close(layer.running_var, seen[0].var(0), rtol=0.01, atol=0)
