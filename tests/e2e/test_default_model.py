"""The default model and its side inputs, as a user meets them."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import SMALL, result
from support.reference import read_whole

import prectr as library
from prectr.modules.schema import UNKNOWN
from prectr.pipeline.data.cold_start import Hiding, hiding_for, hiding_rates, unknown_shares
from prectr.pipeline.data.dataset import open_splits
from prectr.pipeline.data.encoding.encoder import load_schema
from prectr.pipeline.data.loader import BatchLoader
from prectr.pipeline.serving.loading import RunTensors, settings_of

pytestmark = pytest.mark.usefixtures("no_report")
BRIEF = ["--label", "click", "pretrain.objective=none", "precision=fp32"]
TALLIES = "side_inputs.statistics.tallies"


def log_of(path, rows, seed, sign=1):
    """Each visitor likes a third of the shops, and clicks more after many visits."""
    random = np.random.default_rng(seed)
    visitor, shop, visits = (random.integers(size, size=rows) for size in (30, 12, 300))
    likes = np.random.default_rng(0).random((30, 12)) < 0.33
    logits = sign * (4 * likes[visitor, shop] + visits / 100 - 3)
    columns = {"visitor": [f"v{n}" for n in visitor], "shop": [f"s{n}" for n in shop]}
    columns |= {"visits": visits, "buy": (random.random(rows) < 0.2).astype(int)}
    click = (random.logistic(size=rows) < logits).astype(int)
    pd.DataFrame(columns | {"click": click}).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    settings = {"pretrain.objective": "none", "precision": "fp32", "data.drop": "buy"}
    rows = log_of(folder / "log.csv", 5000, seed=1)
    library.fit(rows, label="click", out=folder / "run", settings=settings)
    return folder / "run"


def tallied(run, labelled=True):
    """The rows that the first field's statistics have counted."""
    saved = read_whole(run / "finetune")
    keys = saved["side_inputs.statistics.index.keys"]
    return saved[TALLIES][(keys >= 0) & (keys >> 56 == 0), 0 if labelled else 2].sum().item()


def test_side_inputs_help_and_score_alike_everywhere(prectr, base, tmp_path):
    log, bare = base.parent / "log.csv", tmp_path / "bare"
    prectr("fit", log, "--out", bare, *BRIEF, "data.drop=buy", "finetune.side_inputs=")
    assert not any(name.startswith("side_inputs") for name in read_whole(bare / "finetune"))
    assert result(base)["test"]["auc"] > result(bare)["test"]["auc"] + 0.01
    places = pd.read_parquet(base / "data" / "test")["row"]
    rows = pd.read_csv(log).iloc[places]
    scores = library.load(base).predict(rows)
    assert roc_auc_score(rows["click"], scores) == pytest.approx(result(base)["test"]["auc"], 1e-5)
    prectr("export", base, "--out", tmp_path / "export")
    assert np.array_equal(library.load(tmp_path / "export").predict(rows), scores)


def test_hidden_labels_are_not_counted(prectr, base, tmp_path):
    few = "finetune.label_fraction=0.25", "finetune.epochs=1"
    prectr("fit", base / "data", "--out", tmp_path, *BRIEF, *few)
    assert tallied(base) == len(open_splits(str(base / "data"))["train"]) == 4000
    assert (tallied(tmp_path), tallied(tmp_path, labelled=False)) == (1000, 3000)


def test_unlabelled_rows_are_counted_in_an_update_and_its_export(prectr, base, tmp_path):
    first, more, newer = tmp_path / "first", tmp_path / "more.csv", tmp_path / "newer.csv"
    for seed, file in enumerate([more, newer], 3):
        pd.read_csv(log_of(file, 700, seed=seed)).drop(columns="click").to_csv(file, index=False)
    prectr("fit", base.parent / "log.csv", more, "--out", first, *BRIEF, "finetune.epochs=1")
    day = log_of(tmp_path / "day.csv", 1000, seed=2)
    prectr("fit", day, newer, "--init-from", first, "--out", tmp_path / "next")
    counts = [pd.read_csv(file)["visitor"].value_counts() for file in (more, newer)]
    expected = np.cumsum([own[own >= 20].sum() for own in counts]).tolist()
    assert [tallied(tmp_path / run, labelled=False) for run in ("first", "next")] == expected
    prectr("export", tmp_path / "next", "--out", tmp_path / "export")
    rows = pd.read_csv(day)
    run, export = (library.load(tmp_path / name).predict(rows) for name in ("next", "export"))
    assert np.array_equal(run, export)


def test_updates_add_new_rows_once_and_count_anew_for_another_label(prectr, base, tmp_path):
    day = log_of(tmp_path / "day.csv", 1000, seed=2)
    prectr("fit", day, "--init-from", base, "--out", tmp_path / "next")
    assert tallied(tmp_path / "next") == 4800
    prectr("fit", base.parent / "log.csv", day, "--init-from", base, "--out", tmp_path / "both")
    # The base's held-out rows are new too, but for a few that are alike a learnt one.
    assert 5550 < tallied(tmp_path / "both") <= 5600
    prectr("fit", day, "--init-from", base, "--label", "buy", "--out", tmp_path / "buy")
    assert tallied(tmp_path / "buy") == 800
    rate = read_whole(tmp_path / "buy" / "finetune")["side_inputs.statistics.rates"]
    assert rate.item() == pytest.approx(0.2, abs=0.03)


def test_a_harmful_update_keeps_the_old_weights(prectr, base, tmp_path):
    wrong, valid = log_of(tmp_path / "w.csv", 4000, 2, sign=-1), log_of(tmp_path / "v.csv", 600, 3)
    command = "fit", wrong, "--valid", valid, "--init-from", base, "--out", tmp_path / "new"
    assert "keeps the weights of" in prectr(*command, "finetune.lr=0.01").err
    rows = pd.read_csv(valid)
    before, after = (library.load(run).predict(rows) for run in (base, tmp_path / "new"))
    assert np.array_equal(before, after)
    assert result(tmp_path / "new")["best_epoch"] == 0
    old, new = (read_whole(run / "finetune") for run in (base, tmp_path / "new"))
    assert all(torch.equal(old[name], new[name]) for name in old if "interaction" in name)
    assert (
        "keeps the weights"
        not in prectr(
            "fit", valid, "--init-from", tmp_path / "new", "--out", tmp_path / "third"
        ).err
    )


def test_training_hides_a_field_as_often_as_later_rows_hold_new_values(prectr, base, tmp_path):
    later = pd.read_csv(log_of(tmp_path / "later.csv", 1000, seed=2))
    later.loc[:399, "visitor"] += "x"
    later.to_csv(tmp_path / "later.csv", index=False)
    files = base.parent / "log.csv", "--valid", tmp_path / "later.csv"
    printed = prectr("fit", *files, "--out", tmp_path / "run", *BRIEF, "finetune.epochs=1").err
    assert 'training hides "visitor" in 40% of its rows' in printed
    splits = open_splits(str(tmp_path / "run" / "data"))
    rows = replace(splits["train"], order="row")
    rows = replace(
        rows, hiding=hiding_for(rows, hiding_rates(rows, unknown_shares(splits["valid"])))
    )

    def unknown(epoch, ranks):
        loaders = (BatchLoader(rows, 500, 0, rank, ranks) for rank in range(ranks))
        batches = [batch for loader in loaders for batch in loader.epoch(epoch)]
        hidden = (b.numbers[b.features["f0"].values() == UNKNOWN].tolist() for b in batches)
        return {number for numbers in hidden for number in numbers}

    assert len(unknown(1, 1)) == pytest.approx(0.4 * len(rows), rel=0.06)
    assert unknown(1, 1) == unknown(1, 2) != unknown(2, 1)


def test_an_update_hides_only_values_that_are_new(prectr, base, tmp_path, monkeypatch):
    """A fifth of the day's visitors are new, so the validation rows' 40% cannot be hidden."""
    day, later = (pd.read_csv(log_of(tmp_path / f"{n}.csv", 1000, seed=n)) for n in (2, 3))
    day.loc[::5, "visitor"] = [f"new{n % 10}" for n in range(200)]
    later.loc[:399, "visitor"] += "x"
    day.to_csv(tmp_path / "day.csv", index=False)
    later.to_csv(tmp_path / "later.csv", index=False)
    hide, hidden = Hiding.__call__, set()

    def watched(hiding, rows, seed):
        result = hide(hiding, rows, seed)
        stored = pd.read_parquet(tmp_path / "run" / "data" / "train")["row"]
        hidden.update(stored[result["f0"].to_numpy() == UNKNOWN])
        return result

    monkeypatch.setattr(Hiding, "__call__", watched)
    files = tmp_path / "day.csv", "--valid", tmp_path / "later.csv", "--test", tmp_path / "3.csv"
    printed = prectr("fit", *files, "--init-from", base, "--out", tmp_path / "run").err
    assert hidden == set(range(0, 1000, 5))
    assert 'training hides "visitor" in 20% of its rows' in printed


def test_an_unknown_article_is_scored_as_a_fresh_one(prectr, tmp_path):
    """Each article is shown for 1,500 minutes, and is clicked far more in its first 400."""
    random = np.random.default_rng(0)
    minute = random.integers(6000, size=12_000)
    article = minute // 10 - random.integers(150, size=len(minute))
    click = random.random(len(minute)) < np.where(minute - 10 * article < 400, 0.6, 0.1)
    rows = {"minute": minute, "article": [f"a{n}" for n in article], "click": click.astype(int)}
    pd.DataFrame(rows).to_csv(tmp_path / "log.csv", index=False)
    split = "data.split_by=minute", "data.drop=minute"
    prectr("fit", tmp_path / "log.csv", "--out", tmp_path / "run", *BRIEF, *split)
    stored = pd.read_parquet(tmp_path / "run" / "data" / "train")
    assert np.array_equal(stored["moment"], minute[stored["row"]])
    asked = pd.DataFrame({"article": ["new", *(f"a{n}" for n in range(100, 300))]})
    new, *known = library.load(tmp_path / "run").predict(asked)
    assert new > 2 * np.mean(known)


def news_log(path, days, seed, market=""):
    """Each article is shown for a day and a half, and is clicked far more in its first 12 hours."""
    random = np.random.default_rng(seed)
    minute = random.integers(1440 * days.start, 1440 * days.stop, size=4000 * len(days))
    article = minute // 20 - random.integers(108, size=len(minute))
    rate = np.where(minute - 20 * article < 720, 0.6, 0.1)
    rows = {
        "time": pd.Timestamp("2024-03-04") + pd.to_timedelta(minute, "min"),
        "article": [f"{market}a{n}" for n in article],
        "click": (random.random(len(minute)) < rate).astype(int),
    }
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


@pytest.mark.usefixtures("no_report")
def test_a_daily_update_prepares_for_a_whole_day_of_new_articles(prectr, tmp_path):
    """A third of a day's rows show an article of that day, but few of its validation rows do."""
    settings = "data.split_by=time", "data.drop=time", *BRIEF
    prectr("fit", news_log(tmp_path / "0.csv", range(3), 0), "--out", tmp_path / "0", *settings)

    def hidden_in_the_refit(market):
        day = news_log(tmp_path / f"{market}1.csv", range(3, 4), 1, market)
        printed = prectr("fit", day, "--init-from", tmp_path / "0", "--out", day.with_suffix(""))
        shares = re.findall(r'refit: .* hides "article" in (\d+)%', printed.err)
        return int(shares[0]) if shares else 0

    assert 22 <= hidden_in_the_refit("") <= 34
    # Another market's articles are all new once, which says nothing of the next day.
    assert hidden_in_the_refit("abroad") < 12


@pytest.mark.usefixtures("no_report")
def test_a_log_of_one_day_prepares_for_a_whole_day_of_new_articles(prectr, tmp_path):
    settings = "data.split_by=time", "data.drop=time", *BRIEF
    log = news_log(tmp_path / "0.csv", range(1), 0)
    printed = prectr("fit", log, "--out", tmp_path / "run", *settings)
    next_day = pd.read_csv(news_log(tmp_path / "1.csv", range(1, 2), 1))
    new = 100 * (~next_day["article"].isin(pd.read_csv(log)["article"])).mean()
    (hidden,) = re.findall(r'refit: .* hides "article" in (\d+)%', printed.err)
    assert 0.5 * new <= int(hidden) <= new


@pytest.mark.usefixtures("no_report")
def test_a_log_that_ends_in_its_first_weekend_expects_no_new_kind_of_day(prectr, tmp_path):
    log = news_log(tmp_path / "log.csv", range(7), 0)
    printed = prectr("fit", log, "--out", tmp_path / "run", "data.split_by=time", *BRIEF)
    (hidden,) = re.findall(r"refit: .* hides (.*)", printed.err)
    assert "article" in hidden
    assert "is_weekend" not in hidden


def test_an_infinite_time_counts_as_the_earliest(prectr, tmp_path):
    hours = np.arange(600)
    rows = {"at": [-np.inf, *hours[1:]], "article": hours // 10, "click": (hours % 3 == 0) * 1}
    pd.DataFrame(rows).to_csv(tmp_path / "log.csv", index=False)
    split = "data.split_by=at", "data.drop=at", "finetune.epochs=1"
    prectr("fit", tmp_path / "log.csv", "--out", tmp_path / "run", *BRIEF, *split)
    moments = pd.read_parquet(tmp_path / "run" / "data" / "train").sort_values("row")["moment"]
    assert moments[:3].tolist() == [1, 1, 2]


def test_a_key_of_dcnv2_needs_the_model_s_name(prectr, refused, base, tmp_path):
    given = "model.cross_layers=1", "model.hidden=8", "finetune.epochs=1"
    command = "fit", base / "data", "--out", tmp_path, *BRIEF, *given
    assert "Set model.name to one that has it (crossnet, dcn, dcnv2)" in refused(*command)
    prectr(*command, "model.name=dcnv2")
    used = json.loads((tmp_path / "run.json").read_text())["settings"]
    shape = [used[f"model.{key}"] for key in ("name", "cross_layers", "members", "embedding_dim")]
    assert shape == ["dcnv2", 1, 1, 16]


def test_saved_work_of_version_1_goes_on_with_its_default_model(prectr, refused, base, tmp_path):
    command = "fit", base / "data", "--out", tmp_path, *BRIEF, "model.hidden=8", "finetune.epochs=1"
    prectr(*command, "model.name=dcnv2")
    assert "model.name was dcnv2" in refused(*command)
    manifest = tmp_path / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 1}))
    assert "already finished" in prectr(*command).err


def test_a_value_that_occurs_once_has_statistics_and_no_embedding_of_its_own(prectr, tmp_path):
    random = np.random.default_rng(0)
    users = random.integers(4000, size=5000)
    log = pd.DataFrame(
        {
            "row": [f"row-{number}" for number in range(len(users))],
            "user": [f"user-{user}" for user in users],
            "slot": random.choice(["top", "side"], len(users)),
            "click": users % 2,
        }
    )
    for name, rows in (("train", log[:4000]), ("valid", log[4000:4500]), ("test", log[4500:])):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    held_out = "--valid", tmp_path / "valid.csv", "--test", tmp_path / "test.csv"
    roles = "data.columns.user=category", "data.columns.row=category", "data.split_group="
    command = "fit", tmp_path / "train.csv", *held_out, "--label", "click", *SMALL, *roles
    for name, more in (("run", ()), ("twice", ("data.min_count=2",))):
        prectr(*command, "pretrain.objective=none", *more, "--out", tmp_path / name)
    counts, later = log["user"][:4000].value_counts(), log[4500:]
    later = later[later["user"].map(counts) == 1]
    found, blind = (library.load(tmp_path / name).predict(later) for name in ("run", "twice"))
    assert roc_auc_score(later["click"], found) > 0.95
    assert roc_auc_score(later["click"], blind) < 0.6
    row, user, _ = (schema := load_schema(str(tmp_path / "run"))).fields
    assert (row.size, user.size) == (2, 2 + len(counts))
    stored = RunTensors(str(tmp_path / "run"), settings_of(str(tmp_path / "run"), False), schema)
    table = stored.field_rows(1, 0, user.size).numpy()
    assert ((table == table[UNKNOWN]).all(1) == (user.counts[:] == 1))[2:].all()
