"""What earlier versions stored, from synthetic rows. Never rewrite a folder in stored/: add one."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from support import QUICK, ROOT, read_scores, result

import prectr as library


@pytest.fixture(params=sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(request.param, tmp_path / "stored"))
    return folder


def test_a_run_and_its_exports_score_as_they_did(prectr, stored):
    expected = read_scores("scores.csv")
    for folder, tolerance in (("run", 1e-6), ("export", 1e-6), ("export-int8", 1e-3)):
        prectr("predict", folder, "clicks.csv", "--out", "again.csv")
        np.testing.assert_allclose(read_scores("again.csv"), expected, atol=tolerance)
    inputs = library.load_encoder("export").encode(pd.read_csv("clicks.csv"))
    (scores,) = onnxruntime.InferenceSession("export/model.onnx").run(["score"], inputs)
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_a_checkpoint_resumes_to_the_same_result(prectr, stored):
    command = "fit", "clicks.csv", "--config", "unfinished/settings.toml", "--out", "unfinished"
    assert "resuming from step 4" in prectr(*command).err
    resumed, unbroken = (result(stored / own)["test"] for own in ("unfinished", "run"))
    assert resumed["logloss"] == pytest.approx(unbroken["logloss"], abs=1e-4)
    prectr("predict", "unfinished", "clicks.csv", "--out", "again.csv")
    np.testing.assert_allclose(read_scores("again.csv"), read_scores("scores.csv"), atol=1e-3)


def test_prepared_data_trains_and_a_run_is_updated(prectr, stored):
    has_record = (stored / "later.csv").exists()
    printed = prectr("fit", "run/data", "--out", "new", *QUICK).err
    assert f"rfd on {1600 if has_record else 332:,} rows" in printed
    if has_record:  # From version 3 on, a run knows its rows, and learns none of them twice.
        printed = prectr("fit", "clicks.csv", "later.csv", "--init-from", "run", "--out", "day").err
        assert "2,000 of the 2,600 rows are among the model's training rows" in printed
        return
    printed = prectr("fit", "clicks.csv", "--init-from", "run", "--out", "updated").err
    assert f"{result(stored / 'run')['valid']['auc']:.4f} before the first step" in printed


def test_a_run_with_every_kind_of_field_and_two_labels_scores_as_it_did(prectr, tmp_path):
    stored = ROOT / "tests" / "stored" / "2" / "ranking"
    rows, expected = stored / "history" / "log.parquet", pd.read_csv(stored / "scores.csv")
    for folder in ("run", "export"):
        prectr("predict", stored / folder, rows, "--out", tmp_path / "again.csv")
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "again.csv"), expected, atol=1e-6)
    inputs = library.load_encoder(stored / "export").encode(pd.read_parquet(rows))
    session = onnxruntime.InferenceSession(stored / "export" / "model.onnx")
    np.testing.assert_allclose(
        session.run(["score_buy"], inputs)[0], expected["score_buy"], atol=1e-5
    )
    measured = json.loads(prectr("evaluate", stored / "run").out)["test"]
    assert measured["logloss"] == pytest.approx(result(stored / "run")["test"]["logloss"], abs=1e-5)


def test_a_run_from_an_event_log_scores_as_it_did_and_hands_on_its_events(prectr, tmp_path):
    stored = ROOT / "tests" / "stored" / "3" / "events"
    run, log, again = stored / "run", stored / "log.parquet", tmp_path / "again.csv"
    prectr("predict", run, log, "--events", log, "--out", again)
    np.testing.assert_allclose(read_scores(again), read_scores(stored / "scores.csv"), atol=1e-6)
    measured = json.loads(prectr("evaluate", run).out)["test"]
    assert measured["logloss"] == pytest.approx(result(run)["test"]["logloss"], abs=1e-5)
    later = pd.read_parquet(log).eval("ts = ts + 1000000").query("user != 'u0'")
    later.to_parquet(day := tmp_path / "later.parquet")
    prectr("fit", day, "--init-from", run, "--out", tmp_path / "day")
    assert "u0" in set(pd.read_parquet(tmp_path / "day/encoder/events.parquet")["user"])


def test_a_blend_scores_as_it_did_and_is_updated(prectr, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/3/reuse", tmp_path / "stored"))
    prectr("fit", "later.csv", "--init-from", "run", "--out", "same", "finetune.epochs=0")
    for folder in ("run", "export", "same"):
        prectr("predict", folder, "later.csv", "--out", "again.csv")
        np.testing.assert_allclose(read_scores("again.csv"), read_scores("scores.csv"), atol=1e-6)
    measured = json.loads(prectr("evaluate", "run").out)["test"]
    assert measured == pytest.approx(result(Path("run"))["test"], abs=1e-5)
