"""Target statistics that ranks count and hold in shares, against those of one process."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score
from support import SMALL, fit, logged, make_rows, on_ranks

import prectr as library
from prectr.modules.schema import UNKNOWN
from prectr.modules.side_inputs import rare_bands
from prectr.modules.side_inputs.layer import SideInputs
from prectr.pipeline.checkpoint.state_names import VALUE_TALLIES
from prectr.pipeline.config.loading import read_settings
from prectr.pipeline.data import dataset
from prectr.pipeline.jobs import train as jobs
from prectr.pipeline.training.side_inputs import fitting, keys, sample, tallies
from prectr.pipeline.training.side_inputs.outlook import Outlook

CROSSES = [(0, 0), (1, 1), (2, 2), (3, 3), (0, 1)]
SETTINGS = [*SMALL, "pretrain.objective=none", "finetune.epochs=2", "model.dropout=0"]
SETTINGS += ["model.batch_norm=false", "metrics.importance_rows=0"]


def with_keys_for(context, ids, function, *arguments):
    """Run on a rank of its own, where fields past so many ids are large, and else treated alike."""
    tallies.EMBEDDED_FROM, rare_bands.ROW_BANDS = 0, {}
    keys.SMALL_FIELDS_SHARE = ids / keys.MAX_TALLIES
    return function(context, *arguments)


def counted(context, rows, ids, most_rows):
    """Each rank asks for other rows. It returns their inputs, and its own exact tallies."""
    sample.MAX_ROWS = most_rows
    train = rows.share(0.75)
    outlook = Outlook(train, train, {"train": rows}, is_refit=False)
    state = fitting.fitted(["statistics"], train, outlook, CROSSES, True, context)
    layer = SideInputs(state, rows.schema, 4, 1).statistics
    numbers = torch.arange(600).chunk(context.size)[context.rank]
    own = torch.from_numpy(ids).long()[:, numbers]
    views = layer.folds(numbers, None), None
    found = torch.stack([layer.inputs(layer.tallies_of(own, folds), folds) for folds in views])
    return found.numpy(), layer.values and layer.values.exact.numpy()


def test_ranks_count_every_row_and_each_holds_a_share(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "GROUP_ROWS", 64)
    rows, ids, labels = make_rows(tmp_path, 1000, sizes=(3, 4, 200, 100))
    ids = np.stack(ids)
    ((keyed, nothing),) = on_ranks(1, counted, rows, ids, 1000)
    found, shares = zip(*on_ranks(3, with_keys_for, 20, counted, rows, ids, 200), strict=True)
    assert nothing is None
    assert list(map(len, shares)) == [100, 100, 100]
    np.testing.assert_allclose(np.concatenate(found, -1), keyed, atol=1e-5)
    rate, expected = (labels[:750].sum() + 0.5) / 751, np.zeros((300, 3))
    for field, start in ((3, 0), (2, 100)):
        for row, value in enumerate(ids[field]):
            sums = [1, labels[row] - rate, 0] if row < 750 else [0, 0, 1]
            expected[start + value] += np.multiply(sums, value != UNKNOWN)
    np.testing.assert_allclose(np.concatenate(shares)[..., 0], expected, atol=1e-5)


def write_day(path, day, rows=1500):
    """Each item has a click rate of its own, and each day brings new ones."""
    random = np.random.default_rng(day)
    items = (random.random(rows) ** 2 * 150 * day).astype(int)
    columns = {
        "item": [f"item-{item}" for item in items],
        "user": [f"user-{user}" for user in random.integers(90 + 60 * day, size=rows)],
        "slot": [f"slot-{slot}" for slot in random.integers(3, size=rows)],
        "click": (random.random(rows) < items * 37 % 10 / 10).astype(int),
    }
    pd.DataFrame(columns).to_csv(path, index=False)


def two_days(context, folder, name):
    first = fit(context, {"train": folder / "1.csv"}, folder / f"{name}-1", SETTINGS)
    given = read_settings(None, ["data.label=click"])
    paths, out = {"train": [str(folder / "2.csv")]}, str(folder / f"{name}-2")
    return first, jobs.update(paths, given, str(folder / f"{name}-1"), out, context)


@pytest.mark.slow
def test_a_run_and_its_update_are_the_same_with_large_fields(
    tmp_path, context, prectr, monkeypatch
):
    monkeypatch.setattr(rare_bands, "ROW_BANDS", {})
    for day in (1, 2, 3):
        write_day(tmp_path / f"{day}.csv", day)
    expected = two_days(context, tmp_path, "keyed")
    # One field is large from the start, and the other becomes so in the update.
    found, _ = on_ranks(2, with_keys_for, 170, two_days, tmp_path, "large")
    rows = pd.read_csv(tmp_path / "3.csv")
    for day, (one, other) in enumerate(zip(found, expected, strict=True), 1):
        runs = [tmp_path / f"{name}-{day}" for name in ("large", "keyed")]
        losses = [[line["loss"] for line in logged(run, "finetune")] for run in runs]
        assert losses[0] == pytest.approx(losses[1], abs=1e-4)
        assert one["test"]["auc"] == pytest.approx(other["test"]["auc"], abs=1e-3)
        scores, keyed = (library.load(run).predict(rows) for run in runs)
        np.testing.assert_allclose(scores, keyed, atol=1e-3)
    assert roc_auc_score(rows["click"], scores) > 0.7
    prectr("export", runs[0], "--out", export := tmp_path / "export", "--onnx")
    exported = load_file(export / "model.safetensors")
    assert exported["side_inputs.statistics.values.layout"].shape == (4, 2)
    counts = exported[VALUE_TALLIES][:, 0]
    assert len(set(counts[counts < 20])) == 4
    assert np.array_equal(library.load(export).predict(rows), scores)
    session = onnxruntime.InferenceSession(export / "model.onnx")
    (by_onnx,) = session.run(["score"], library.load_encoder(export).encode(rows))
    np.testing.assert_allclose(by_onnx, scores, atol=1e-5)
