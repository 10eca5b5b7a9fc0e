"""The presets and default settings on real logs."""

import csv
import gzip
import json

from support import QUICK, read_scores

from prectr.pipeline.data.encoder import Encoder


def auc(run):
    return json.loads((run / "result.json").read_text())["test"]["auc"]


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
