"""Importance under a budget against a full permutation of a known model, and names of periods."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score
from support import schema_of

from prectr.pipeline.data.dataset import Dataset, write_rows
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.distributed.group import SINGLE_PROCESS
from prectr.pipeline.metrics.review import rows as sampled_rows
from prectr.pipeline.metrics.review.importance import importances
from prectr.pipeline.metrics.review.periods import periods
from prectr.pipeline.metrics.review.rows import SampledRows
from prectr.pipeline.metrics.score_sample import ScoreSample

ROWS, FIELDS = 20_000, 200


def known_model(ids):
    """Two fields matter, and so does a flag that few rows have. All others add a little noise."""
    return -3 + 1.2 * (ids[7] - 1.5) + 0.5 * (ids[90] - 1.5) + 4 * ids[150] + 0.002 * sum(ids[:7])


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    random, folder = np.random.default_rng(0), str(tmp_path_factory.mktemp("wide"))
    ids = random.integers(0, 4, (FIELDS, ROWS), np.int32)
    ids[150] = random.random(ROWS) < 0.01
    logits = known_model(ids).astype(np.float32)
    clicked = random.random(ROWS) < expit(logits)
    schema = schema_of(*[[1] * 4] * FIELDS)
    written = write_rows(folder, schema, map(pa.array, ids), pa.array(clicked.astype(np.int8)))
    sample = ScoreSample(np.arange(ROWS), clicked, logits, np.zeros(ROWS, np.int64))
    return Dataset.of(folder, schema, written), sample, ids


@pytest.mark.parametrize("weighted", [False, True])
def test_a_small_budget_finds_what_matters_among_many_fields(wide, weighted):
    split, sample, ids = wide
    weights = np.where(ids[7] == 3, 3.0, 1.0) * (ids[0] > 0) if weighted else None
    sample, scored = sample._replace(weight=weights), []

    def score(rows):
        scored.append(len(rows))
        batch = pa.concat_batches([rows.read(group) for group in rows.groups])
        return known_model([column.to_numpy() for column in batch.columns]).astype(np.float32)

    rows = SampledRows.read(split, [sample], SINGLE_PROCESS)
    found = importances(split, rows, sample, score, budget=16_000)
    assert sum(scored) <= 16_000 + 32
    assert {own["field"] for own in found[:3]} == {"field7", "field90", "field150"}
    assert all(abs(own["logloss_rise"]["mean"]) < 0.002 for own in found[3:])
    shares = None if weights is None else weights / weights.sum()
    for own in found[:3]:
        shuffled, field = ids.copy(), int(own["field"].removeprefix("field"))
        shuffled[field] = np.random.default_rng(1).choice(ids[field], ROWS, p=shares)
        scores = expit([sample.logit, known_model(shuffled)])
        losses = [log_loss(sample.clicked, s, sample_weight=weights) for s in scores]
        aucs = [roc_auc_score(sample.clicked, s, sample_weight=weights) for s in scores]
        for key, full in (("logloss_rise", losses[1] - losses[0]), ("auc_drop", aucs[0] - aucs[1])):
            reach = own[key]["high"] - own[key]["mean"]
            assert abs(own[key]["mean"] - full) < 1.5 * reach < full


def test_wide_rows_are_thinned_evenly(wide, monkeypatch):
    split, sample, ids = wide
    monkeypatch.setattr(sampled_rows, "MAX_BYTES", 4 * FIELDS * 1000)
    rows = SampledRows.read(split, [sample], SINGLE_PROCESS)
    assert 900 < len(rows.numbers) <= 1000
    assert np.diff(rows.numbers).max() < 60
    assert rows.stored["f7"].to_pylist() == ids[7][rows.numbers].tolist()


@pytest.mark.parametrize(
    ("role", "cells", "expected"),
    [
        (
            "time",
            ["2024-03-01 10:05", None, "2024-03-01 09:00"],
            {"2024-03-01 09:00": [2], "2024-03-01 10:05": [0]},
        ),
        (
            "time",
            [f"2024-03-{day:02}" for day in range(3, 12)],
            {"2024-02-26": [0], "2024-03-04": [*range(1, 8)], "2024-03-11": [8]},
        ),
        ("time", ["1969-12-31", "soon", "2024-01-01"], {"1969-12-31": [0], "2024-01-01": [2]}),
        ("number", ["10", "9", "10"], {"9": [1], "10": [0, 2]}),
        ("number", ["a", None], {}),
    ],
)
def test_periods(role, cells, expected):
    found = periods(Column(name="t", role=role), pa.array(cells, pa.large_string()))
    assert [(name, rows.tolist()) for name, rows in found] == list(expected.items())
