"""What a chain of updates learns, counts and keeps."""

import json

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score
from support import result, shapes
from support.shapes import independent, saved

import prectr as library
from prectr.launch.cli import main
from prectr.pipeline.checkpoint.run_dir import RunDir

pytestmark = pytest.mark.usefixtures("no_report")
QUICK = ["metrics.importance_rows=0", "pretrain.objective=none"]


def day(seed, rows=3000):
    return independent(seed, rows, visitors=300, ads=150, slots=6)


def fit(folder, name, *logs, start=None, settings=()):
    files = [saved(log, folder / f"{name}-{number}.csv") for number, log in enumerate(logs)]
    words = [*files, "--label", "click", "--out", folder / name, *QUICK, *settings]
    assert main(["fit", *map(str, words), *(["--init-from", str(start)] if start else [])]) == 0
    return folder / name


def counted(run):
    """Return the rows in the vocabulary's counts, and in the statistics, of the field `slot`."""
    vocabulary = pd.read_parquet(run / "encoder" / "vocabulary.parquet")
    tensors = {}
    for path in (run / RunDir(str(run)).model_path).glob("epoch-*/*.safetensors"):
        tensors |= {name.partition("@")[0]: t for name, t in load_file(path).items()}
    crosses, keys, tallies = (
        next(t for name, t in tensors.items() if name.startswith(f"side_inputs.statistics.{part}"))
        for part in ("crosses", "index.keys", "tallies")
    )
    of_slot = keys >> 56 == crosses.tolist().index([2, 2])
    return vocabulary.query("field == 2")["count"].sum(), round(tallies[of_slot, 0].sum())


def scores(run, log):
    return library.load(run).predict(log)


@pytest.fixture(scope="module")
def monday(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("monday"), "run", day(0, 5000))


def test_each_row_counts_once_whatever_its_file(monday, tmp_path, refused):
    assert counted(monday) == (4000, 4000)
    tuesday = fit(tmp_path, "tuesday", day(1), start=monday)
    assert counted(tuesday) == (7000, 7000)
    both = fit(
        tmp_path,
        "both",
        pd.concat([day(1), day(2)])[["click", "slot", "ad", "visitor"]],
        start=tuesday,
    )
    assert counted(both) == (10_000, 10_000)
    assert result(both)["test"]["rows"] == 300

    # The first run's held-out rows are still new. Some are alike a learnt row by chance.
    grown = fit(tmp_path, "grown", shapes.shuffled(pd.concat([day(0, 5000), day(3)])), start=both)
    assert 13_800 < counted(grown)[0] == counted(grown)[1] <= 14_000
    again = saved(day(2), tmp_path / "renamed.parquet")
    reason = refused("fit", again, "--init-from", grown, "--out", tmp_path / "again")
    assert "has learnt all 3,000 rows" in reason


def test_growing_the_vocabulary_first_loses_nothing(monday, tmp_path):
    grown = fit(tmp_path, "grown", day(1), start=monday, settings=["finetune.epochs=0"])
    assert counted(grown) == (7000, 4000)
    updated = fit(tmp_path, "updated", day(1), start=grown)
    vocabulary, statistics = counted(updated)
    assert vocabulary == 7000
    assert 6900 < statistics <= 7000
    fresh = day(9, 10_000)
    before, after = (roc_auc_score(fresh["click"], scores(run, fresh)) for run in (monday, updated))
    assert after > before + 0.005


def test_alike_rows_are_new_rows(tmp_path, prectr):
    first = fit(tmp_path, "first", shapes.dense(0))
    second = fit(tmp_path, "second", shapes.dense(1), start=first)
    assert counted(second) == (10_800, 10_800)
    fresh = saved(shapes.dense(2), tmp_path / "fresh.csv")
    assert json.loads(prectr("evaluate", second, fresh).out)["test"]["rows"] == 6000
    third = fit(tmp_path, "third", pd.concat([shapes.dense(1), shapes.dense(3)]), start=second)
    assert counted(third)[1] == pytest.approx(16_800, abs=5)


@pytest.mark.parametrize("settings", [[], ["data.split_by=day"]])
def test_a_single_day_updates_a_model_split_by_day(tmp_path, settings):
    days = [day(n, 400).assign(day=f"2025-02-{n + 1:02}") for n in range(11)]
    first = fit(tmp_path, "first", pd.concat(days[:10]), settings=settings)
    assert "valid starts at 2025-02-09" in result(first)["split"]
    assert counted(fit(tmp_path, "second", days[10], start=first)) == (4400, 4400)


def test_a_small_day_keeps_the_calibration(tmp_path):
    def rare(seed, rows):
        log = day(seed, rows)
        return log.assign(click=log["click"] * (np.random.default_rng(seed).random(rows) < 0.12))

    first = fit(tmp_path, "first", rare(0, 4000), settings=["model.name=dcnv2"])
    assert json.loads((first / "finetune" / "weights.json").read_text())["calibration"]
    fresh = rare(9, 20_000)
    for run in (first, fit(tmp_path, "second", rare(1, 800), start=first)):
        assert scores(run, fresh).mean() / fresh["click"].mean() == pytest.approx(1, abs=0.3)


def test_other_positive_values_are_another_label(tmp_path, capsys):
    def stars(seed, rows):
        log = day(seed, rows)
        return log.assign(click=3 * log["click"] + np.arange(rows) % 2 + 1)

    first = fit(tmp_path, "first", stars(0, 5000), settings=["data.positive=4,5"])
    fit(tmp_path, "same", stars(1, 3000), start=first, settings=["data.positive=5.0,4"])
    assert "with its model and optimizer" in capsys.readouterr().err
    other = fit(tmp_path, "other", stars(1, 3000), start=first, settings=["data.positive=1,2"])
    fresh = stars(9, 5000)
    assert roc_auc_score(fresh["click"] < 3, scores(other, fresh)) > 0.66


def test_a_label_that_is_reversed_in_the_file_is_refused(monday, tmp_path, refused):
    file = saved(day(1).assign(click=lambda log: 1 - log["click"]), tmp_path / "skips.csv")
    reason = refused("fit", file, "--init-from", monday, "--out", tmp_path / "run")
    assert "has changed its meaning" in reason


def test_a_warning_about_the_model_is_stored(tmp_path, capsys):
    from prectr.pipeline.report.run_report import report_run

    opposite = day(5).assign(click=lambda log: 1 - log["click"])
    run = fit(tmp_path, "run", day(0), settings=["--test", saved(opposite, tmp_path / "test.csv")])
    (warning,) = [text for text in result(run)["warnings"] if "On the test rows" in text]
    assert warning in capsys.readouterr().err
    report_run(str(run), None)
    assert "no better than a constant" in (run / "report.html").read_text()
