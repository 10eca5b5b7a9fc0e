"""The presets and the default settings on real logs."""

import csv
import gzip
import json

import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score
from support import QUICK, read_scores

from prectr.pipeline.data.encoding.encoder import Encoder

pytestmark = pytest.mark.usefixtures("no_report")
BRIEF = ["pretrain.epochs=1", "finetune.epochs=2"]
SCRATCH = ["pretrain.objective=none", "finetune.epochs=3", "model.hidden=32"]


def auc(run):
    return json.loads((run / "result.json").read_text())["test"]["auc"]


@pytest.mark.slow
def test_criteo(prectr, public_data, tmp_path):
    data, run = public_data / "criteo" / "train.txt.gz", tmp_path / "run"
    prectr("fit", data, "--preset", "criteo", "--out", run)
    assert auc(run) >= 0.72
    schema = Encoder.load(str(run)).schema
    assert len(schema.fields) == 39
    assert min(field.counts[2:].min(initial=99) for field in schema.fields) == 10

    lines = gzip.decompress(data.read_bytes()).decode().splitlines(keepends=True)[:500]
    (tmp_path / "labelled.txt").write_text("".join(lines))
    (tmp_path / "new.txt").write_text("".join(line.partition("\t")[2] for line in lines))
    for name in ("labelled", "new"):
        prectr("predict", run, tmp_path / f"{name}.txt", "--out", tmp_path / f"{name}.csv")
    assert len(read_scores(tmp_path / "new.csv")) == 500
    assert (tmp_path / "new.csv").read_text() == (tmp_path / "labelled.csv").read_text()


@pytest.mark.slow
def test_avazu(prectr, public_data, tmp_path):
    folder, run = public_data / "avazu", tmp_path / "run"
    prectr("fit", folder / "train.csv.gz", "--preset", "avazu", "--out", run)
    assert auc(run) >= 0.69
    assert len(Encoder.load(str(run)).schema.fields) == 25
    prectr("predict", run, folder / "unlabelled.csv.gz", "--out", tmp_path / "scores.csv")
    assert len(read_scores(tmp_path / "scores.csv")) == 9999
    command = ["pretrain", folder / "unlabelled.csv.gz", "--preset", "avazu", *QUICK]
    assert "9,999 rows, unlabelled" in prectr(*command, "--out", tmp_path / "backbone").err


def test_frappe_s_integers_are_categories(prectr, public_data, tmp_path):
    data = public_data / "frappe" / "train.csv.gz"
    prectr("prepare", data, "data.drop=label", "data.min_count=1", "--out", tmp_path)
    with gzip.open(data, "rt") as file:
        columns = list(zip(*csv.reader(file), strict=True))[1:]
    found = [own.values.to_pylist() for own in Encoder.load(str(tmp_path)).vocabularies]
    assert found == [sorted(set(column[1:])) for column in columns]


def test_frappe_as_libfm_equals_frappe_as_csv(prectr, public_data, tmp_path):
    for name in ("test.csv.gz", "frappe.test.libfm.gz"):
        data, run = public_data / "frappe" / name, tmp_path / name
        printed = prectr("fit", data, "--preset", "frappe", "--out", run, *SCRATCH).err
        assert "valid: 5,772 rows" in printed
        prectr("predict", tmp_path / "test.csv.gz", data, "--out", tmp_path / f"{name}.csv")
    assert auc(tmp_path / "test.csv.gz") == auc(run) > 0.85
    assert (tmp_path / "test.csv.gz.csv").read_text() == (tmp_path / f"{name}.csv").read_text()


@pytest.mark.slow
def test_ml_tag_as_libfm_equals_ml_tag_as_csv(prectr, public_data, tmp_path):
    data = public_data / "ml-tag" / "rows.csv.gz"
    with gzip.open(data, "rt") as file:
        _, *rows = csv.reader(file)
    lines = (f"{2 * int(label) - 1} {':1 '.join(ids)}:1\n" for label, *ids in rows)
    (tmp_path / "rows.libfm").write_text("".join(lines))
    prectr("prepare", tmp_path / "rows.libfm", "--preset", "ml-tag", "--out", tmp_path / "libfm")
    prectr("fit", data, "--preset", "ml-tag", "--out", tmp_path / "run", *SCRATCH)
    assert auc(tmp_path / "run") > 0.75
    for split in ("train", "valid", "test"):
        assert pq.read_table(tmp_path / "libfm" / split) == pq.read_table(
            tmp_path / "run" / "data" / split
        )


def test_ml_1m(prectr, public_data, tmp_path):
    folder, run = public_data / "ml-1m", tmp_path / "run"
    prectr("fit", folder, "--preset", "ml-1m", "--out", run, "model.hidden=32", *BRIEF)
    assert auc(run) > 0.7

    def lines(name):
        return [line.split("::") for line in (folder / name).read_text("latin-1").splitlines()]

    genres = {movie: sorted(own.split("|")) for movie, _, own in lines("movies.dat")}
    ratings, names = (
        lines("ratings.dat"),
        Encoder.load(str(run)).vocabularies[-1].values.to_pylist(),
    )
    test = pq.read_table(run / "data" / "test").to_pydict()
    for row, label, bag in zip(test["row"], test["label"], test["f6"], strict=True):
        _, movie, rating, _ = ratings[row]
        assert (label, [names[i - 2] for i in bag]) == (int(rating) > 3, genres[movie])
    prectr("predict", run, folder / "ratings.dat", "--out", tmp_path / "scores.csv")
    scores = read_scores(tmp_path / "scores.csv")[test["row"]]
    assert roc_auc_score(test["label"], scores) == pytest.approx(auc(run), abs=1e-5)


@pytest.mark.slow
def test_safedriver(prectr, public_data, tmp_path):
    data = public_data / "safedriver" / "train.csv.gz"
    printed = prectr("fit", data, "--preset", "safedriver", "--out", tmp_path, *QUICK).err
    assert "57 fields" in printed
    assert "inferred" not in printed
