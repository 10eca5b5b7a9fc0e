"""Whole runs."""

import json
import math
import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score
from support import (
    QUICK,
    SMALL,
    fit,
    logged,
    on_ranks,
    read_csv,
    read_scores,
    reference,
    result,
    settings,
    slow,
    snapshot,
    write_csv,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from prectr.benchmarks import models
from prectr.benchmarks.workload import avazu_shape
from prectr.pipeline.config.stage import PRETRAIN
from prectr.pipeline.errors import UserError
from prectr.pipeline.jobs import evaluate as evaluation
from prectr.pipeline.sharding.planner import Cluster
from prectr.pipeline.training.lr_scheduler import LRScheduler
from prectr.pipeline.training.preflight import check_suitable

pytestmark = pytest.mark.usefixtures("no_report")


def assert_scores_give_the_result(prectr, run, log, scores):
    prectr("predict", run, log, "--out", scores)
    predicted, clicks = read_scores(scores), np.array([int(row[0]) for row in read_csv(log)[1:]])
    assert len(predicted) == len(clicks)
    for split in ("valid", "test"):
        rows, own = pq.read_table(run / "data" / split)["row"].to_numpy(), result(run)[split]
        assert own["rows"] == len(rows)
        assert own["auc"] == pytest.approx(roc_auc_score(clicks[rows], predicted[rows]), abs=1e-4)
        assert own["logloss"] == pytest.approx(log_loss(clicks[rows], predicted[rows]), abs=1e-6)


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        slow(1, ["precision=bf16"]),
        (2, ["pretrain.objective=mfp", "tables.sharding=row_wise"]),
        slow(3, ["model.name=dnn", "tables.optimizer=adamw", "batch_size=100"]),
        (2, ["model.name=DeepFM", "pretrain.replacement=global_uniform"]),
        slow(2, ["model.name=fgcnn", "pretrain.objective=joint", "finetune.objective=cl4ctr"]),
    ],
)
def test_predict_in_one_process_gives_the_result_of_any_ranks(prectr, log, tmp_path, ranks, more):
    results = on_ranks(ranks, fit, {"train": log}, tmp_path / "run", [*QUICK, *more])
    assert results == [result(tmp_path / "run")] * ranks
    assert json.loads((tmp_path / "run/finetune/plan.json").read_text())["ranks"] == ranks
    assert_scores_give_the_result(prectr, tmp_path / "run", log, tmp_path / "scores.csv")


@pytest.mark.parametrize(("batch_size", "objective"), [(1, "rfd"), (2, "mfp"), (10**6, "mfp")])
def test_fewer_rows_than_ranks(tmp_path, batch_size, objective):
    path = write_csv(tmp_path / "two.csv", [["click", "a"], [0, "x"], [1, "y"]])
    other = write_csv(tmp_path / "other.csv", [["click", "a"], [0, "x"], [1, "z"]])
    paths = {"train": path, "valid": other, "test": other}
    more = [f"batch_size={batch_size}", f"pretrain.objective={objective}"]
    assert on_ranks(3, fit, paths, tmp_path / "run", [*QUICK, *more])[0]["test"]["rows"] == 2


def test_every_rank_stops_on_a_mistake_or_a_bad_loss(log, tmp_path):
    for setting, cause in {"data.drop=usr": "no column", "pretrain.lr=1e30": "not finite"}.items():
        messages = on_ranks(2, fit, {"train": log}, tmp_path, [*QUICK, setting])
        assert all(cause in message for message in messages)


def test_the_run_folder(run):
    for stage, steps in (("pretrain", [13]), ("finetune", [13, 26])):
        assert [line["step"] for line in logged(run, stage)] == steps
        events = EventAccumulator(str(run / "tensorboard" / stage)).Reload()
        losses = [event.value for event in events.Scalars(f"{stage}/loss")]
        assert losses == pytest.approx([line["loss"] for line in logged(run, stage)])
    assert len({path.stat().st_mode for path in snapshot(run)}) == 1
    recorded = json.loads((run / "run.json").read_text())["versions"]["torch"]
    assert recorded in (torch.__version__, torch.__version__.partition("+")[0])  # Wheels differ.


def test_saved_settings_repeat_the_run(prectr, log, run, tmp_path):
    prectr("fit", log, "--config", run / "settings.toml", "--out", tmp_path)
    assert result(tmp_path) == result(run)


def test_the_same_command_resumes_and_then_does_nothing(prectr, log, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "finetune" / "weights.json").unlink()
    (copy / "result.json").write_text("stale")
    command = ["fit", log, "--label", "click", "--out", copy, *QUICK]
    printed = prectr(*command).err
    assert "pretrain: already finished" in printed
    assert "finetune  epoch 2" in printed
    assert result(copy) == result(run)
    assert [line["step"] for line in logged(copy, "finetune")] == [13, 26]
    before = snapshot(copy)
    assert f"AUC {result(run)['test']['auc']:.4f}" in prectr(*command).out
    assert snapshot(copy) == before


def test_the_separate_verbs_equal_fit(prectr, refused, log, run, tmp_path):
    data, backbone = tmp_path / "data", tmp_path / "backbone"
    prectr("prepare", log, "--label", "click", "--out", data)
    prectr("pretrain", data, "--out", backbone, *QUICK)
    before = snapshot(backbone)
    for name, given in {"own": [], "prepared": [data], "raw": [log]}.items():
        command = ["finetune", *given, "--pretrained", backbone, "--out", tmp_path / name]
        command.append("finetune.reuse=weights")
        prectr(*command, "finetune.epochs=2", "finetune.refit=false")
        assert result(tmp_path / name) == result(run)
    assert snapshot(backbone) == before
    assert "fixes this setting" in refused(*command, "model.embedding_dim=8")
    assert "already prepared" in refused("fit", data, "--out", tmp_path / "x", "data.min_count=9")
    assert "no finished finetune" in refused("predict", backbone, log, "--out", tmp_path / "x.csv")


def test_finetuning_starts_from_a_backbone_pretrained_without_labels(prectr, log, tmp_path):
    unlabelled = write_csv(tmp_path / "rows.csv", [row[1:] for row in read_csv(log)])
    masking = "pretrain.objective=mfp", "model.hidden=16,8,8"
    prectr("pretrain", unlabelled, "--out", tmp_path / "a", *QUICK, *masking)
    still = ["finetune.lr=1e-12", "finetune.table_lr=1e-12", "finetune.table_decay=0"]
    still.append("finetune.reuse=weights")
    command = ["--pretrained", tmp_path / "a", "--out", tmp_path / "b", "finetune.epochs=1"]
    prectr("finetune", log, "--label", "click", *command, *still)
    before = reference.read_whole(tmp_path / "a" / "pretrain")
    after = reference.read_whole(tmp_path / "b" / "finetune")
    names = [n for n in after if n.startswith("backbone.") and not ("running" in n or "num_" in n)]
    assert len(names) > 20
    for name in names:
        torch.testing.assert_close(after[name], before[name], atol=1e-7, rtol=0)


def test_a_backbone_that_saw_the_label_is_refused(prectr, refused, log, tmp_path):
    prectr("pretrain", log, "--out", tmp_path / "a", *QUICK)
    command = ["finetune", "--pretrained", tmp_path / "a", "--out", tmp_path / "b"]
    assert "one of the model's inputs" in refused(*command, log, "--label", "click")
    assert "has no labels" in refused(*command)


def test_early_stopping_keeps_the_best_epoch_and_a_plateau_cuts_the_rate(prectr, log, tmp_path):
    overfit = ["finetune.epochs=40", "finetune.patience=3", "finetune.table_decay=0"]
    overfit += ["finetune.lr=0.01", "finetune.schedule=plateau", "pretrain.objective=none"]
    overfit += ["finetune.warmup_steps=0"]
    prectr("fit", log, "--label", "click", "--out", tmp_path / "run", *SMALL, *overfit)
    lines = logged(tmp_path / "run", "finetune")
    aucs = [line["valid_auc"] for line in lines]
    best = int(np.argmax(aucs))
    assert len(aucs) == best + 4 < 40
    assert result(tmp_path / "run")["valid"]["auc"] == pytest.approx(aucs[best], abs=1e-9)
    assert result(tmp_path / "run")["best_epoch"] == best + 1
    rates = [line["lr"] / lines[best]["lr"] for line in lines[best:]]
    assert rates == pytest.approx([1, 1, 0.1, 0.01])
    assert_scores_give_the_result(prectr, tmp_path / "run", log, tmp_path / "scores.csv")


def test_label_fraction_shortens_only_finetuning(prectr, log, tmp_path):
    more = ["finetune.label_fraction=0.25", "finetune.schedule=constant", "log.every_steps=3"]
    prectr("fit", log, "--label", "click", "--out", tmp_path, *QUICK, *more)
    assert logged(tmp_path, "pretrain")[-1]["step"] == math.ceil(1603 / 128)
    assert [line["step"] for line in logged(tmp_path, "finetune")] == [3, 4, 6, 8]
    assert len({line["lr"] for line in logged(tmp_path, "finetune")}) == 1
    assert result(tmp_path)["valid"]["rows"] == 201


def evaluate(context, run, files):
    return evaluation.evaluate(str(run), files, {}, context)


def test_evaluate(prectr, fresh_log, run, tmp_path):
    assert json.loads(prectr("evaluate", run).out)["test"] == result(run)["test"]
    prectr("predict", run, fresh_log, "--out", tmp_path / "scores.parquet")
    clicks = [int(row[0]) for row in read_csv(fresh_log)[1:]]
    auc = roc_auc_score(clicks, pq.read_table(tmp_path / "scores.parquet")["score"])
    measured = on_ranks(2, evaluate, run, [str(fresh_log)])[0]["test"]
    assert (measured["rows"], measured["auc"]) == (2003, pytest.approx(auc, abs=1e-5))


def test_predict_takes_new_rows_as_they_come(prectr, log, run, tmp_path, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    prectr("predict", run, log, "--out", tmp_path / "clean.csv")
    header, *rows = read_csv(log)
    rows = rows[:100]
    for row in rows[:25]:
        row[header.index("site")], row[header.index("price")] = "never seen", "free"
    table = [["extra", *row[:0:-1]] for row in [header, *rows]]
    path = write_csv(tmp_path / "new.tsv", table, delimiter="\t")
    printed = prectr("predict", run, path, path, "--out", tmp_path / "new.csv").err
    clean, new = read_scores(tmp_path / "clean.csv"), read_scores(tmp_path / "new.csv")
    assert len(new) == 200
    assert new[25:100] == pytest.approx(clean[25:100], abs=1e-6)
    assert (new[:25] != clean[:25]).all()
    shares = {line.split()[0]: line.split()[1] for line in printed.splitlines()}
    assert (shares["site"], shares["price"], shares["slot"]) == ("25.0%", "25.0%", "0.0%")


@pytest.mark.parametrize(
    ("ranks", "freeze", "more"),
    [
        (1, "none", []),
        (1, "embeddings", ["tables.optimizer=adamw"]),
        (2, "embeddings", ["tables.sharding=data_parallel"]),
        (2, "embeddings", ["tables.sharding=row_wise"]),
        (3, "interaction", []),
        (2, "both", []),
    ],
)
def test_frozen_parts_stay_bit_for_bit_and_the_others_train(log, tmp_path, ranks, freeze, more):
    overrides = [*QUICK, "model.name=deepfm", f"finetune.freeze={freeze}", *more]
    on_ranks(ranks, fit, {"train": log}, tmp_path, overrides)
    before, after = (reference.read_whole(tmp_path / stage) for stage in ("pretrain", "finetune"))
    backbone = [name for name in after if name.startswith("backbone.")]
    assert any("running_var" in name for name in backbone)
    assert any("first_order" in name for name in backbone)
    for name in backbone:
        part = "interaction" if ".interaction." in name else "embeddings"
        same = before[name].numpy().tobytes() == after[name].numpy().tobytes()
        assert same == (freeze in (part, "both") or name.endswith("mlp.0.bias")), name


def test_cl4ctr_after_pretraining_changes_the_weights_and_adds_none(prectr, log, run, tmp_path):
    more = ["finetune.epochs=2", "finetune.objective=cl4ctr", "finetune.scope=table"]
    prectr("finetune", "--pretrained", run, "--out", tmp_path, *more, "finetune.reuse=weights")
    plain, regularised = (reference.read_whole(folder / "finetune") for folder in (run, tmp_path))
    assert {k: v.shape for k, v in regularised.items()} == {k: v.shape for k, v in plain.items()}
    assert not torch.equal(*(own["backbone.tables.rows.f4"] for own in (plain, regularised)))


def test_a_softmax_that_cannot_fit_is_refused_with_its_size(context):
    schema = avazu_shape(4_400_000)
    config = settings(pretrain__objective="mf4uip", batch_size=65_536)
    with pytest.raises(UserError, match=r"needs 30,0\d\d\.\d GiB.* 4,400,000 features.* mfp"):
        check_suitable(config, [PRETRAIN], schema, Cluster.of(context))
    check_suitable(settings(pretrain__objective="mfp"), [PRETRAIN], schema, Cluster.of(context))


def test_a_stage_s_own_batch_size(prectr, log, tmp_path):
    prectr("fit", log, "--label", "click", "--out", tmp_path, *QUICK, "pretrain.batch_size=900")
    assert [logged(tmp_path, stage)[0]["step"] for stage in ("pretrain", "finetune")] == [2, 13]


def test_a_plateau_of_several_epochs():
    schedule, factors = LRScheduler("plateau", 100, plateau_epochs=2), []
    for since_best in (0, 1, 0, 1, 2, 3, 4):
        schedule.end_epoch(since_best)
        factors.append(schedule.factor(0))
    assert factors == pytest.approx([1, 1, 1, 1, 0.1, 0.1, 0.01])


def test_the_table_of_models(prectr, log, tmp_path, capsys, monkeypatch):
    prectr("prepare", log, "--label", "click", "--out", tmp_path / "data")
    arguments = [tmp_path / "data", tmp_path, "--models", "lr,autoint+", "pretrain.objective=none"]
    monkeypatch.setattr("sys.argv", ["models", *map(str, arguments), "finetune.epochs=1"])
    models.main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    for name, row in zip(("lr", "autoint+"), rows, strict=True):
        assert (row[0], row[2]) == (f"| `{name}`", f"{result(tmp_path / name)['test']['auc']:.4f}")
