"""An export and a report name no person, and an export still scores as its run does."""

import json
import re
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from safetensors.numpy import load_file
from support import ROOT, SMALL, snapshot

import prectr as library
from prectr.launch.cli import main
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.vocabulary_file import mapped, write_mappable


def draw(rows, seed):
    """Most people have a few rows. Every raw value that is text has an @."""
    random = np.random.default_rng(seed)
    people, shops = (random.random(rows) ** 3 * 600).astype(int), random.integers(6, size=rows)
    age = random.normal(40, 9, rows).round(2).astype(object)
    age[::33] = [f"ask@{number % 2}" for number in range(len(age[::33]))]
    return pd.DataFrame(
        {
            "user": [f"someone{n}@mail.test" for n in people],
            "shop": [f"shop@{n if row % 50 else 'rare'}" for row, n in enumerate(shops)],
            "friends": [f"pal@{a}|pal@{b}" for a, b in random.integers(300, size=(rows, 2))],
            "shop_history": [f"shop@{a}|shop@{b}" for a, b in random.integers(9, size=(rows, 2))],
            "age": age.astype(str),
            "click": (random.random(rows) < 0.1 + 0.6 * ((people + shops) % 2)).astype(int),
        }
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    draw(3000, 0).to_csv(folder / "log.csv", index=False)
    fit = ["fit", f"{folder}/log.csv", "--label", "click", "--out", f"{folder}/run", *SMALL]
    assert (
        main([*fit, "pretrain.objective=none", "finetune.epochs=1", "data.columns.friends=bag"])
        == 0
    )
    for name, flags in (("export", []), ("int8", ["--int8"])):
        assert main(["export", f"{folder}/run", "--out", f"{folder}/{name}", *flags]) == 0
    return folder


def vocabulary(folder):
    return pd.read_parquet(folder / "encoder" / "vocabulary.parquet")


def test_no_file_of_an_export_holds_a_raw_value(folder):
    roles = [column.role for column in Encoder.load(str(folder / "run")).columns]
    assert roles == ["category", "category", "bag", "sequence", "number"]
    assert "ask@0" in (folder / "run" / "encoder" / "encoder.json").read_text()
    for name in ("export", "int8"):
        assert not vocabulary(folder / name)["value"].str.contains("@").any()
        for content in snapshot(folder / name).values():
            assert not any(word in content for word in (b"someone", b"shop@", b"pal@", b"ask@"))


def test_two_exports_share_no_digest(folder):
    first, second = (vocabulary(folder / name).query("field < 4") for name in ("export", "int8"))
    assert first["value"].nunique() > 500
    assert not set(first["value"].dropna()) & set(second["value"])


def test_a_rare_value_has_no_count(folder):
    run, export = (vocabulary(folder / n).query("field < 4 and id > 1") for n in ("run", "export"))
    rare = run["count"] < 20
    assert 0.5 < rare.mean() < 1
    assert not export["count"][rare].any()
    np.testing.assert_allclose(export["count"][~rare], run["count"][~rare], atol=5)


def test_the_target_statistics_hold_no_exact_tally_of_a_rare_value(folder):
    stored = load_file(folder / "export" / "model.safetensors")
    state = {name.removeprefix("side_inputs.statistics."): stored[name] for name in stored}
    assert [name for name in state if "tallies" in name] == ["tallies"]
    counts = vocabulary(folder / "run").query("field == 0")["count"].to_numpy()
    keys, rows = state["index.keys"][1:], state["tallies"][1:, 0, 0]
    users, rows = keys[keys >> 56 == 0] % 2**28, rows[keys >> 56 == 0]
    assert (np.diff(keys) > 0).all()
    rare = counts[users] < 20
    assert len(set(counts[users][rare])) > 12
    assert len(set(rows[rare])) == 3
    assert (rows[rare] % 1 > 0).all()


def test_an_export_scores_as_its_run_in_bulk_and_row_by_row(folder):
    rows = draw(400, 1)
    rows.loc[:5, ["user", "friends", "age"]] = [None, "new|pal@1", "ask@9"]
    run, export = (library.load(folder / name) for name in ("run", "export"))
    with pytest.warns(UserWarning, match="ask@9"):
        expected, found = run.predict(rows), export.predict(rows)
    assert np.array_equal(found, expected)
    records = rows.to_dict("records")
    for number in (33, 66, *range(6, 20)):
        assert export.predict([records[number]]) == pytest.approx(expected[number], abs=1e-6)


def test_onnx_loads_quietly_and_scores_as_the_run(folder, tmp_path, capfd):
    assert main(["export", str(folder / "run"), "--out", str(tmp_path / "onnx"), "--onnx"]) == 0
    assert "side_inputs.statistics.aliases" in load_file(tmp_path / "onnx" / "model.safetensors")
    rows, session = draw(400, 1), onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx")
    assert "W:onnxruntime" not in capfd.readouterr().err
    (found,) = session.run(["score"], library.load_encoder(tmp_path / "onnx").encode(rows))
    np.testing.assert_allclose(found, library.load(folder / "run").predict(rows), atol=1e-5)


def test_a_server_s_mapped_vocabularies_give_the_run_s_ids(folder, tmp_path):
    run, export = (Encoder.load(str(folder / name)).vocabularies for name in ("run", "export"))
    write_mappable(str(tmp_path / "mapped"), export)
    for raw, digested in zip(run[:4], mapped(str(tmp_path / "mapped")), strict=False):
        ids = list(range(2, 2 + len(raw.values)))
        assert digested.ids_of(raw.values).tolist() == ids
        assert list(map(digested.id_of, [*raw.values.to_pylist(), None, "x"])) == [*ids, 0, 1]


@pytest.mark.parametrize("release", ["1", "2"])
def test_the_export_of_a_stored_run_holds_no_raw_value(prectr, tmp_path, release):
    run = shutil.copytree(ROOT / "tests" / "stored" / release / "run", tmp_path / "run")
    prectr("export", run, "--out", tmp_path / "export")
    users = set(pd.read_csv(ROOT / "tests" / "stored" / release / "clicks.csv", dtype=str)["user"])
    raw, digests = (
        set(vocabulary(tmp_path / name).query("field == 4")["value"]) for name in ("run", "export")
    )
    assert len(users & raw) > 5
    assert not users & digests


def test_a_report_names_only_common_values_of_small_fields_unless_asked(prectr, folder):
    for name in ("report.html", "report.json", "review.json", "result.json"):
        assert not re.search("someone|pal@|ask@|shop@rare", (folder / "run" / name).read_text())
    slices = json.loads((folder / "run" / "report.json").read_text())["slices"]
    assert {part["slice"] for part in slices["shop"]} > {f"shop@{n}" for n in range(6)}
    assert all(
        sum(part["rows"] for part in slices[name]) == 300 for name in ("user", "shop", "age")
    )
    asked = prectr("evaluate", folder / "run", "--slice-by", "user,shop,age").out
    assert all(value in asked for value in ("someone0@mail.test", "shop@rare", "ask@"))


def test_a_vocabulary_that_stays_in_its_file_is_exported_alike(
    prectr, folder, tmp_path, monkeypatch
):
    for name, size in (("WHOLE_UP_TO", 100), ("SMALL_FIELD", 50), ("BLOCK", 64)):
        monkeypatch.setattr(f"prectr.modules.fields.counts.{name}", size)
    prectr("export", folder / "run", "--out", tmp_path / "export")
    rows = draw(400, 1)
    expected, found = (
        library.load(parent / "export").predict(rows) for parent in (folder, tmp_path)
    )
    assert np.array_equal(found, expected)
