"""A column that gives a label away is refused by name, and a strong honest one is not."""

import re

import numpy as np
import pandas as pd
import pytest
from support import SMALL, fit, on_ranks

BRIEF = [*SMALL, "pretrain.objective=none", "finetune.epochs=1", "metrics.importance_rows=0"]


def honest(rows, rate, seed=0):
    """Each column tells much of the label."""
    random = np.random.default_rng(seed)
    click = random.random(rows) < rate
    score = random.normal(size=rows) + 2.8 * click  # Its AUC is 0.976.
    item = np.clip(20 * score + 10 * random.normal(size=rows), -40, 100).astype(int)
    return pd.DataFrame(
        {
            "click": click.astype(int),
            "earlier_score": 1 / (1 + np.exp(-score)),
            "item": [f"i{number}" for number in item],
            "flag": (random.random(rows) < np.where(click, 0.8, 0.06)).astype(int),
            "tags": [[f"t{number // 9}", f"u{random.integers(5)}"] for number in item],
            "content": list(random.normal(size=(rows, 8)) + score[:, None] / 3),
            "age_group": np.where(click & (random.random(rows) < 0.55), "child", "adult"),
            "coupon": np.where(random.random(rows) < 0.05 + 0.4 * click, "some", None),
        }
    )


def leaks(click, seed=1):
    random, rows = np.random.default_rng(seed), len(click)
    click = np.asarray(click, bool)

    def of(share, among=click):
        return among & (random.random(rows) < share)

    def either(chosen, these, those):
        return [a if flag else b for flag, a, b in zip(chosen, these, those, strict=True)]

    def words(*choices):
        return random.choice(choices, rows).tolist()

    seconds, nothing = random.integers(6, 300, rows), [None] * rows
    times = pd.Timestamp("2024-05-01") + pd.to_timedelta(random.integers(10**6, size=rows), "s")
    looks = [[word] for word in words("view", "scroll", "hover")]
    vectors = random.normal(size=(rows, 8))
    return {
        "dwell": seconds * click,
        "dwell_of_most": seconds * of(0.8) / 10,
        "dwell_of_some": np.where(of(0.4), seconds / 7, np.nan),
        "dwell_with_strays": seconds * (of(0.9) | of(0.005, ~click)) / 7,
        "dwell_or_minus_one": np.where(of(0.6), seconds / 7, -1),
        "short_or_long": np.where(click, seconds, 5 * random.random(rows)),
        "copy": np.where(click, "yes", "no"),
        "opposite": ~click,
        "outcome": either(click, words("bought", "kept"), words("left", "hid", "slept")),
        "converted": of(0.6).astype(int),
        "landing": either(of(0.6), words("home", "cart", "sale"), ["none"] * rows),
        "skip_reason": either(of(0.85, ~click), words("bored", "busy"), nothing),
        "order": either(of(0.7), [f"o{row}" for row in range(rows)], nothing),
        "opened_at": times.where(of(0.7)),
        "events": either(of(0.8), [[*seen, "tap"] for seen in looks], looks),
        "actions": either(click, [["view", w] for w in words("a", "b")], [[]] * rows),
        "page_vector": either(of(0.7), vectors.tolist(), nothing),
        "zeros_or_vector": list(vectors * of(0.8)[:, None]),
        "vector_with_label": list(np.c_[vectors, click + vectors[:, 0] / 20]),
    }


def named(reason):
    return set(re.findall(r"data\.columns\.(\w+)=", reason))


@pytest.mark.parametrize(("rows", "rate"), [(3000, 0.25), (400, 0.4), (40_000, 0.003)])
def test_every_leak_is_named_and_no_honest_column(refused, tmp_path, rows, rate):
    frame = honest(rows, rate)
    bad = leaks(frame["click"])
    if rate < 0.01:  # Strays would outnumber the clicks.
        del bad["dwell_with_strays"]
    frame.assign(**bad).to_parquet(path := tmp_path / "log.parquet")
    assert named(refused("prepare", path, "--label", "click", "--out", tmp_path / "a")) == set(bad)


@pytest.mark.parametrize("rows", [60, 150, 400])
def test_chance_makes_no_leak_of_a_small_file_s_columns(prectr, tmp_path, rows):
    random, frame = np.random.default_rng(rows), honest(rows, 0.3)[["click", "item", "age_group"]]
    for size in (3, 30, 200):
        lists = [[f"v{n}" for n in row] for row in random.integers(size, size=(rows, 5))]
        frame[f"list{size}"], frame[f"one{size}"] = lists, [row[0] for row in lists]
        frame[f"sparse{size}"] = random.random(rows) * (random.random(rows) < 1 / size)
    frame.to_parquet(tmp_path / "log.parquet")
    prectr("prepare", tmp_path / "log.parquet", "--label", "click", "--out", tmp_path / "a")


def test_the_refusal_holds_until_the_column_is_dropped_or_has_a_role(prectr, refused, tmp_path):
    frame = honest(60, 0.4)[["click", "item"]]
    frame.assign(Seen=frame["click"] * 3.5).to_csv(path := tmp_path / "log.csv", index=False)
    command = "prepare", path, "--label", "click", "--out", tmp_path / "a"
    reason = refused(*command)
    assert 'Column "Seen" gives the label "click" away' in reason
    assert refused(*command) == reason
    for verb in ("fit", "compare", "tune"):
        assert refused(verb, path, "--label", "click", "--out", tmp_path / verb) == reason
    prectr(*command, reason.split()[-1])
    prectr(*command[:-1], tmp_path / "b", "data.drop=seen")


def test_each_label_is_checked_on_the_rows_that_have_it(refused, tmp_path):
    frame = honest(2000, 0.5)[["click", "item"]]
    buy = pd.Series(np.arange(2000) % 5 == 0).astype(float).where(frame["click"] > 0)
    paid = (buy.fillna(1) * np.arange(1, 2001) / 7).where((buy >= 0) | (frame.index % 5 == 0), 0)
    frame.assign(buy=buy, paid=paid).to_csv(path := tmp_path / "log.csv", index=False)
    reason = refused("prepare", path, "--label", "click,buy", "--out", tmp_path / "a")
    assert 'Column "paid" gives the label "buy" away' in reason


def test_a_history_that_ends_with_the_row_s_own_label_is_refused(refused, tmp_path):
    frame = honest(1000, 0.3)[["click", "item"]]
    past = np.random.default_rng(1).integers(2, size=(1000, 4))
    frame["click_history"] = list(np.c_[past, frame["click"]])
    frame.to_parquet(path := tmp_path / "log.parquet")
    reason = refused("prepare", path, "--label", "click", "--out", tmp_path / "a")
    assert named(reason) == {"click_history"}


@pytest.mark.usefixtures("no_report")
def test_an_update_is_refused_once_an_old_column_leaks(prectr, refused, tmp_path):
    for day, rows in enumerate(honest(1500, 0.3, seed)[["click", "item"]] for seed in (0, 1)):
        visits = rows["click"] if day else np.arange(1500) % 3 == 0
        rows.assign(visits=visits * (1 + rows.index % 4)).to_csv(
            tmp_path / f"{day}.csv", index=False
        )
    prectr("fit", tmp_path / "0.csv", "--label", "click", "--out", tmp_path / "old", *BRIEF)
    update = "fit", tmp_path / "1.csv", "--init-from", tmp_path / "old", "--out", tmp_path / "new"
    reason = refused(*update)
    assert named(reason) == {"visits"}
    assert "fixes this setting" in refused(*update, "data.columns.visits=bag")
    prectr(*update, reason.split()[-1])


def test_every_rank_is_refused(tmp_path):
    frame = honest(300, 0.3)[["click", "item"]]
    frame.assign(seen=frame["click"]).to_csv(path := tmp_path / "log.csv", index=False)
    reasons = on_ranks(2, fit, {"train": path}, tmp_path / "run", BRIEF)
    assert list(map(named, reasons)) == [{"seen"}] * 2
