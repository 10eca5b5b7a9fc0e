"""Exports, ONNX, the Python interface, and `predict` with copied columns and on several ranks."""

import datetime
import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from support import QUICK, on_ranks, read_csv, read_scores, schema_of, settings, slow, snapshot

import prectr as library
from prectr.modules.inference.backbone import Jagged, WholeTable, table_widths
from prectr.modules.inference.model import InferenceModel
from prectr.modules.interactions import INTERACTIONS
from prectr.pipeline.config.loading import read_settings
from prectr.pipeline.data.readers import files as raw
from prectr.pipeline.errors import UserError
from prectr.pipeline.serving import onnx
from prectr.pipeline.serving.file_scorer import PredictRequest
from prectr.pipeline.serving.loading import new_interaction
from prectr.pipeline.serving.predict import predict

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def frame(log):
    rows = pd.read_csv(log)
    rows.insert(3, "tags", [[f"t{j}" for j in range(i % 4)] for i in range(len(rows))])
    return rows


@pytest.fixture(scope="module")
def fitted(frame, tmp_path_factory):
    """With a bag, a further table, and pretraining tables that an export must leave out."""
    given = read_settings(None, [*QUICK, "model.name=deepfm", "pretrain.objective=mfp"])
    return library.fit(frame, label="click", out=tmp_path_factory.mktemp("fitted"), settings=given)


def test_fit_and_load_give_the_run_s_result(fitted, frame):
    before = torch.get_rng_state()
    model = library.load(fitted)
    assert torch.equal(before, torch.get_rng_state())
    assert not torch.distributed.is_initialized()
    test = frame.iloc[pq.read_table(f"{fitted.folder}/data/test")["row"].to_numpy()]
    assert roc_auc_score(test["click"], model.predict(test)) == pytest.approx(fitted.test["auc"])
    assert np.mean(model.predict(test)) / test["click"].mean() == pytest.approx(
        fitted.test["calibration"]
    )
    q, logits = model.embed(test).astype(float), -np.log(1 / model.predict(test) - 1)
    assert np.linalg.lstsq(np.c_[q, np.ones(len(q))], logits)[0] @ np.r_[q[0], 1] == pytest.approx(
        logits[0], abs=1e-4
    )
    assert (model.predict([]).shape, model.embed(test[:0]).shape) == ((0,), (0, q.shape[1]))


def test_rows_in_any_form_score_alike(prectr, fitted, frame, tmp_path):
    model, rows = library.load(fitted), frame[:300]
    rows.assign(tags=rows["tags"].str.join("|")).to_csv(tmp_path / "rows.csv", index=False)
    prectr("predict", fitted.folder, tmp_path / "rows.csv", "--out", tmp_path / "scores.csv")
    typed = rows.assign(time=pd.to_datetime(rows["time"]), user=rows["user"].astype(float))
    typed = typed.astype({"site": "category", "item": "Int64"})
    dicts = typed.to_dict("records")
    gappy = [{f" {k.upper()}": v for k, v in row.items() if v == v} for row in dicts[:150]]
    for form in (
        rows,
        typed.iloc[:, ::-1],
        pa.table(typed),
        pa.record_batch(rows),
        dicts,
        gappy + dicts[150:],
    ):
        np.testing.assert_allclose(
            model.predict(form), read_scores(tmp_path / "scores.csv"), atol=1e-6
        )
    with ThreadPoolExecutor(4) as threads:
        singly = np.hstack(list(threads.map(model.predict, ([row] for row in dicts[:40]))))
    np.testing.assert_allclose(singly, model.predict(dicts[:40]), atol=1e-6)
    with pytest.warns(UserWarning, match='"free" in column "price"'):
        model.predict([dicts[0] | {"price": "free"}])
    for bad, cause in (
        ([{"user": 1}], 'no column "time"'),
        (dicts[0], "list of dicts"),
        ([dicts[0] | {"USER": 1}], "two columns"),
    ):
        with pytest.raises(library.UserError, match=cause):
            model.predict(bad)


@pytest.mark.filterwarnings("ignore:.*leading zeros")
def test_a_value_has_one_id_however_it_arrives(prectr, tmp_path):
    long, day = 2**63 + 1, datetime.date(2024, 1, 2)
    codes = [
        "17",
        "017",
        "1.5",
        "1.50",
        "true",
        "1e3",
        "1000",
        str(long),
        str(long + 1),
        str(10**16),
        str(day),
    ]
    (tmp_path / "a.csv").write_text("\n".join(["code", *codes]))
    prectr("prepare", tmp_path / "a.csv", "--out", tmp_path / "data", "data.min_count=1")
    encoder, ids = (
        library.load_encoder(tmp_path / "data"),
        {c: 2 + sorted(codes).index(c) for c in codes},
    )
    for text, values in {
        "17": [17, 17.0, "17.0", " 17 ", np.int8(17), np.float32(17), Decimal("17.00"), b"17"],
        "true": [True, "True", "TRUE", np.True_],
        "1.5": [1.5],
        str(long): [np.uint64(long), Decimal(long)],
        str(10**16): [1e16],
        str(day): [day],
        None: [None, float("nan"), "", pd.NA, pd.NaT],
    }.items():
        for value in values:
            column = pa.array([value], from_pandas=True)
            forms = [[{"code": value}], pd.DataFrame({"code": [value]}), pa.table({"code": column})]
            forms.append(pa.table({"code": column.take([0] * 100)}))
            if not pa.types.is_null(column.type):
                forms.append(pa.table({"code": column.dictionary_encode()}))
            assert [encoder.encode(own)["ids"][0, 0] for own in forms] == [ids.get(text, 0)] * len(
                forms
            )
    mixed = encoder.encode([{"code": own} for own in (*codes, long + 1, 1.5)])["ids"][:, 0]
    assert mixed.tolist() == [*ids.values(), ids[str(long + 1)], ids["1.5"]]


@pytest.mark.parametrize("int8", [False, True])
def test_an_export_stands_alone(prectr, fitted, frame, tmp_path, monkeypatch, int8):
    run, out = shutil.copytree(fitted.folder, tmp_path / "run"), tmp_path / "export"
    monkeypatch.setattr("prectr.pipeline.serving.loading.FILE_BYTES", 1024)
    prectr("export", run, "--out", out, "--onnx", *["--int8"] * int8)
    shutil.rmtree(run)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    tensors = load_file(out / "model.safetensors")
    parts = {name.partition(".")[0] for name in tensors}
    assert parts == {"tables", "embedder", "interaction", "head", "calibration"}
    assert tensors["tables.embeddings.rows"].dtype == (torch.int8 if int8 else torch.float32)
    expected, found = (library.load(own).predict(frame) for own in (fitted, out))
    assert np.abs(found - expected).max() <= (0.005 if int8 else 0)
    aucs = [roc_auc_score(frame["click"], own) for own in (expected, found)]
    assert aucs[0] == pytest.approx(aucs[1], abs=0.0005)
    session = onnxruntime.InferenceSession(out / "model.onnx")
    for rows in (1, 500):
        score, q = session.run(None, library.load_encoder(out).encode(frame[:rows]))
        np.testing.assert_allclose(score, found[:rows], atol=1e-5)
        np.testing.assert_allclose(q, library.load(out).embed(frame[:rows]), atol=1e-4)
    assert str(sys.prefix).encode() not in (out / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    "name",
    [name if name in ("autoint+", "fgcnn", "xdeepfm") else slow(name) for name in INTERACTIONS],
)
def test_every_model_in_onnx(tmp_path, name):
    schema, config = (
        schema_of(*[[1] * 9] * 4, bags=[1]),
        settings(model__name=name, model__embedding_dim=4),
    )
    interaction = new_interaction(config, schema)
    widths = table_widths(config.model.table_width, interaction)
    tables = {
        table: WholeTable(torch.randn(36, width) / 2, None) for table, width in widths.items()
    }
    network = InferenceModel(schema, tables, interaction).eval().requires_grad_(False)
    (tmp_path / "a.onnx").write_bytes(onnx.serialised(network, schema, str(tmp_path / "none"), {}))
    ids, bags = torch.randint(9, (2, 3)), np.array([[4, -1], [2, 7]])
    inputs = {"ids": ids.numpy(), "f1": bags}
    (found,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(["score"], inputs)
    logits, _ = network(ids, Jagged(torch.tensor([4, 2, 7]), torch.tensor([1, 2])))
    np.testing.assert_allclose(found, logits[:, 0].sigmoid(), atol=1e-5)


def test_the_encoder_needs_no_torch(run):
    code = (
        f"import prectr, sys; prectr.load_encoder({str(run)!r}); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_prepare_needs_no_torch(log, tmp_path):
    arguments = ["prepare", str(log), "--label", "click", "--out", str(tmp_path / "prepared")]
    code = (
        "import sys; from prectr.launch.cli import main;"
        f" assert main({arguments!r}) == 0; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_bad_exports(prectr, refused, run, log, tmp_path):
    before, out = snapshot(run), tmp_path / "export"
    assert "would replace" in refused("export", run, "--out", run)
    assert snapshot(run) == before
    prectr("export", run, "--out", out)
    manifest, command = (
        json.loads((out / "export.json").read_text()),
        ["predict", out, log, "--out", tmp_path / "s"],
    )
    for change, cause in (
        ({"format_version": 99}, "newer prectr"),
        ({"digest": "0"}, "model.safetensors is damaged"),
        ({"fingerprint": "0"}, "another vocabulary"),
        ({"settings": manifest["settings"] | {"model.hidden": [16, 16]}}, "another model"),
        ({"settings": {"model.name": "this:Net"}}, "--allow-import"),
    ):
        (out / "export.json").write_text(json.dumps(manifest | change))
        assert cause in refused(*command)
    assert "this" not in sys.modules


def test_copied_columns_stay_as_they_were(prectr, refused, run, log, tmp_path):
    ids = ["007", 'a,"b"\nc', "=1+1", "-5", "-x", None, str(2**70)]
    rows = pd.read_csv(log)[: len(ids)].assign(**{"@id": ids, "n": 2**62 + np.arange(len(ids))})
    rows.to_parquet(tmp_path / "rows.parquet")
    command = "predict", run, tmp_path / "rows.parquet", "--keep", "@id, N", "--out"
    prectr(*command, tmp_path / "a.parquet")
    copied = pq.read_table(tmp_path / "a.parquet").to_pydict()
    assert (copied["@id"], copied["N"]) == (ids, rows["n"].tolist())
    assert "3 cells that a spreadsheet" in prectr(*command, tmp_path / "a.csv").err
    text, numbers, scores = zip(*read_csv(tmp_path / "a.csv"), strict=True)
    assert text == ("'@id", "007", ids[1], "'=1+1", "-5", "'-x", "", ids[-1])
    assert (list(map(int, numbers[1:])), list(map(float, scores[1:]))) == (
        copied["N"],
        copied["score"],
    )
    assert 'no column "x"' in refused(*command, tmp_path / "b.csv", "--keep", "x")
    assert "each column once" in refused(*command, tmp_path / "b.csv", "--keep", "Score")


def predict_in_chunks(context, run, requests):
    raw.CHUNK_CELLS, outcomes = 16 * 200, []
    for paths, out in requests:
        try:
            outcomes.append(predict(PredictRequest(run, paths, out, ["user"]), context))
        except UserError as error:
            outcomes.append(str(error))
    return outcomes


def test_predict_on_three_ranks_keeps_the_order(prectr, run, log, tmp_path):
    (out := tmp_path / "out").mkdir()
    (other := tmp_path / "other.csv").write_text("".join(log.read_text().splitlines(True)[:500]))
    (bad := tmp_path / "bad.csv").write_text(log.read_text() + "1,2\n")
    inputs = [[log], [other, log], [log, other, other, log], [log, bad]]
    requests = [(list(map(str, own)), str(out / f"{i}.csv")) for i, own in enumerate(inputs)]
    for *done, failed in on_ranks(3, predict_in_chunks, str(run), requests):
        assert (done, "ragged row" in failed) == ([None] * 3, True)
    assert sorted(path.name for path in out.iterdir()) == ["0.csv", "1.csv", "2.csv"]
    for paths, written in requests[:3]:
        prectr("predict", run, *paths, "--keep", "user", "--out", tmp_path / "alone.csv")
        pd.testing.assert_frame_equal(
            pd.read_csv(written), pd.read_csv(tmp_path / "alone.csv"), atol=1e-6
        )
