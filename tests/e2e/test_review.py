"""Slices, periods, importance and `evaluate --against`, against pandas on raw rows and scores."""

import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from scipy.special import expit, logit
from sklearn.metrics import log_loss, roc_auc_score
from support import SMALL, on_ranks, read_scores, result

from prectr.launch.cli import main
from prectr.pipeline.jobs.evaluate import evaluate
from prectr.pipeline.metrics import score_sample
from prectr.pipeline.metrics.paired import auc_gain

SETTINGS = [*SMALL, "pretrain.objective=none", "finetune.epochs=3", "data.weight=w"]
SETTINGS += [
    "data.drop=region",
    "metrics.slice_by=region",
    "data.columns.tags=bag",
    "data.split_by=",
]


@pytest.fixture(scope="module")
def review_log(tmp_path_factory):
    random, count = np.random.default_rng(0), 6000
    rows = pd.DataFrame(
        {
            "site": random.choice([*"abcdefghijklmn", "<b>", None], count),
            "price": random.random(count).round(3) * 100,
            "tags": ["|".join(random.choice([*"xyz"], 2, replace=False)) for _ in range(count)],
            "noise": random.choice([*"pq"], count),
            "region": random.choice(["north", "south"], count),
            "at": pd.Timestamp("2024-03-01") + pd.to_timedelta(random.integers(0, 96, count), "h"),
            "w": random.integers(0, 4, count),
        }
    )
    rows["content"] = list(random.normal(size=(count, 2)).astype(np.float32))
    odds = (rows["price"] - 50) / 20 + 3 * (rows["region"] == "north") - 2
    rows["click"] = random.random(count) < expit(odds + 1.5 * np.stack(rows["content"])[:, 1])
    path = tmp_path_factory.mktemp("review") / "log.parquet"
    rows.to_parquet(path)
    return path


def trained(log, name, *settings):
    out = log.parent / name
    assert main(["fit", str(log), "--label", "click", "--out", str(out), *SETTINGS, *settings]) == 0
    return out


@pytest.fixture(scope="module")
def new(review_log):
    return trained(review_log, "new")


@pytest.fixture(scope="module")
def old(review_log):
    return trained(review_log, "old", "data.drop=region,price", "metrics.importance_rows=0")


def with_scores(prectr, run, rows, tmp_path):
    rows.to_parquet(tmp_path / "rows.parquet")
    prectr("predict", run, tmp_path / "rows.parquet", "--out", tmp_path / "scores.csv")
    return rows.assign(score=read_scores(tmp_path / "scores.csv"))


def held_out(run, log):
    return pd.read_parquet(log).iloc[pq.read_table(run / "data" / "test")["row"].to_numpy()]


def auc_of(rows):
    return roc_auc_score(rows["click"], rows["score"], sample_weight=rows["w"])


def loss_of(rows):
    return log_loss(rows["click"], rows["score"], sample_weight=rows["w"])


def check(found, rows):
    assert (found["rows"], found["positives"]) == (len(rows), rows["click"].sum())
    ratio = (rows["w"] @ rows["score"]) / (rows["w"] @ rows["click"])
    assert found["calibration"] == pytest.approx(ratio, abs=1e-4)
    has_auc = rows.loc[rows["w"] > 0, "click"].value_counts().reindex([False, True]).min() >= 10
    assert found["auc"] == (pytest.approx(auc_of(rows), abs=1e-4) if has_auc else None)


def test_slices_and_periods_of_a_report(prectr, new, review_log, tmp_path):
    report = json.loads((new / "report.json").read_text())
    rows = with_scores(prectr, new, held_out(new, review_log), tmp_path)
    slices = {name: {s["slice"]: s for s in parts} for name, parts in report["slices"].items()}
    sites = slices["site"]
    check(sites.pop("(empty)"), rows[rows["site"].isna()])
    check(sites.pop("(all others)"), rows[rows["site"].notna() & ~rows["site"].isin(sites)])
    assert [s["rows"] for s in sites.values()] == rows["site"].value_counts()[:10].tolist()
    for column, values in (("site", sites), ("region", ("north", "south")), ("tags", "xyz")):
        for value in values:
            holds = (
                rows[column]
                .str.split("|")
                .map(lambda cell, v=value: isinstance(cell, list) and v in cell)
            )
            check(slices[column][value], rows[holds])
    assert len(slices["price"]) == 10
    for name, found in slices["price"].items():
        low, high = map(float, name[1:-1].split(", "))
        check(found, rows[rows["price"].round(3).between(low, high, "left")])
    days = rows.groupby(rows["at"].dt.strftime("%Y-%m-%d"))
    assert [period["slice"] for period in report["over_time"]["periods"]] == list(days.groups)
    for period, (_, day) in zip(report["over_time"]["periods"], days, strict=True):
        check(period, day)
    # The model never saw the region, on which the click depends.
    assert (
        slices["region"]["north"]["deviations"] < -4 < 4 < slices["region"]["south"]["deviations"]
    )
    page = (new / "report.html").read_text()
    assert "<td>region</td><td>north</td>" in page
    assert "<b>" not in page


def test_importance_agrees_with_shuffling_a_raw_column(prectr, new, old, review_log, tmp_path):
    found = {f["field"]: f for f in json.loads((new / "report.json").read_text())["importance"]}
    assert set(list(found)[:2]) == {"price", "content"}
    rows = with_scores(prectr, new, held_out(new, review_log), tmp_path)
    for column in ("price", "content", "tags"):
        again = pd.concat([rows] * 5)
        again[column] = again[column].sample(frac=1, random_state=0).to_numpy()
        again = with_scores(prectr, new, again, tmp_path)
        rise, drop = found[column]["logloss_rise"], found[column]["auc_drop"]
        assert abs(loss_of(again) - loss_of(rows) - rise["mean"]) < rise["high"] - rise["low"]
        assert abs(auc_of(rows) - auc_of(again) - drop["mean"]) < drop["high"] - drop["low"]
    assert json.loads((old / "report.json").read_text())["importance"] == []


def test_two_runs_side_by_side(prectr, new, old, review_log, tmp_path, monkeypatch):
    printed = prectr("evaluate", new, "--against", old)
    for split, found in json.loads(printed.out).items():
        assert found["against"] == pytest.approx(result(old)[split])
        assert found["auc_gain"]["mean"] == pytest.approx(found["auc"] - found["against"]["auc"])
        assert found["auc_gain"]["verdict"] == found["logloss_gain"]["verdict"] == "gain"
    assert "95% interval" in printed.err

    monkeypatch.setattr(score_sample, "SAMPLE_ROWS", 1500)
    flags = "--slice-by", "noise,region", "--time", "at", "--importance-rows", "100"
    fresh = pd.read_parquet(review_log)
    fresh.assign(at=fresh["at"] + pd.Timedelta(days=7)).to_parquet(file := tmp_path / "new.parquet")
    found = json.loads(prectr("evaluate", old, file, "--against", new, *flags).out)["test"]
    ours, theirs = (with_scores(prectr, r, pd.read_parquet(file), tmp_path) for r in (old, new))
    assert found["logloss_gain"]["mean"] == pytest.approx(loss_of(theirs) - loss_of(ours), abs=1e-5)
    columns = logit(ours["score"]), logit(theirs["score"]), ours["click"], ours["w"] / 1
    whole, gain = auc_gain(*(column.to_numpy() for column in columns)), found["auc_gain"]
    assert gain["mean"] == pytest.approx(auc_of(ours) - auc_of(theirs), abs=1e-5)
    assert gain["high"] - gain["low"] == pytest.approx(whole.high - whole.low, rel=0.1)
    assert list(found["slices"]) == ["noise", "region"]
    north = score_sample.is_sampled(ours.index, 1500 / 6000) & (ours["region"] == "north")
    (part,) = (part for part in found["slices"]["region"] if part["slice"] == "north")
    check(part, ours[north])
    check(part["against"], theirs[north])
    assert part["auc_gain"]["verdict"] == "loss"
    assert len(found["over_time"]["periods"]) == 4
    assert {field["rows"] for field in found["importance"]} == {100}


def test_what_cannot_be_reviewed_is_refused(refused, new, run, review_log, tmp_path):
    assert "different test rows" in refused("evaluate", new, "--against", run)
    assert "not a run folder" in refused("evaluate", new, "--against", tmp_path)
    assert "Cannot slice by" in refused("evaluate", new, "--slice-by", "sites")
    assert "Cannot order" in refused("evaluate", new, review_log, "--time", "when")
    command = "fit", review_log, "--label", "click", "--out", tmp_path / "run", *SETTINGS
    assert "Cannot order" in refused(*command, "metrics.time=when")


def review_of(context, run):
    asked = {"metrics.importance_rows": 333, "metrics.slice_by": "site"}
    return evaluate(str(run), [], asked, context)["test"]


def test_two_ranks_give_the_same_review(new, context):
    alone, (shared, _) = review_of(context, new), on_ranks(2, review_of, new)
    rises = [
        {f["field"]: f["logloss_rise"]["mean"] for f in r["importance"]} for r in (alone, shared)
    ]
    assert rises[1] == pytest.approx(rises[0], abs=1e-5)
    rates = [{s["slice"]: s["predicted"] for s in r["slices"]["site"]} for r in (alone, shared)]
    assert rates[1] == pytest.approx(rates[0], abs=1e-5)
