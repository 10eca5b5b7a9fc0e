"""How logs of each structure are split, judged by the rows that the prepared folder holds."""

from itertools import count

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import on_ranks, shapes, snapshot
from support.shapes import independent, saved, shuffled, slates, stories

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data import learnt
from prectr.pipeline.data.dataset import Prepared
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.learnt import RowRecord
from prectr.pipeline.data.prepare.preparation import Preparation
from prectr.pipeline.data.prepare.splits import log as staged
from prectr.pipeline.data.prepare.splits.keys import text_keys
from prectr.pipeline.data.prepare.splits.rows import Earlier
from prectr.pipeline.errors import UserError
from prectr.pipeline.jobs.prepare import prepare

SPLITS = ("train", "valid", "test")


@pytest.fixture
def split(tmp_path):
    numbers = count()

    def run(log, **settings):
        """Return the log with each row's split, and how prectr says that it was split."""
        out = tmp_path / f"prepared-{next(numbers)}"
        file = saved(log, tmp_path / f"{out.name}.csv")
        prepare({"train": [str(file)]}, DataSettings(label="click", **settings), str(out))
        stored = pd.concat(pd.read_parquet(out / name).assign(split=name) for name in SPLITS)
        assert sorted(stored["row"]) == list(range(len(log)))
        added = stored.set_index("row").filter(["split", "moment", "weight"])
        return log.reset_index(drop=True).join(added), Prepared.load(str(out)).splitting

    return run


def stay_together(rows, by):
    return (rows.groupby(by)[["split", "moment"]].nunique() == 1).all(axis=None)


def in_order_of(rows, column):
    train, valid, test = (rows.loc[rows["split"] == name, column] for name in SPLITS)
    return train.max() < valid.min() <= valid.max() < test.min()


def has_usual_shares(rows):
    shares = rows["split"].value_counts(normalize=True)[list(SPLITS)]
    return np.allclose(shares, [0.8, 0.1, 0.1], atol=0.02)


def birthdays(log):
    days = log["visitor"].str[1:].astype(int) * 7919 % 9000
    return (pd.Timestamp("2000-06-01") + pd.to_timedelta(days, "D")).dt.date


@pytest.mark.parametrize("arrange", [lambda log: log, lambda log: log[::-1], shuffled])
@pytest.mark.parametrize("settings", [{}, {"drop": ["shown"]}])
def test_an_event_time_is_found_in_any_order(split, arrange, settings):
    log = stories(0, per_day=200)
    log = log.assign(anniversary=birthdays(log)).rename(columns={"shown": "shown_at"})
    rows, splitting = split(arrange(log), **{key: ["shown_at"] for key in settings})
    assert splitting.column == "shown_at"
    assert in_order_of(rows, "shown_at")
    assert has_usual_shares(rows)


def test_a_numbered_day_is_a_time_only_where_values_come_and_go_with_it(split):
    log = shuffled(stories(0, range(20), 200))
    rows, _ = split(log.assign(day=(log["shown"] - shapes.START).dt.days).drop(columns="shown"))
    assert in_order_of(rows, "day")
    assert split(independent(0, 4000).assign(day=np.arange(4000) % 30))[1].is_random


@pytest.mark.parametrize("name", ["birth_date", "anniversary"])
def test_a_visitors_date_is_no_event_time(split, name):
    log = independent(0, 5000)
    _, splitting = split(log.assign(**{name: birthdays(log)}))
    assert splitting.is_random
    assert not splitting.has_moments


@pytest.mark.parametrize("step", [1, -1])
def test_an_order_that_shows_time_is_split_by(split, step):
    log = stories(0, per_day=300).drop(columns="shown")
    rows, splitting = split(log[::step])
    assert in_order_of(rows.assign(place=step * rows.index), "place")
    assert splitting.is_timed


@pytest.mark.parametrize("column", ["click", "visitor", "ad", "slot", "country"])
def test_a_sorted_file_shows_no_time(split, column):
    log = independent(0, 8000, visitors=300)
    log["country"] = "c" + (log["visitor"].str[1:].astype(int) % 9).astype(str)
    _, splitting = split(log.sort_values(column, kind="stable"))
    assert splitting.is_random
    assert not splitting.has_moments


def test_settings_and_presets_ask_for_a_random_split(split):
    assert split(stories(0, per_day=100), split_by="")[1].is_random
    assert not split(slates(0, 3000), split_group="")[1].is_grouped
    log = shapes.exported_twice(independent(0, 2000))
    log.columns = ["user_id", "item_id", "tag_id", "click"]
    assert not split(log, preset="ml-tag")[1].has_moments


def test_two_days_are_enough(split):
    rows, _ = split(independent(0, 2000).assign(date=np.repeat(["2025-01-01", "2025-01-02"], 1000)))
    assert ((rows["split"] == "train") == (rows["date"] == "2025-01-01")).all()
    assert rows["split"].value_counts()["test"] == pytest.approx(500, abs=60)


@pytest.mark.parametrize(
    "copied",
    [
        shapes.exported_twice,
        shapes.oversampled,
        lambda log: shuffled(shapes.exported_twice(log, 0.05)),
        lambda log: shapes.oversampled(log).assign(line=lambda rows: "r" + rows.index.astype(str)),
    ],
)
def test_copies_stay_together_and_weigh_as_one(split, copied):
    log = independent(0, 5000).drop_duplicates()
    rows, _ = split(copied(log))
    assert stay_together(rows, ["visitor", "ad", "slot"])
    assert rows["weight"].sum() == pytest.approx(len(log))
    assert has_usual_shares(rows)


def test_a_click_that_is_logged_as_a_second_row_stays_with_the_first(split):
    log = independent(0, 5000)
    rows, _ = split(shuffled(pd.concat([log.assign(click=0), log[log["click"] == 1]])))
    assert stay_together(rows, ["visitor", "ad", "slot"])


@pytest.mark.parametrize("seed", range(8))
def test_rows_alike_by_chance_are_no_copies(split, seed):
    visitors, ads, slots = np.random.default_rng(seed).integers(2, [150, 60, 6])
    _, splitting = split(independent(seed, 6000, visitors, ads, slots))
    assert not splitting.has_moments


@pytest.mark.parametrize(
    ("log", "group", "settings"),
    [
        (lambda: shuffled(slates(0, 5000)), "page", {}),
        (
            lambda: shuffled(slates(0, 5000)).rename(columns={"page": "page_id"}),
            "page_id",
            {"drop": ["page_id"]},
        ),
        (lambda: slates(0, 5000), "page", {"drop": ["page"]}),
        (lambda: shapes.exported_twice(slates(0, 3000)), "page", {}),
        (lambda: shuffled(shapes.baskets(0)), "cart", {}),
        (lambda: independent(0, 5000), "visitor", {"split_group": "visitor"}),
    ],
)
def test_rows_that_share_an_outcome_stay_together(split, log, group, settings):
    rows, _ = split(log(), **settings)
    assert stay_together(rows, group)
    assert has_usual_shares(rows)


def test_a_group_that_straddles_a_cut_goes_by_its_first_row(split, monkeypatch):
    monkeypatch.setattr(staged, "PART_ROWS", 700)
    log = slates(0, 5000)
    seconds = log.index // 5 * 10 + log.index % 5 * 40
    rows, _ = split(shuffled(log.assign(time=shapes.START + pd.to_timedelta(seconds, "s"))))
    assert stay_together(rows, "page")
    assert in_order_of(rows.assign(first=rows.groupby("page")["time"].transform("min")), "first")


def test_histories_without_a_time_keep_a_visitor_together(split):
    log = independent(0, 4000, visitors=400)
    earlier = log.groupby("visitor")["ad"].transform(
        lambda ads: ["|".join(ads[:n]) for n in range(len(ads))]
    )
    rows, _ = split(shuffled(log.assign(ad_history=earlier)))
    assert stay_together(rows, "visitor")


def _prepare_on_ranks(context, files, out):
    prepare({"train": files}, DataSettings(label="click"), out, context)


def test_any_ranks_split_alike(tmp_path):
    log = shapes.exported_twice(slates(0, 3000).drop(columns="page"))
    files = [str(saved(log[n : n + 1501], tmp_path / f"{n:05}.csv")) for n in range(0, 6000, 1501)]
    prepare({"train": files}, DataSettings(label="click"), str(tmp_path / "one"))
    on_ranks(3, _prepare_on_ranks, files, str(tmp_path / "three"))
    one, three = (
        {
            path.relative_to(tmp_path / name): data
            for path, data in snapshot(tmp_path / name).items()
            if path.suffix == ".parquet"
        }
        for name in ("one", "three")
    )
    assert Prepared.load(str(tmp_path / "one")).splitting.is_grouped
    assert one == three


def test_keys_tell_texts_apart_wherever_they_lie():
    random = np.random.default_rng(0)
    texts = list({"".join(random.choice(list("ab"), random.integers(1, 40))) for _ in range(3000)})
    keys = text_keys(pa.array(texts))
    assert len(set(keys)) == len(texts)
    assert (text_keys(pa.array(["other", *texts[::-1]])[1:]) == keys[::-1]).all()
    # Stored records hold such keys, so they must never change.
    assert text_keys(pa.array(["a", "a visitor's name", None])).tolist() == [
        12609935244270955673,
        7816420266748117757,
        0,
    ]


class TestThinnedRecord:
    @pytest.fixture(autouse=True)
    def _small(self, monkeypatch):
        monkeypatch.setattr(learnt, "MAX_ROWS", 600)

    @pytest.fixture
    def update(self, split, tmp_path):
        def run(old, new):
            split(old)
            first, out = str(tmp_path / "prepared-0"), tmp_path / "update"
            record = RowRecord.load(first).after_training(["valid", "test"])
            assert 500 < len(record.keys) <= 600
            paths, earlier = (
                {"train": [str(saved(new, tmp_path / "new.csv"))]},
                Earlier(record, True),
            )
            encoder = Encoder.load(first)
            Preparation(paths, DataSettings(label="click"), True, encoder, earlier=earlier).write(
                str(out)
            )
            return new.iloc[pd.concat(pd.read_parquet(out / name) for name in SPLITS)["row"]]

        return run

    def test_a_grown_log_loses_its_old_rows(self, update):
        old, new = independent(0), independent(1, 6000)
        kept = update(old, pd.concat([old, new], ignore_index=True))
        assert kept.index.min() >= len(old)
        assert len(kept) > len(new) - 150

    def test_a_shuffled_log_is_judged_by_its_times(self, update):
        log = stories(0)
        kept = update(log[:9000], shuffled(log))
        assert kept["shown"].min() > log["shown"][8999]
        assert len(kept) > len(log) - 9000 - 150

    def test_scattered_old_rows_are_refused(self, update):
        with pytest.raises(UserError, match="lie scattered among new ones"):
            update(independent(0), shuffled(pd.concat([independent(0), independent(1)])))

    def test_the_same_candidates_with_new_labels_are_new_rows(self, update):
        old = independent(0)
        new = old.assign(click=independent(1)["click"])
        assert len(update(old, new)) == len(new)
