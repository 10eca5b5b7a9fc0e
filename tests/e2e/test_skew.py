"""Every way of scoring refuses a column that has plainly changed, and warns of one that drifted."""

import json
import re
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from support import QUICK, ROOT, on_ranks

import prectr as library
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.prepare.preparation import Preparation
from prectr.pipeline.serving.file_scorer import PredictRequest
from prectr.pipeline.serving.predict import predict


def draw(rows, seed):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "user": [f"u{number}" for number in random.zipf(1.3, rows)],
            "site": random.choice(["news", "mail", "shop", "maps"], rows),
            "coupon": random.choice(["a", "b", None], rows, p=[0.2, 0.2, 0.6]),
            "price": np.round(random.lognormal(6, 1, rows), 2),
            "day": pd.Timestamp("2025-01-01") + pd.to_timedelta(random.random(rows) * 90, "D"),
        }
    )
    return table.assign(click=random.random(rows) < 0.2 + 0.3 * (table["site"] == "shop"))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    settings = dict(word.split("=") for word in QUICK) | {"pretrain.objective": "none"}
    out = tmp_path_factory.mktemp("skew")
    return library.fit(draw(4000, 0), label="click", out=out, settings=settings).folder


SKEWS = {
    "spelt another way": ("site", lambda column: column.str.upper(), "unknown to the model"),
    "new ids": ("user", lambda column: "v" + column, "unknown to the model"),
    "a broken join": ("site", lambda column: column.where(column == "news"), "is missing in"),
    "filled gaps": ("coupon", lambda column: column.fillna("a"), "filled with a default"),
    "a smaller unit": ("price", lambda column: column * 1000, "changed its unit"),
    "a larger unit": ("price", lambda column: column / 100, "changed its unit"),
    "a rise": ("price", lambda column: column * 6, "It may have grown|drifted far"),
    "a placeholder": ("price", lambda column: column.where(column > 300, -1e6), "placeholder"),
    "another century": ("day", lambda column: column - pd.Timedelta(days=36500), "far outside"),
}


@pytest.mark.parametrize("skew", SKEWS)
def test_a_skewed_column_is_named_with_its_likely_cause(prectr, fitted, tmp_path, skew):
    name, change, cause = SKEWS[skew]
    rows = draw(200, 1)
    rows[name] = change(rows[name])
    rows.to_parquet(path := tmp_path / "rows.parquet")
    model = library.load(fitted)
    for score in (
        lambda: model.predict(rows),
        lambda: library.load_encoder(fitted).encode(rows),
        lambda: [model.predict([row]) for row in rows.to_dict("records")],
    ):
        with pytest.warns(UserWarning, match=f'column "{name}" .*({cause})') as caught:
            score()
        assert all(f'"{name}"' in str(warning.message) for warning in caught)
    prectr("export", fitted, "--out", tmp_path / "export")
    for command in (
        ["predict", tmp_path / "export", path, "--out", tmp_path / "scores.csv"],
        ["evaluate", fitted, path],
    ):
        command += ["--allow-skew"] * ("unit" in skew)
        (line,) = (line for line in prectr(*command).err.splitlines() if 'column "' in line)
        assert line.startswith("Warning: ")
        assert f'column "{name}"' in line
        assert re.search(cause, line)


def test_rows_like_the_validation_rows_and_one_new_user_s_candidates_get_no_warning(fitted):
    model = library.load(fitted)
    with warnings.catch_warnings(action="error"):
        for seed, rows in enumerate([1, 5, *[30] * 100, 200, 5000], 1):
            model.predict(draw(rows, seed))
        model.predict(draw(500, 1).assign(user="newcomer", price=3.0))


def test_a_released_model_is_held_against_its_training_rows():
    stored = ROOT / "tests" / "stored" / "1"
    rows, model = pd.read_csv(stored / "clicks.csv"), library.load(stored / "export")
    with pytest.warns(UserWarning, match='column "user" is unknown .* in training'):
        model.predict(rows.assign(user="new" + rows["user"].astype(str)))


def test_a_stored_model_without_a_profile_refuses_a_changed_column(refused, tmp_path):
    stored = ROOT / "tests" / "stored" / "1"
    rows = pd.read_csv(stored / "clicks.csv")
    rows.assign(price=rows["price"] * 100, item=None).to_csv(tmp_path / "a.csv", index=False)
    reason = refused("predict", stored / "export", tmp_path / "a.csv", "--out", tmp_path / "b.csv")
    assert '"price" has changed its unit' in reason
    assert '"item" has gone empty' in reason


CHANGES = {
    "price": (lambda rows: rows["price"] * 100, "has changed its unit"),
    "site": (lambda rows: None, "has gone empty"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_column_is_refused_before_any_work(
    prectr, refused, fitted, tmp_path, no_report, name
):
    change, cause = CHANGES[name]
    rows, path = draw(1200, 2).assign(**{name: change}), tmp_path / "tuesday.csv"
    rows.to_csv(path, index=False)
    scores, updated = tmp_path / "scores.csv", tmp_path / "updated"
    commands = (
        ["predict", fitted, path, "--out", scores],
        ["evaluate", fitted, path],
        ["fit", path, "--init-from", fitted, "--out", updated],
    )
    for command in commands:
        reason = refused(*command)
        assert f'{path}: column "{name}" {cause}' in reason
        assert "--allow-skew" in reason
    assert not scores.exists()
    assert not list(updated.rglob("*.parquet"))
    for load, call in ((library.load, "predict"), (library.load_encoder, "encode")):
        with pytest.raises(library.UserError, match=f'"{name}" {cause}'):
            getattr(load(fitted), call)(rows)
        with pytest.warns(UserWarning, match=f'"{name}" {cause}'):
            getattr(load(fitted, allow_skew=True), call)(rows)
    for command in commands:
        assert f'"{name}" {cause}' in prectr(*command, "--allow-skew").err
    assert len(pd.read_csv(scores)) == len(rows)
    assert "allow" not in json.dumps(json.loads((updated / "run.json").read_text())["settings"])
    assert cause not in prectr("predict", updated, path, "--out", scores).err


def test_one_special_file_among_many_is_scored(prectr, fitted, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    for number in range(5):
        rows = draw(200, number + 1)
        rows = rows if number else rows.assign(site=None, price=rows["price"] * 100)
        rows.to_csv(folder / f"{number}.csv", index=False)
    prectr("predict", fitted, folder, "--out", tmp_path / "scores.csv")
    prectr("evaluate", fitted, folder)


def refusals(context, run, inputs, out):
    """Return what predict, and preparing for the run, say of each input."""
    encoder, settings, said = Encoder.load(run), DataSettings(label="click"), []
    for paths in inputs:
        preparation = Preparation({"test": paths}, settings, True, encoder, context)
        for work in (
            partial(predict, PredictRequest(run, paths, f"{out}/scores.csv"), context),
            partial(preparation.write, f"{out}/data"),
        ):
            try:
                work()
                said.append(None)
            except library.UserError as error:
                said.append(str(error))
    return said


def test_ranks_judge_their_rows_together(fitted, tmp_path):
    files = {"usual": draw(600, 1), "special": draw(100, 2).assign(site=None)}
    files |= {f"few{n}": draw(20, 3 + n).assign(site=None) for n in range(2)}
    for name, rows in files.items():
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    paths = [f"{tmp_path}/{name}.csv" for name in files]
    for said in on_ranks(2, refusals, fitted, [paths[:2], paths[2:]], str(tmp_path)):
        assert said[:2] == [None, None]
        assert all('"site" has gone empty' in reason for reason in said[2:])
