"""A run's report and grouped AUC, against figures worked out from its raw rows and scores."""

import base64
import json
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import QUICK, fit, on_ranks, read_scores, result
from support.ranking import ranking_metrics

from prectr.modules.pretraining.rfd import _rates
from prectr.pipeline.metrics import gauc as grouping
from prectr.pipeline.metrics import score_sample as sample
from prectr.pipeline.metrics.score_sample import ScoreSample


def scored(prectr, run, log, tmp_path):
    """The test rows, with their scores and each cell's count in the training rows."""
    prectr("predict", run, log, "--out", tmp_path / "scores.csv")
    rows = pd.read_csv(log, dtype=str).assign(score=read_scores(tmp_path / "scores.csv"))
    train, test = (pq.read_table(run / "data" / own).to_pandas() for own in ("train", "test"))
    keys = [key for key in test if key.startswith("f")]
    counts = {
        key: test[key].map(train[key].value_counts()).where(test[key] != 1, 0) for key in keys
    }
    rarity = pd.DataFrame(counts).fillna(0).min(axis=1).to_numpy()
    rows["click"] = rows["click"] == "1"
    return rows.iloc[test["row"]].assign(rarity=rarity), rows.iloc[train["row"]]


def test_the_figures_of_a_report(prectr, run, log, tmp_path):
    report = json.loads((run / "report.json").read_text())
    test, _ = scored(prectr, run, log, tmp_path)
    assert report["result"] == result(run)
    tenths = test.groupby(pd.qcut(test["score"], 10))[["score", "click"]].mean().to_numpy()
    found = [[own["predicted"], own["observed"]] for own in report["calibration"]]
    np.testing.assert_allclose(found, tenths, atol=1e-6)
    assert report["rarity"]
    for own in report["rarity"]:
        rows = test[test["rarity"].between(own["from"], own["to"])]
        assert own["rows"] == len(rows)
        assert own["auc"] == pytest.approx(roc_auc_score(rows["click"], rows["score"]))
    assert [epoch for epoch, _ in report["curves"]["finetune"]["valid_auc"]] == [1, 2]
    assert "user" in [own["field"] for own in report["detection"]]


def test_detection_rates_leave_padding_out():
    flagged, replaced = torch.tensor([[1, 0], [0, 1], [1, 1]]) > 0, torch.eye(3, 2).flip(0) > 0
    rates = _rates(flagged, replaced, torch.tensor([[True], [True], [False]]))
    assert rates["detected"].tolist() == [[0, 1], [0, 1]]
    assert rates["false_alarms"].tolist() == [[1, 0], [2, 1]]


def test_the_page_stands_alone_and_text_stays_text(prectr, log, tmp_path):
    name, out = "<b>$\\x$ 用户\x01", tmp_path / "<i>run"
    pd.read_csv(log).rename(columns={"user": name}).to_csv(tmp_path / "log.csv", index=False)
    flags = ["--label", "click", "--out", out, f"metrics.group_by={name}"]
    prectr("fit", tmp_path / "log.csv", *flags, *QUICK)
    page = (out / "report.html").read_text()
    assert not re.search("<b>|<i>|<script|href=", page)
    images = re.findall(r'src="(.*?)"', page)
    assert len(images) == 9
    texts = []
    for image in images:
        svg = base64.b64decode(image.removeprefix("data:image/svg+xml;base64,"), validate=True)
        texts += ElementTree.fromstring(svg).itertext()
    assert name.replace("\x01", " ") in texts


def check_grouped(found, rows, column, k=10):
    for name, value in ranking_metrics(rows, column, k).items():
        assert found[name] == pytest.approx(value), name
    groups = [own for _, own in rows.groupby(column) if own["click"].nunique() == 2]
    aucs = [roc_auc_score(own["click"], own["score"]) for own in groups]
    sizes = list(map(len, groups))
    assert found["grouped_rows"] == sum(sizes)
    assert found["grouped_auc"] == pytest.approx(np.average(aucs, weights=sizes))


def test_groups_of_a_dropped_column_and_of_unknown_values(prectr, refused, log, tmp_path):
    rows, run, path = pd.read_csv(log, dtype=str), tmp_path / "run", tmp_path / "log.csv"
    rows = rows.assign(at=rows.index, visit=[f"v{n // 20}" for n in rows.index])
    rows["page"] = [f"p{n // 9}" if n % 7 else None for n in rows.index]
    rows.to_csv(path, index=False)
    settings = *QUICK, "pretrain.objective=none", "data.drop=page,at", "data.split_by=at"
    command = "fit", path, "--label", "click", "--out", run, *settings
    assert "Cannot group by" in refused(*command, "metrics.group_by=pages")
    prectr(*command, "metrics.group_by=Page")
    test, _ = scored(prectr, run, path, tmp_path)
    check_grouped(result(run)["test"], test, "page")
    found = json.loads(prectr("evaluate", run, "--group-by", "visit", "--top-k", 3).out)
    check_grouped(found["test"], test, "visit", k=3)
    test.assign(other=test["page"].shift(4)).to_csv(path, index=False)
    found = json.loads(prectr("evaluate", run, path, "--group-by", "other").out)
    check_grouped(found["test"], test.assign(other=test["page"].shift(4)), "other")
    assert "raw files that have it" in refused("evaluate", run, "--group-by", "other")


def fit_in_small_parts(context, *arguments):
    grouping._SEND_ROWS, sample.SAMPLE_ROWS = 100, 50
    return fit(context, *arguments)


def test_grouped_auc_and_the_sample_on_three_ranks(prectr, log, tmp_path):
    run = tmp_path / "run"
    settings = [*QUICK, "pretrain.objective=none", "metrics.group_by=USER"]
    on_ranks(3, fit_in_small_parts, {"train": log}, run, settings)
    test, _ = scored(prectr, run, log, tmp_path)
    alone = json.loads(prectr("evaluate", run, "--group-by", "user").out)
    for found in (result(run)["test"], alone["test"]):
        check_grouped(found, test, "user")
    kept = ScoreSample.load(str(run / "test-sample.parquet"))
    assert 45 <= len(kept.number) <= 55
    expected = test["score"].to_numpy()[kept.number]
    np.testing.assert_allclose(1 / (1 + np.exp(-kept.logit)), expected, atol=1e-5)
