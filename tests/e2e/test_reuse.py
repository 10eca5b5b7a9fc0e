"""A model of one label, or of none, is reused for a task with few labels."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV
from support import ROOT, events, logged, on_ranks, result

import prectr as package
from prectr.launch.cli import main
from prectr.pipeline.config.loading import read_settings
from prectr.pipeline.jobs import blending, train
from prectr.pipeline.serving.server.candidates import Candidates
from prectr.pipeline.serving.server.metrics import ModelCounts
from prectr.pipeline.serving.server.served_model import ServedModel
from prectr.pipeline.serving.server.snapshot import take_snapshot

pytestmark = pytest.mark.usefixtures("no_report")

PLAIN = ["precision=fp32", "metrics.importance_rows=0"]
USERS, ITEMS = 150, 200
USER, ITEM = (np.random.default_rng(size).normal(size=size) for size in (USERS, ITEMS))


def rows_of(count, seed):
    """Both labels follow the user and the item. Only `buy` follows `promo` and `price` too."""
    random = np.random.default_rng(seed)
    users, items = random.integers(USERS, size=count), random.integers(ITEMS, size=count)
    promo, price = random.integers(2, size=count), random.uniform(0, 50, count).round(2)
    appeal = USER[users] + ITEM[items]
    logits = {
        "click": appeal - 1,
        "buy": appeal - 2 + 1.5 * promo - price / 50,
        "noise": 0 * appeal,
    }
    return pd.DataFrame(
        {
            "user": [f"user-{n}" for n in users],
            "item": [f"item-{n}" for n in items],
            "site": [f"site-{n}" for n in random.integers(300, size=count)],
            "tags": [f"t{a}|t{b}" for a, b in random.integers(6, size=(count, 2))],
            "size": random.integers(1, 9, size=count),
            "promo": np.array(["no promo", "promo"])[promo],
            "price": price,
        }
        | {name: (random.random(count) < expit(of)).astype(int) for name, of in logits.items()}
    )


def saved(rows, path):
    rows.to_parquet(path)
    return path


def run_of(*arguments):
    assert main([*map(str, arguments), *PLAIN]) == 0
    return Path(arguments[arguments.index("--out") + 1])


def served_model(run, folder):
    snapshot = take_snapshot(str(run), str(folder / "snapshot"), False)
    ModelCounts.create(snapshot, 1)
    return ServedModel(snapshot, 0)


def scores(run, rows):
    return package.load(run, allow_skew=True).predict(rows)


OF_SOURCE, OF_TASK = ["user", "item", "site", "tags", "size"], ["user", "item", "tags", "size"]
OF_TASK += ["promo", "price", "buy"]
LARGE, SMALL, FRESH = rows_of(15_000, 0), rows_of(1000, 1)[OF_TASK], rows_of(6000, 2)[OF_TASK]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reuse")
    saved(LARGE[[*OF_SOURCE, "click", "noise"]], folder / "large.parquet")
    saved(FRESH, folder / "fresh.parquet")
    saved(SMALL, folder / "small.parquet")
    return folder


def task(folder):
    return [folder / "small.parquet", "--test", folder / "fresh.parquet", "--label", "buy"]


@pytest.fixture(scope="module")
def source(folder):
    large = folder / "large.parquet"
    return run_of("fit", large, "--label", "click", "--out", folder / "source", "data.drop=noise")


@pytest.fixture(scope="module")
def reused(folder, source):
    return run_of("fit", *task(folder), "--init-from", source, "--out", folder / "reused")


@pytest.fixture(scope="module")
def scratch(folder):
    return run_of("fit", *task(folder), "--out", folder / "scratch", "pretrain.objective=none")


@pytest.mark.filterwarnings("ignore:.*has gone empty")
def test_reuse_beats_scratch_the_untouched_source_and_a_linear_model(source, reused, scratch):
    model, (small, fresh) = package.load(source, allow_skew=True), (SMALL, FRESH)
    small, fresh = small.assign(site=None), fresh.assign(site=None)
    linear = GridSearchCV(
        LogisticRegression(max_iter=500), {"C": [0.001, 0.01, 0.1]}, cv=3, scoring="roc_auc"
    )
    linear.fit(model.embed(small), small["buy"])
    rivals = (
        scores(scratch, FRESH),
        model.predict(fresh),
        linear.predict_proba(model.embed(fresh))[:, 1],
    )
    ours = scores(reused, FRESH)
    auc = roc_auc_score(FRESH["buy"], ours)
    assert auc > max(roc_auc_score(FRESH["buy"], rival) for rival in rivals) + 0.005
    assert result(reused)["test"]["auc"] == pytest.approx(auc, abs=1e-5)
    assert result(reused)["test"]["logloss"] == pytest.approx(
        log_loss(FRESH["buy"], ours), abs=1e-5
    )
    assert ours.mean() == pytest.approx(FRESH["buy"].mean(), rel=0.15)
    with_promo, without = (
        scores(reused, FRESH.assign(promo=promo)) for promo in ("promo", "no promo")
    )
    assert (logit(with_promo) - logit(without)).mean() == pytest.approx(1.5, abs=0.45)


def test_the_control_is_the_run_from_scratch_and_the_gain_is_printed(
    folder, source, reused, scratch, prectr
):
    losses = ([line["loss"] for line in logged(run, "finetune")] for run in (reused, scratch))
    assert next(losses) == next(losses)
    figures, base = result(reused)["reuse"], result(scratch)["test"]["auc"]
    gain = figures["gain"]
    assert figures["scratch_auc"] == pytest.approx(base, abs=1e-6)
    assert gain["mean"] == pytest.approx(result(reused)["test"]["auc"] - base, abs=1e-5)
    assert 0 < gain["low"] < gain["mean"] < gain["high"]
    printed = prectr("fit", *task(folder), "--init-from", source, "--out", reused, *PLAIN)
    assert f"by {gain['mean']:+.4f} (95% interval {gain['low']:+.4f}" in printed.out
    assert f'shared with {source}: "user", "item", "tags", "size".' in printed.err
    assert 'only the source has: "site".' in printed.err
    assert 'added: "promo", "price".' in printed.err


def test_a_useless_new_number_beside_few_clicks_does_no_harm(source, tmp_path):
    def rare(count, seed):
        rows = rows_of(count, seed)
        kept = np.random.default_rng(seed + 100).random(count) < 0.05
        return rows[[*OF_SOURCE, "price"]].assign(buy=rows["click"] * kept)

    few, test = saved(rare(3000, 8), tmp_path / "few.parquet"), rare(30_000, 9)
    run = run_of("fit", few, "--label", "buy", "--init-from", source, "--out", tmp_path / "run")
    ours, untouched = (roc_auc_score(test["buy"], scores(of, test)) for of in (run, source))
    assert ours > untouched - 0.01


def test_a_source_of_noise_does_no_harm(folder, tmp_path):
    large, noise = folder / "large.parquet", tmp_path / "noise"
    run_of("fit", large, "--label", "noise", "--out", noise, "data.drop=click")
    run = run_of("finetune", *task(folder), "--pretrained", noise, "--out", tmp_path / "run")
    assert result(run)["reuse"]["gain"]["mean"] > -0.003


def test_every_way_of_scoring_agrees_and_the_export_stands_alone(source, folder, tmp_path, prectr):
    own = shutil.copytree(source, tmp_path / "source")
    run, export = tmp_path / "run", tmp_path / "export"
    prectr(
        "finetune",
        *task(folder),
        "--pretrained",
        own,
        "--out",
        run,
        *PLAIN,
        "metrics.importance_rows=2000",
    )
    weights = list((run / "sources").rglob("*.safetensors"))
    assert {file.stat().st_nlink for file in weights} == {2}
    shutil.rmtree(own)
    rows = FRESH.drop(columns="buy")[:1500]
    expected = scores(run, rows)
    evaluated = json.loads(prectr("evaluate", run, folder / "fresh.parquet").out)
    assert evaluated["test"]["auc"] == pytest.approx(result(run)["test"]["auc"], abs=1e-6)
    # The own model hardly knows the items, so their importance is the source's.
    review = json.loads((run / "review.json").read_text())["labels"][0]
    drops = {field["field"]: field["auc_drop"]["mean"] for field in review["importance"]}
    shuffled = FRESH.assign(item=FRESH["item"].to_numpy()[::-1])
    drop = np.subtract(*(roc_auc_score(FRESH["buy"], scores(run, of)) for of in (FRESH, shuffled)))
    assert drops["item"] == pytest.approx(drop, abs=0.03)

    prectr("export", run, "--out", export, "--onnx")
    prectr("export", run, "--out", tmp_path / "int8", "--int8")
    served = served_model(run, tmp_path)
    shutil.rmtree(run)
    assert served.snapshot.engine == "traced"
    for file in filter(Path.is_file, export.rglob("*")):
        assert str(tmp_path).encode() not in file.read_bytes() or ".prectr" in str(file)
    for vocabulary in export.rglob("vocabulary.parquet"):
        assert "user-1" not in pd.read_parquet(vocabulary).to_csv()
    rows.to_csv(tmp_path / "rows.csv", index=False)
    prectr("predict", export, tmp_path / "rows.csv", "--out", tmp_path / "scores.csv")
    session = onnxruntime.InferenceSession(export / "model.onnx")
    columns = {n: rows[name].tolist() for n, name in enumerate(served.encoder.names)}
    ways = (
        scores(export, rows),
        pd.read_csv(tmp_path / "scores.csv")["score"],
        session.run(["score"], package.load_encoder(export).encode(rows))[0],
        served.score(Candidates(len(rows), columns, {}), False, lambda: None).scores[:, 0],
    )
    for way in ways:
        np.testing.assert_allclose(way, expected, atol=1e-5)
    np.testing.assert_allclose(scores(export, rows[:2].to_dict("records")), expected[:2], atol=1e-5)
    np.testing.assert_allclose(scores(tmp_path / "int8", rows), expected, atol=0.02)


def test_without_hard_links_a_run_refers_to_its_source(
    source, folder, tmp_path, monkeypatch, refused
):
    def no_link(*_):
        raise OSError("Invalid cross-device link")

    own = shutil.copytree(source, tmp_path / "source")
    monkeypatch.setattr(os, "link", no_link)
    monkeypatch.setattr(blending, "held_out_quarters", lambda *_: [])
    run = run_of("fit", *task(folder), "--init-from", own, "--out", tmp_path / "run")
    assert not list((run / "sources").rglob("*.safetensors"))
    assert roc_auc_score(FRESH["buy"], scores(run, FRESH)) == pytest.approx(
        result(run)["test"]["auc"]
    )
    shutil.rmtree(own)
    assert "are gone or have been replaced" in refused("export", run, "--out", tmp_path / "export")


def reuse_on(context, folder, source, out, more):
    paths = {"train": [str(folder / "small.parquet")], "test": [str(folder / "fresh.parquet")]}
    given = read_settings(None, ["data.label=buy", "precision=fp32", *more])
    return train.update(paths, given, str(source), str(out), context)


@pytest.mark.slow
def test_two_ranks_give_the_scores_of_one(source, folder, tmp_path, context):
    more = ["model.batch_norm=false", "model.dropout=0", "tables.sharding=row_wise"]
    one = reuse_on(context, folder, source, tmp_path / "one", more)
    two, _ = on_ranks(2, reuse_on, folder, source, tmp_path / "two", more)
    assert two["reuse"]["gain"]["mean"] == pytest.approx(one["reuse"]["gain"]["mean"], abs=1e-4)
    np.testing.assert_allclose(
        *(scores(tmp_path / run, FRESH) for run in ("one", "two")), atol=1e-3
    )


def test_a_run_that_dies_while_it_blends_resumes(source, folder, reused, tmp_path, monkeypatch):
    command = (
        "fit",
        *task(folder),
        "--init-from",
        source,
        "--out",
        tmp_path,
        "checkpoint.every_steps=5",
    )
    with monkeypatch.context() as patch:
        patch.setattr(blending, "stack", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run_of(*command)
    assert list(tmp_path.glob("finetune/checkpoints/*"))
    np.testing.assert_allclose(scores(run_of(*command), FRESH), scores(reused, FRESH), atol=1e-7)


def test_an_update_keeps_the_source_and_a_blend_is_a_source_itself(reused, folder, tmp_path):
    day = saved(rows_of(3000, 3)[[*OF_TASK, "site"]].drop(columns="tags"), tmp_path / "day.parquet")
    fresh = rows_of(6000, 2).drop(columns="tags")
    before = scores(reused, FRESH.assign(tags=None))
    still = run_of(
        "fit", day, "--init-from", reused, "--out", tmp_path / "still", "finetune.epochs=0"
    )
    np.testing.assert_allclose(scores(still, fresh), before, atol=1e-6)
    updated = run_of("fit", day, "--init-from", reused, "--out", tmp_path / "updated")
    aucs = [roc_auc_score(FRESH["buy"], of) for of in (before, scores(updated, fresh))]
    assert aucs[1] > aucs[0] - 0.002

    few = saved(rows_of(400, 4)[OF_TASK].rename(columns={"buy": "keep"}), tmp_path / "few.parquet")
    third = run_of(
        "fit", few, "--label", "keep", "--init-from", updated, "--out", tmp_path / "third"
    )
    assert sorted(path.name for path in (third / "sources").iterdir()) == ["0", "1"]
    assert roc_auc_score(FRESH["buy"], scores(third, FRESH)) > aucs[1] - 0.01


def test_rows_that_the_source_has_learnt_neither_weigh_it_nor_measure_it(tmp_path, prectr):
    """The source knows each row's own label, which is of no use on any other row."""
    rows = rows_of(4000, 5)[[*OF_SOURCE, "noise"]].assign(day=np.arange(4000) // 200)
    log = saved(rows.assign(copy=rows["noise"]), tmp_path / "log.parquet")
    settings = "data.drop=copy", "data.split_by=day", "pretrain.objective=none"
    source = run_of("fit", log, "--label", "noise", "--out", tmp_path / "source", *settings)
    run = tmp_path / "run"
    printed = prectr("fit", log, "--label", "copy", "--init-from", source, "--out", run, *PLAIN).err
    assert "taken before its refit" in printed
    assert 'data.columns gives them a role: "noise"' in printed
    assert "out of fold" not in printed
    assert "noise" not in package.load(run).columns
    assert result(run)["test"]["auc"] == pytest.approx(0.5, abs=0.08)


def test_several_labels_with_dropped_negatives_score_for_the_traffic(source, tmp_path, prectr):
    rows = rows_of(6000, 6).rename(columns={"click": "view"}).drop(columns="noise")
    kept = saved(rows[(rows["buy"] == 1) | (rows.index % 4 == 0)], tmp_path / "kept.parquet")
    run = tmp_path / "run"
    given = "--label", "buy,view", "data.negative_rate=0.25"
    printed = prectr("fit", kept, "--init-from", source, "--out", run, *given, *PLAIN).out
    assert "Reuse changed the test AUC for view by +" in printed
    traffic = rows_of(6000, 7).rename(columns={"click": "view"})
    for label, found in package.load(run).predict_labels(traffic).items():
        assert found.mean() == pytest.approx(traffic[label].mean(), rel=0.1)


def test_a_pretrained_backbone_is_blended_unless_the_recipe_is_a_papers(folder, tmp_path, prectr):
    large, backbone = folder / "large.parquet", tmp_path / "backbone"
    run_of(
        "pretrain",
        large,
        "--out",
        backbone,
        "data.drop=click,noise",
        "pretrain.epochs=1",
        "pretrain.objective=mfp",
    )
    run = run_of("finetune", *task(folder), "--pretrained", backbone, "--out", tmp_path / "run")
    assert result(run)["reuse"]["gain"]["mean"] > -0.003
    assert roc_auc_score(FRESH["buy"], scores(run, FRESH)) == pytest.approx(
        result(run)["test"]["auc"], abs=1e-5
    )
    recipe = "--config", ROOT / "configs/map/dnn-rfd.toml", "model.hidden=8", "pretrain.epochs=1"
    paper = run_of(
        "pretrain", folder / "small.parquet", "--label", "buy", "--out", tmp_path / "paper", *recipe
    )
    tuned = run_of("finetune", "--pretrained", paper, "--out", tmp_path / "tuned")
    assert "reuse" not in result(tuned)
    assert not (tuned / "sources").exists()


@pytest.mark.parametrize("verb", ["fit", "pretrain"])
def test_a_model_of_an_event_log_is_reused_with_the_tasks_histories(verb, tmp_path, prectr):
    log, source, run = events.event_log(4000), tmp_path / "source", tmp_path / "run"
    objective = "pretrain.objective=" + ("none" if verb == "fit" else "next_item")
    large = events.saved(tmp_path / "large.parquet", log[:2500])
    run_of(
        verb,
        large,
        "--label",
        "click",
        *events.FLAGS,
        "--out",
        source,
        objective,
        "pretrain.epochs=2",
    )
    # The task has another label, and lacks the kind of item.
    later = [{"user": r["user"], "ts": r["ts"], "item": r["item"], "buy": r["click"]} for r in log]
    small = events.saved(tmp_path / "small.parquet", later[2500:3300])
    test = events.saved(tmp_path / "test.parquet", later[3300:])
    run_of(
        "fit",
        small,
        "--test",
        test,
        "--label",
        "buy",
        "--init-from",
        source,
        "--out",
        run,
        "finetune.refit=false",
    )
    assert result(run)["reuse"]["shares"]["own"] < 0.9 or verb == "pretrain"
    prectr("predict", run, small, test, "--out", tmp_path / "scores.csv")
    from_log = pd.read_csv(tmp_path / "scores.csv")["score"][800:]
    auc = roc_auc_score([row["buy"] for row in later[3300:]], from_log)
    assert auc == pytest.approx(result(run)["test"]["auc"], abs=1e-4)
    listed = events.with_lists(later[3300:], later[2500:], 1000, ("item", "buy", "ts"))
    np.testing.assert_allclose(scores(run, listed), from_log, atol=1e-5)
    served = served_model(run, tmp_path)
    columns = {n: [row[name] for row in listed] for n, name in enumerate(served.encoder.names)}
    found = served.score(Candidates(len(listed), columns, {}), False, lambda: None).scores[:, 0]
    np.testing.assert_allclose(found, from_log, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "more", "reason"),
    [
        (SMALL[["promo", "price", "buy"]], [], "shares no column"),
        (SMALL.assign(site=SMALL["buy"]), ["data.label=site"], "one of the model's inputs"),
        (SMALL, ["finetune.reuse=blend", "finetune.freeze=both"], "would keep random weights"),
    ],
)
def test_what_cannot_be_reused_is_refused(rows, more, reason, source, tmp_path, refused):
    file = saved(rows, tmp_path / "rows.parquet")
    command = "fit", file, "--init-from", source, "--out", tmp_path / "run", "data.label=buy"
    assert reason in refused(*command, *more)
