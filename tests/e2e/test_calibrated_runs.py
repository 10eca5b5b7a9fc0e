"""A run whose scores miss the click rate is corrected, in every way of scoring, or warned of."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from support import fit as fit_on_ranks
from support import logged, on_ranks, read_scores, result

import prectr as library

pytestmark = pytest.mark.usefixtures("no_report")
BRIEF = ["pretrain.objective=none", "finetune.epochs=1", "finetune.lr=0.0005", "precision=fp32"]
BRIEF += ["model.name=dcnv2", "model.hidden=16", "model.batch_norm=false", "model.dropout=0"]


def write_log(path, rows, clicks=0.1):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"site": random.integers(5, size=rows), "ad": random.integers(60, size=rows)}
    )
    table["click"] = (random.random(rows) < clicks * (0.5 + table["site"] / 4)).astype(int)
    table.to_csv(path, index=False)
    return table


def test_scores_are_brought_to_the_click_rate_in_their_order(prectr, tmp_path):
    log, run, export = tmp_path / "log.csv", tmp_path / "run", tmp_path / "export"
    rows = write_log(log, 4000)
    assert "calibrated on valid" in prectr("fit", log, "--label", "click", "--out", run, *BRIEF).err
    before = logged(run, "finetune")[-1]
    assert before["valid_calibration"] > 1.3
    assert result(run)["valid"]["auc"] == pytest.approx(before["valid_auc"], abs=1e-4)
    scores = library.load(run).predict(rows)
    assert scores.mean() == pytest.approx(rows["click"].mean(), rel=0.05)
    assert len(np.unique(scores.round(12))) >= 0.99 * len(rows[["site", "ad"]].drop_duplicates())

    measured = json.loads(prectr("evaluate", run, log).out)["test"]
    unlearnt = ~rows.index.isin(pd.read_parquet(run / "data" / "train")["row"])
    pair = rows["click"][unlearnt], scores[unlearnt]
    assert measured["logloss"] == pytest.approx(log_loss(*pair), abs=1e-6)
    assert measured["auc"] == pytest.approx(roc_auc_score(*pair), abs=1e-4)
    prectr("export", run, "--out", export, "--onnx")
    prectr("fit", log, "--init-from", run, "--out", tmp_path / "grown", "finetune.epochs=0")
    for folder in (run, export, tmp_path / "grown"):
        prectr("predict", folder, log, "--out", tmp_path / "scores.csv")
        np.testing.assert_allclose(read_scores(tmp_path / "scores.csv"), scores, atol=1e-6)
    inputs = library.load_encoder(export).encode(rows)
    (found,) = onnxruntime.InferenceSession(export / "model.onnx").run(["score"], inputs)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, scores, atol=1e-5)

    on_two = on_ranks(2, fit_on_ranks, {"train": log}, tmp_path / "two", BRIEF)[0]
    assert on_two["test"] == pytest.approx(result(run)["test"], rel=1e-2)


def test_with_too_few_validation_rows_a_poor_model_is_handed_over_with_a_warning(prectr, tmp_path):
    log, run = tmp_path / "log.csv", tmp_path / "run"
    rows = write_log(log, 600)
    for _ in range(2):  # The finished run says so again.
        printed = prectr("fit", log, "--label", "click", "--out", run, *BRIEF).err
        assert "calibrated" not in printed
        assert "Warning: On the valid rows, the model is no better than a constant" in printed
        assert "has a mean score of 0." in printed
    assert library.load(run).predict(rows).mean() > 0.2
