"""Labels as words or ratings, and the split of rare clicks."""

import random
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import on_ranks, snapshot
from support.logs import as_csv, decoded

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.prepare.splits.layout import permute
from prectr.pipeline.data.readers import files
from prectr.pipeline.jobs.prepare import prepare


@pytest.fixture
def labelled(saved):
    def save(labels, name="a.csv"):
        rows = ([label, i % 7, i] for i, label in enumerate(labels))
        return saved(name, as_csv([["click", "k", "n"], *rows]))

    return save


@pytest.mark.parametrize(
    ("setting", "meanings"),
    [
        (">50K", {">50K": 1, " >50k": 1, "<=50K": 0, "": None}),
        ("4,5", {"1": 0, "3.5": 0, "4.0": 1, "5": 1, "NaN": None}),
        ("click,achète", {"Click": 1, "ache\u0300te": 1, "none": 0, "view": 0}),
        ("1", {"-1": 0, "0": 0, "1": 1, "True": 1}),
        ("0", {"0": 1, "1": 0}),
    ],
)
def test_positive_labels(prepare_clicks, labelled, setting, meanings):
    labels = random.Random(0).choices(list(meanings), k=200)
    folder, _ = prepare_clicks(labelled(labels), f"data.positive={setting}")
    assert decoded(folder)["label"] == [meanings[label] for label in labels]


def test_positive_labels_may_be_numbers_in_toml(prepare_clicks, labelled, saved):
    toml = saved("a.toml", "[data]\npositive = [4, 5]\n")
    folder, printed = prepare_clicks(labelled([1, 2, 4, 5] * 50), "--config", toml)
    assert decoded(folder)["label"] == [0, 0, 1, 1] * 50
    assert 'count as no click: "1", "2".' in printed


def test_mistakes_about_labels_name_the_setting(refuse_clicks, labelled):
    path = labelled([1, 2, 4, 5] * 50)
    assert "data.positive" in refuse_clicks(path)
    assert 'names "6", which no row has' in refuse_clicks(path, "data.positive=5,6")
    assert "data.positive" in refuse_clicks(path, "data.positive=1,2,4,5")


def rare(clicks, rows=1000, label=1):
    chosen = set(random.Random(clicks).sample(range(rows), clicks))
    return [label if row in chosen else 1 - label for row in range(rows)]


@pytest.mark.parametrize(("clicks", "label"), [(3, 1), (8, 1), (8, 0)])
def test_rare_labels_reach_every_split(prepare_clicks, labelled, clicks, label):
    labels, kept = np.array(rare(clicks, label=label)), 0
    for seed in range(10):
        folder, printed = prepare_clicks(labelled(labels), f"data.split_seed={seed}")
        splits = [pq.read_table(folder / name) for name in ("valid", "test", "train")]
        assert list(map(len, splits)) == [100, 100, 800]
        assert all(set(split["label"].to_pylist()) == {0, 1} for split in splits)
        assert decoded(folder)["label"] == labels.tolist()
        rows = np.hstack([split["row"] for split in splits])
        at_random = permute(np.arange(1000), 1000, seed).argsort()
        was_fine = all(label in part for part in np.split(labels[at_random], [100, 200]))
        assert (rows == at_random).all() == was_fine == ("stratified" not in printed)
        kept += was_fine
    assert 0 < kept < 10 or clicks == 3


def prepare_in_pieces(context, paths, out):
    with patch.object(files, "CHUNK_CELLS", 16 * 100 * context.size):
        prepare({"train": paths}, DataSettings(label="click"), out, context)


def test_ranks_agree_on_a_stratified_split(prepare_clicks, labelled, tmp_path):
    labels = [label if label or row % 9 else "" for row, label in enumerate(rare(3))]
    paths = [str(labelled(labels[k::3], f"{k}.csv")) for k in range(3)]
    alone, printed = prepare_clicks(*paths)
    assert "stratified" in printed
    on_ranks(2, prepare_in_pieces, paths, str(tmp_path / "two"))
    assert sorted(snapshot(alone).values()) == sorted(snapshot(tmp_path / "two").values())


def test_clicks_too_rare_to_split_get_a_way_out(refuse_clicks, labelled):
    assert "--valid and --test" in refuse_clicks(labelled(rare(2)))
    early = labelled([1] * 9 + [0] * 200)
    assert "Give data.split_by= for" in refuse_clicks(early, "data.split_by=n")
