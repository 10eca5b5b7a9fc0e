"""Roles follow from the data, whatever the columns are called, and no stray cell changes one."""

import json
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score
from support import SMALL

import prectr as library
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.roles.fitting import decide_all
from prectr.pipeline.data.roles.sample import Sample
from prectr.pipeline.data.values.cells import as_dictionary
from prectr.pipeline.data.values.text import text_of
from prectr.pipeline.serving.server.candidates import Candidates
from prectr.pipeline.serving.server.request_encoder import RequestEncoder

ROWS = 3000
START = datetime(2025, 1, 6)


def decided(**columns):
    names = list(columns)
    texts = (pa.array(map(text_of, values), pa.string()) for values in columns.values())
    cells = [as_dictionary(values, "", "") for values in texts]
    found = decide_all(
        dict.fromkeys(names),
        {},
        ["click"],
        DataSettings(),
        lambda index: Sample.of(names[index], cells[index]),
        lambda index: [cells[index]],
        "log",
    )
    return dict(zip(names, found, strict=True))


def roles_of(column):
    return "+".join(view.role for view in column.views)


def serial(moment):
    return (moment - datetime(1899, 12, 30)) / timedelta(days=1)


def kinds(random):
    """Return each kind of column, with its roles under a name that tells nothing."""

    def rows(make):
        return [make() for _ in range(ROWS)]

    def words(count, prefix="w", among=80):
        return [f"{prefix}{number}" for number in random.choice(among, count, replace=False)]

    def letters(count, among):
        return [
            "".join(chr(97 + int(digit)) for digit in str(n)) for n in random.choice(among, count)
        ]

    def moment():
        return START + timedelta(minutes=int(random.integers(90_000)))

    titles = [" ".join(letters(random.integers(2, 6), 30)) for _ in range(200)]
    return {
        "a count": (rows(lambda: int(random.lognormal(9, 1.3))), "number"),
        "an even quantity": (random.integers(10**5, size=ROWS), "category+number"),
        "sparse codes": (random.choice(random.integers(10**7, size=600), ROWS), "category+number"),
        "dense codes": (random.integers(90, size=ROWS), "category"),
        "padded codes": ([f"{n:06}" for n in random.integers(10**6, size=ROWS)], "category"),
        "hashes": (random.integers(-(2**62), 2**62, ROWS), "category"),
        "row numbers": (range(ROWS), "category"),
        "few fractions": (random.choice([0.5, 1.25, 2.5], ROWS), "number"),
        "diagnoses": ([*random.uniform(1, 999, ROWS).round(1), "V57", "E885"], "category+number"),
        "few dates": (rows(lambda: f"2025-03-1{random.integers(4)}"), "time"),
        "dates as digits": (rows(lambda: f"{moment():%Y%m%d}"), "time"),
        "epoch seconds": (random.integers(1_740_000_000, 1_750_000_000, ROWS), "time"),
        "spreadsheet times": (rows(lambda: round(serial(moment()), 4)), "time"),
        "spreadsheet days": (rows(lambda: int(serial(moment()))), "category+time"),
        "prices like days": (random.uniform(44_000, 46_000, ROWS).round(2), "number+time"),
        "words": (random.choice(["news", "mail", "shop"], ROWS), "category"),
        "keys": (rows(lambda: f"s{random.integers(3)}|p{random.integers(2)}"), "category"),
        **{
            f"tags joined by {mark!r}": (
                rows(lambda mark=mark: mark.join(words(random.integers(1, 5)))),
                "bag",
            )
            for mark in (",", ", ", ";", " ", "|")
        },
        "three tags": (rows(lambda: ",".join(letters(3, 40))), "bag"),
        "rare ids": (rows(lambda: " ".join(words(random.integers(1, 9), "", 10**6))), "bag"),
        "free text": (rows(lambda: " ".join(letters(random.integers(5, 20), 500))), "bag"),
        "records": (rows(lambda: dict(zip("abcde", words(5), strict=True))), "category"),
        "titles": (random.choice(titles, ROWS), "category"),
        "names": (rows(lambda: ", ".join(letters(2, 50))), "category"),
        "addresses": (rows(lambda: ", ".join(words(1, p, 15)[0] for p in "abc")), "category"),
        "vectors": (random.normal(size=(ROWS, 5)).tolist(), "vector"),
        "vectors as text": (rows(lambda: ",".join(map(str, random.normal(size=4)))), "vector"),
        "quantised vectors": (random.integers(-128, 128, (ROWS, 4)).tolist(), "vector"),
        "lists of three ids": (random.integers(500, size=(ROWS, 3)).tolist(), "bag"),
    }


@pytest.mark.parametrize("stray", [None, "oops", "3.25", "007", "a|b|c", [1.5, 2.5]], ids=str)
def test_each_kind_gets_its_role_with_any_one_bad_cell(stray):
    columns = kinds(np.random.default_rng(0))
    found = {kind: decided(x=[*values, stray])["x"] for kind, (values, _) in columns.items()}
    assert {kind: roles_of(found[kind]) for kind in columns} == {
        kind: roles for kind, (_, roles) in columns.items()
    }


def test_a_name_decides_only_between_evenly_spread_integers():
    random = np.random.default_rng(0)
    even, skewed = random.integers(300, size=ROWS), random.lognormal(9, 1.3, ROWS).astype(int)
    found = decided(store_num=even, user=even, user_followers=skewed, lines_of_code=skewed)
    assert list(map(roles_of, found.values())) == [
        *("number+category", "category", "number", "category+number")
    ]


@pytest.mark.parametrize("digits", [4, 6, 11])
def test_a_spreadsheet_s_days_are_the_times_that_they_stand_for(digits):
    moments = [START + timedelta(minutes=20 * n) for n in range(500)]
    column = decided(date=(days := [round(serial(moment), digits) for moment in moments]))["date"]
    seconds = [(moment - datetime(1970, 1, 1)).total_seconds() for moment in moments]
    assert [column.parse(str(day)) for day in days] == seconds


@pytest.mark.parametrize("name", ["x", "user_hist", "user_history"])
@pytest.mark.parametrize("spell", [int, "i{}".format])
def test_a_list_is_a_history_of_the_column_whose_values_it_holds(name, spell):
    random = np.random.default_rng(0)
    past = [random.choice(60, random.integers(2, 7), replace=False) for _ in range(ROWS)]
    items = [row[0] if random.random() < 0.5 else random.integers(60) for row in past]
    columns = {
        "user": [f"u{n}" for n in random.integers(60, size=ROWS)],
        "slot": random.integers(60, size=ROWS),
        "site": random.integers(400, size=ROWS),
        "item": list(map(spell, items)),
        name: [list(map(spell, row)) for row in past],
        "flags": [random.integers(2, size=len(row)).tolist() for row in past],
        "tags": [random.choice(25, 3).tolist() for _ in past],
    }
    found = decided(**columns)
    assert (found[name].item.name, found[name].length) == ("item", 6)
    assert (found["flags"].item.name, found["flags"].history) == ("click", found[name].history)
    assert found["tags"].role == "bag"


def test_a_sequence_in_brackets_has_only_its_items():
    column = decided(item=["a", "b"], item_history=["['a', 'b']", "[]"])["item_history"]
    assert list(map(column.all_items, ["['a', 'b']", "[]"])) == [["a", "b"], []]


def log_of(kind, seed):
    """Return rows whose clicks follow from one column, and each row's true logit."""
    random, effects = np.random.default_rng(seed), np.random.default_rng(99).normal(size=10**5)
    other = random.integers(30, size=ROWS)
    if kind == "history":
        x = [random.choice(30, 8, replace=False).tolist() for _ in other]
        logits = np.array([4.0 if own in past else -4 for own, past in zip(other, x, strict=True)])
    elif kind == "code or count":
        codes = np.random.default_rng(99).integers(10**5, size=40)
        is_code = random.random(ROWS) < 0.5
        x = np.where(is_code, random.choice(codes, ROWS), random.integers(10**5, size=ROWS))
        logits = np.where(is_code, 3 * effects[x], x / 15_000 - 3.3)
    elif kind == "count":
        x = random.lognormal(8, 1.5, ROWS).astype(int) + 1
        logits = np.log(x) - 8
    elif kind == "tags":
        lists = [random.choice(40, random.integers(2, 6), replace=False) for _ in other]
        x = [";".join(f"t{tag}" for tag in tags) for tags in lists]
        logits = np.array([3 * effects[tags].mean() for tags in lists])
    elif kind == "spreadsheet":
        moments = [START + timedelta(minutes=int(n)) for n in random.integers(10**5, size=ROWS)]
        x = [round(serial(moment), 5) + 70 * seed for moment in moments]
        logits = np.array([2 * (m.weekday() > 4) + 2 * (m.hour > 17) - 1.5 for m in moments])
    else:
        x = random.normal(size=(ROWS, 6)).tolist()
        logits = np.array([2 * (vector[0] - vector[3]) for vector in x])
    clicks = random.random(ROWS) < 1 / (1 + np.exp(-logits))
    return pd.DataFrame({"x": x, "other": other, "click": clicks.astype(int)}), logits


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    "kind", ["history", "code or count", "count", "tags", "spreadsheet", "short vector"]
)
def test_the_default_model_learns_what_the_column_tells(prectr, tmp_path, kind):
    rows = log_of(kind, 0)[0].to_dict("records")
    if kind == "short vector":
        rows[700]["x"] = rows[700]["x"][:4]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    printed = prectr("fit", tmp_path / "log.jsonl", "--label", "click", "--out", tmp_path / "run")
    assert ("row 701" in printed.err) == (kind == "short vector")
    fresh, logits = log_of(kind, 1)
    model = library.load(tmp_path / "run")
    scores = model.predict(fresh)
    assert roc_auc_score(fresh["click"], scores) > roc_auc_score(fresh["click"], logits) - 0.04
    np.testing.assert_allclose(model.predict(fresh[:9].to_dict("records")), scores[:9], atol=1e-5)


@pytest.mark.usefixtures("no_report")
def test_second_views_survive_an_update_an_export_and_a_request(prectr, tmp_path):
    def log(seed):
        rows, random = log_of("code or count", seed)[0], np.random.default_rng(seed)
        days = random.integers(45_000, 45_060, ROWS)
        return rows.assign(store_num=random.integers(200, size=ROWS), y=days)

    for seed, name in enumerate(("old", "new")):
        log(seed).to_parquet(tmp_path / f"{name}.parquet")
        more = ["--init-from", tmp_path / "old"] if seed else ["--label", "click", *SMALL]
        command = "fit", tmp_path / f"{name}.parquet", "--out", tmp_path / name
        assert "teaches nothing" not in prectr(*command, *more, "finetune.epochs=1").err
    prectr("export", tmp_path / "new", "--out", tmp_path / "export")
    rows, encoder = log(2)[:200], Encoder.load(str(tmp_path / "export"))
    assert [roles_of(column) for column in encoder.columns] == [
        *("category+number", "category", "number+category", "category+time")
    ]
    scores = [library.load(tmp_path / name).predict(rows) for name in ("new", "export")]
    np.testing.assert_allclose(*scores, atol=1e-6)
    expected = library.load_encoder(tmp_path / "new").encode(rows)
    for count in (9, len(rows)):
        columns = {number: rows[name][:count].tolist() for number, name in enumerate(encoder.names)}
        found = RequestEncoder(encoder).encode(Candidates(count, columns, {}), {})
        np.testing.assert_array_equal(found.single.T, expected["ids"][:count])
        np.testing.assert_allclose(found.dense, expected["dense"][:count], atol=1e-6)
