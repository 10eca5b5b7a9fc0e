"""Sample weights and down-sampled negatives, from the raw file to every way of scoring."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import logit
from sklearn.metrics import roc_auc_score
from support import fit, logged, on_ranks, read_scores, result
from support.ranking import ranking_metrics
from support.traffic import BRIEF, down_sampled, metrics_of, saved, split_of, traffic

import prectr as library
from prectr.pipeline.checkpoint.manifests import Weights

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def fitted(prectr, tmp_path):
    def run(name, rows, *settings):
        data, out = saved(rows, tmp_path / f"{name}.csv"), tmp_path / name
        printed = prectr("fit", data, "--label", "click", "--out", out, *settings)
        return out, printed.err

    return run


def uncalibrated(run, logits):
    line = Weights.load(str(run / "finetune")).calibration
    return (logits - line.intercept) / line.slope if line else logits


def clicks(rows, *columns, **options):
    return traffic(rows, **options)[["user", "item", "click", *columns]]


def test_weights_are_in_the_loss_and_every_metric_but_are_no_input(prectr, fitted, tmp_path):
    rows = clicks(4000, "w")
    rows.loc[(rows["user"] == "u0") & (rows["click"] == 1), "w"] *= 30
    run, _ = fitted("run", rows, *BRIEF, "data.weight=w", "metrics.group_by=user")
    model, test = library.load(run), split_of(rows, run, "test")
    assert model.columns == ["user", "item"]
    test = test.assign(score=model.predict(test[["user", "item"]]))
    assert test["score"][test["user"] == "u0"].mean() > 0.6 > test["score"].mean()
    groups = [group for _, group in test.groupby("user") if group.query("w > 0").click.std() > 0]
    aucs = [roc_auc_score(g["click"], g["score"], sample_weight=g["w"]) for g in groups]
    expected = metrics_of(test["click"], test["score"], test["w"]) | {
        "grouped_auc": np.average(aucs, weights=[group["w"].sum() for group in groups]),
        "grouped_rows": sum(map(len, groups)),
        **ranking_metrics(test.query("w > 0"), "user"),
    }
    assert result(run)["test"] == pytest.approx(expected, abs=1e-5)
    bare = prectr("evaluate", run, saved(test.drop(columns="w"), tmp_path / "bare.csv"))
    assert 'no column "w"' in bare.err
    found = json.loads(bare.out)["test"]["logloss"]
    assert found == pytest.approx(metrics_of(test["click"], test["score"])["logloss"], abs=1e-5)


def test_the_loss_depends_on_neither_the_ranks_nor_the_scale_of_the_weights(tmp_path):
    rows, losses = traffic(1001), []
    settings = [*BRIEF, "model.batch_norm=false", "model.dropout=0", "log.every_steps=1"]
    settings += ["data.label=click,like,buy", "data.weight=w", "data.negative_rate=0.5"]
    for ranks, scale in ((1, 1), (3, 1e-40)):
        data, run = saved(rows.assign(w=rows["w"] * scale), tmp_path / "log"), tmp_path / f"{ranks}"
        on_ranks(ranks, fit, {"train": data}, run, settings)
        labels = result(run)["test"]["labels"].values()
        losses.append([line["loss"] for line in logged(run, "finetune")])
        losses[-1] += [value for metrics in labels for value in metrics.values()]
    assert len(losses[0]) == 8 + 15
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("-0.5", "is negative"),
        ("inf", "is not finite"),
        ("heavy", "cannot be read"),
        ("", "is empty"),
        ("1e200", "is too large"),
    ],
)
def test_a_bad_weight_is_refused_with_its_place(refused, tmp_path, cell, cause):
    rows = clicks(100, "w").astype(str)
    rows.loc[3, ["click", "w"]] = ""  # A row without a label needs no weight.
    rows.loc[41, "w"] = cell
    data = saved(rows, tmp_path / "log.csv")
    reason = refused("prepare", data, "--label", "click", "data.weight=w", "--out", tmp_path / "o")
    assert f'{data}, row 42: the weight column "w"' in reason
    assert cause in reason


def test_weights_that_cannot_be_meant_are_named(prectr, refused, tmp_path):
    rows = clicks(200, "w").assign(
        of_clicks=lambda t: t["click"], undone=lambda t: 10 - 9 * t.click
    )
    command = "prepare", saved(rows, tmp_path / "log.csv"), "--label", "click"
    command += "--out", tmp_path / "out"
    assert 'no weight column "wieght"' in refused(*command, "data.weight=wieght")
    assert "both a label and the weight" in refused(*command, "data.weight=Click")
    assert "no negative row" in refused(*command, "data.weight=of_clicks")
    assert "data.negative_rate" in refused(*command, "data.negative_rate=0")
    assert "correct scores twice" in refused(
        *command, "data.weight=undone", "data.negative_rate=0.1"
    )


def test_the_negative_rate_corrects_every_score(prectr, refused, fitted, tmp_path):
    rows, later = down_sampled(clicks(30_000, base=-3.3), 0.1), clicks(20_000, seed=5, base=-3.3)
    run, printed = fitted("run", rows, *BRIEF, "data.negative_rate=0.1")
    plain, _ = fitted("plain", rows, *BRIEF)
    assert "Do not rely" not in printed
    model, data = library.load(run), saved(later, tmp_path / "later.csv")
    scores = model.predict(later)
    shift = uncalibrated(run, logit(scores) - np.log(0.1))
    shift -= uncalibrated(plain, logit(library.load(plain).predict(later)))
    np.testing.assert_allclose(shift, 0, atol=1e-5)
    measured = json.loads(prectr("evaluate", run, data).out)["test"]
    assert measured == pytest.approx(metrics_of(later["click"], scores), abs=1e-3)
    assert measured["calibration"] == pytest.approx(1, abs=0.1)

    test = split_of(rows, run, "test")
    expected = metrics_of(test["click"], model.predict(test), 10 - 9 * test["click"])
    assert result(run)["test"] == pytest.approx(expected, abs=1e-3)
    again = prectr("evaluate", run, saved(test, tmp_path / "test.csv"), "data.negative_rate=0.1")
    assert json.loads(again.out)["test"] == pytest.approx(expected, abs=1e-3)

    export = tmp_path / "export"
    prectr("export", run, "--out", export, "--int8", "--onnx")
    prectr("predict", export, data, "--out", tmp_path / "scores.csv")
    np.testing.assert_allclose(read_scores(tmp_path / "scores.csv"), scores, rtol=0.05)
    session = onnxruntime.InferenceSession(export / "model.onnx")
    (found,) = session.run(["score"], library.load_encoder(export).encode(later))
    np.testing.assert_allclose(found, scores, rtol=0.05)

    less = down_sampled(later[:1500], 0.4)
    settings = "--init-from", run, "finetune.epochs=0", "data.negative_rate=0.4"
    updated, _ = fitted("updated", less, *settings)
    np.testing.assert_allclose(library.load(updated).predict(later), scores, rtol=1e-4)
    command = "fit", data, "--init-from", run, "--label", "other", "--out", tmp_path / "other"
    assert "new first label's rate" in refused(*command)


def test_files_of_whole_traffic_beside_down_sampled_training_rows(fitted, tmp_path):
    rows, whole = down_sampled(clicks(20_000, base=-3), 0.1), clicks(10_000, seed=5, base=-3)
    valid = saved(whole, tmp_path / "valid.csv")
    test = saved(down_sampled(whole, 0.1), tmp_path / "test.csv")
    files = "--valid", valid, "--test", test
    run, printed = fitted("run", rows, *files, *BRIEF, "data.negative_rate=0.1")
    assert printed.count("taken for whole traffic") == 1
    expected = metrics_of(whole["click"], library.load(run).predict(pd.read_csv(valid)))
    assert result(run)["valid"] == pytest.approx(expected, abs=1e-3)
    for split in ("valid", "test"):
        assert result(run)[split]["calibration"] == pytest.approx(1, abs=0.15)
