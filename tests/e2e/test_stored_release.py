"""What version 0.1.0 stored, beside what it computed from that. Never rewrite these folders.

All were made from `stored/1/clicks.csv`, and lack only `tensorboard/` and `report.html`. A study's
runs name their data by an absolute path, which here is cut to `study/data`.
"""

import json
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, read_scores, result, torchx

import prectr as library

STUDY = [
    *("clicks.csv", "--label", "click", "--out", "study", "data.columns.tags=bag"),
    *("data.split_seed=1", "batch_size=64", "precision=fp32", "model.name=dnn", "model.hidden=4"),
    *("model.embedding_dim=4", "model.dropout=0", "model.batch_norm=false", "pretrain.epochs=1"),
    *("pretrain.head_dim=2", "finetune.epochs=1", "search.finetune.lr=0.003,0.03"),
]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Return a function that copies a stored folder, and works beside it or inside it."""

    def copy(name, inside=True):
        stored = ROOT / "tests" / "stored" / "1"
        folder = shutil.copytree(stored / name, tmp_path / name)
        monkeypatch.chdir(folder if inside else tmp_path)
        shutil.copy(stored / "clicks.csv", ".")

    return copy


def leaves(value, path=()):
    """Return every value of a JSON document that is no container, by its path."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: leaf for key, item in items for k, leaf in leaves(item, (*path, key)).items()}


def assert_contains(document, expected, tolerance):
    """A later version may add keys, but must keep each value of the expected document."""
    found, expected = leaves(document), leaves(expected)
    kept = {path: found[path] for path in expected if path in found}
    assert kept == pytest.approx(expected, abs=tolerance)


def read_json(path):
    return json.loads(Path(path).read_text())


def losses(folder):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {(line["stage"], line["step"]): line["loss"] for line in lines}


def assert_scores(prectr, folder, expected, *flags, tolerance=1e-6):
    prectr("predict", folder, "clicks.csv", "--out", "again.csv", *flags)
    np.testing.assert_allclose(read_scores("again.csv"), read_scores(expected), atol=tolerance)


def resume(prectr, ranks):
    """Finish the stored run, and return its progress messages."""
    arguments = "clicks.csv", "--config", "run/settings.toml", "--out", "run"
    if ranks == 1:
        return prectr("fit", *arguments).err
    done = torchx("prectr.fit", *arguments, j=f"1x{ranks}")
    assert done.returncode == 0, done.stderr
    return done.stderr


def assert_ends_as_unbroken(prectr, tolerance):
    assert losses("run") == pytest.approx(losses("unbroken"), abs=1e-5)
    resumed, unbroken = result(Path("run")), result(Path("unbroken"))
    assert resumed["best_epoch"] == unbroken["best_epoch"]
    for split in ("valid", "test"):
        assert resumed[split]["logloss"] == pytest.approx(unbroken[split]["logloss"], abs=tolerance)
    assert_scores(prectr, "run", "unbroken/scores.csv", tolerance=tolerance)


@pytest.mark.parametrize("ranks", [1, 2])
def test_pretraining_that_two_ranks_saved_resumes_to_the_unbroken_result(prectr, enter, ranks):
    enter("two-ranks")
    assert "resuming from step 4" in resume(prectr, ranks)
    assert_ends_as_unbroken(prectr, tolerance=1e-5)


def test_a_checkpoint_of_adamw_tables_resumes_to_the_unbroken_result(prectr, enter):
    enter("adamw")
    assert "resuming from step 8" in resume(prectr, ranks=2)
    # A bias before batch norm has only rounding errors for a gradient, which Adam scales up to
    # whole steps. They differ between processors, and show in evaluation but not in the losses.
    assert_ends_as_unbroken(prectr, tolerance=5e-3)


@pytest.mark.parametrize("model", ["dcn", "dcnv2", "dlrm", "xdeepfm"])
def test_a_run_scores_and_evaluates_as_it_did(prectr, enter, model):
    enter(model)
    assert_scores(prectr, "run", "scores.csv")
    prectr("export", "run", "--out", "export")
    assert_scores(prectr, "export", "scores.csv")
    scores = library.load("run").predict(pd.read_csv("clicks.csv"))
    np.testing.assert_allclose(scores, read_scores("scores.csv"), atol=1e-6)
    stored = {split: result(Path("run"))[split] for split in ("valid", "test")}
    assert_contains(json.loads(prectr("evaluate", "run").out), stored, tolerance=1e-5)


@pytest.mark.parametrize("model", ["dcn", "dlrm"])
def test_an_update_starts_from_a_run_s_weights_and_optimizer(prectr, enter, model):
    enter(model)
    stored = read_json("run/run.json")["settings"]
    rates = [f"{key}={stored[key]}" for key in ("finetune.lr", "finetune.table_lr")]
    prectr(
        "fit",
        "clicks.csv",
        "--init-from",
        "run",
        "--out",
        "updated",
        *rates,
        "finetune.refit=false",
    )
    assert losses("updated") == pytest.approx(losses("update"), abs=1e-5)


@pytest.fixture
def custom(enter, monkeypatch):
    enter("custom")
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield
    sys.modules.pop("gated_net", None)


def test_a_user_s_class_scores_as_it_did(prectr, refused, custom):
    assert "gated_net:GatedNet" in refused("predict", "export", "clicks.csv", "--out", "again.csv")
    assert "gated_net" not in sys.modules
    assert_scores(prectr, "export", "scores.csv", "--allow-import")
    assert_scores(prectr, "run", "scores.csv")


def test_a_user_s_pretrained_backbone_finetunes_as_it_did(prectr, custom):
    prectr(
        "finetune",
        "--pretrained",
        "run",
        "--out",
        "again",
        "--config",
        "run/settings.toml",
        "finetune.reuse=weights",
    )
    expected = {key: loss for key, loss in losses("run").items() if key[0] == "finetune"}
    assert losses("again") == pytest.approx(expected, abs=1e-5)


def test_a_study_resumes_to_the_same_figures_without_training(prectr, enter):
    enter("study", inside=False)

    def trained():
        files = (*Path("study").rglob("metrics.jsonl"), *Path("study").rglob("*.safetensors"))
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}

    before, best = trained(), tomllib.loads(Path("study/best.toml").read_text())
    expected = {name: read_json(f"study/{name}") for name in ("trials.json", "report.json")}
    for name in (*expected, "best.toml"):
        Path("study", name).unlink()
    printed = prectr("tune", *STUDY).err
    printed += prectr("compare", *STUDY, "--objectives", "rfd", "--seeds", 2, "--trials", 2).err
    assert "  step " not in printed
    assert trained() == before
    assert tomllib.loads(Path("study/best.toml").read_text()) == best
    for name, figures in expected.items():
        assert_contains(read_json(f"study/{name}"), figures, tolerance=1e-9)


def test_a_study_takes_a_further_seed_and_trains_only_that(prectr, enter):
    enter("study", inside=False)
    (before,) = read_json("study/report.json")["groups"]
    printed = prectr("compare", *STUDY, "--objectives", "rfd", "--seeds", 3, "--trials", 2).err
    assert (printed.count("pretrain: rfd on"), printed.count("finetune: click on")) == (1, 2)
    (after,) = read_json("study/report.json")["groups"]
    for old, new in zip(before["arms"], after["arms"], strict=True):
        assert new["runs"][:2] == old["runs"]
        assert new["test_logloss"]["seeds"][:2] == old["test_logloss"]["seeds"]
