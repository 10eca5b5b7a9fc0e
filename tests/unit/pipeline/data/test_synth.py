import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import normalized_mutual_info_score, roc_auc_score

from prectr.pipeline.data import synth


def test_the_printed_auc_is_that_of_the_true_probabilities(prectr, tmp_path, monkeypatch):
    monkeypatch.setattr(synth, "_CHUNK_ROWS", 3000)
    out = tmp_path / "log.parquet"
    printed = prectr("synth", "--rows", 10_000, "--features", 5000, "--out", out).out
    log = synth._Log(10_000, 5000, 0)
    truth = np.concatenate([log.chunk(start)[1] for start in range(0, 10_000, 3000)])
    clicks = pq.read_table(out)["click"].to_numpy()
    assert float(printed.split()[-1]) == pytest.approx(roc_auc_score(clicks, truth), abs=1e-4)
    assert clicks.mean() == pytest.approx(truth.mean(), abs=0.02)
    assert sum(log.sizes.values()) == 5000


def test_fields_are_long_tailed_and_correlated(prectr, tmp_path):
    prectr("synth", "--rows", 20_000, "--features", 10**9, "--out", tmp_path / "log.csv.gz")
    table = pyarrow.csv.read_csv(tmp_path / "log.csv.gz").to_pydict()
    counts = np.unique(table["user"], return_counts=True)[1]
    assert counts.max() > 500
    assert (counts == 1).mean() > 0.8
    frequent = np.array(table["user"]) < 20
    user, device, slot = (np.array(table[name])[frequent] for name in ("user", "device", "slot"))
    assert normalized_mutual_info_score(user, device) > 0.5
    assert normalized_mutual_info_score(user, slot) < 0.05


def test_the_seed_decides_the_log(prectr, tmp_path):
    logs = []
    for seed in (0, 0, 1):
        prectr("synth", "--rows", 50, "--seed", seed, "--out", tmp_path / "log.csv")
        logs.append((tmp_path / "log.csv").read_text())
    assert logs[0] == logs[1] != logs[2]


def test_a_ranking_log_adds_a_conversion_a_weight_and_a_vector_to_the_same_rows(prectr, tmp_path):
    prectr("synth", "--rows", 2000, "--out", tmp_path / "plain.csv")
    prectr("synth", "--rows", 2000, "--ranking", "--out", tmp_path / "log.csv")
    plain, rows = (pd.read_csv(tmp_path / name) for name in ("plain.csv", "log.csv"))
    pd.testing.assert_frame_equal(rows.drop(columns=["buy", "weight", "content"]), plain)
    assert 0 < rows["buy"].sum() == (rows["buy"] & rows["click"]).sum() < rows["click"].sum()
    assert rows["weight"].between(0.5, 2).all()
    assert rows.groupby("item")["content"].nunique().max() == 1
    command = "prepare", tmp_path / "log.csv", "--label", "click,buy", "--out", tmp_path / "data"
    assert "vector of 8" in prectr(*command).err
