"""The reported AUC against scikit-learn's on fresh rows, for logs that mislead a plain split."""

import json
import warnings
from itertools import count
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import read_scores, result, shapes
from support.shapes import independent, saved, shuffled, slates, stories

import prectr as library
from prectr.launch.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
SEEDS = (0, 1, 2)
FRESH = 99


class Figures(NamedTuple):
    reported: float
    fresh: float
    calibration: float


@pytest.fixture
def fit(tmp_path):
    numbers = count()

    def run(*arguments):
        """Fit with default settings. Each data frame among the arguments becomes a file."""
        words = [
            saved(word, tmp_path / f"{next(numbers):03}.csv")
            if isinstance(word, pd.DataFrame)
            else word
            for word in arguments
        ]
        out = tmp_path / f"run-{next(numbers)}"
        quick = ["metrics.importance_rows=0", "pretrain.objective=none"]
        assert main(["fit", *map(str, words), "--label", "click", "--out", str(out), *quick]) == 0
        return out

    return run


def figures(run, fresh):
    with warnings.catch_warnings(action="ignore"):
        scores = library.load(run).predict(fresh)
    auc = roc_auc_score(fresh["click"], scores)
    return Figures(result(run)["test"]["auc"], auc, scores.mean() / fresh["click"].mean())


def mean_figures(fit, arguments_of, fresh):
    return Figures(*np.mean([figures(fit(*arguments_of(seed)), fresh) for seed in SEEDS], 0))


def next_day(seed):
    return "--valid", stories(seed + 10, [18], 1500), "--test", stories(seed + 20, [18], 1500)


def more_visitors(seed):
    valid, test = (independent(seed + n, 1500, visitors=2500) for n in (10, 20))
    return "--valid", valid, "--test", test


def one_row_of_each_slate(seed):
    """As many rows, of which no two share an outcome."""
    return slates(seed, 60_000).groupby("page").sample(1, random_state=0).drop(columns="page")


def unlabelled_to_score():
    return shapes.regulars(FRESH).drop(columns="click")


# Each group has fresh rows, a log without the structure, and the logs that have it.
CASES = {
    "copies": (
        lambda: independent(FRESH),
        lambda seed: [independent(seed, 8000)],
        {
            "all twice": lambda seed: [shapes.exported_twice(independent(seed, 8000))],
            "a tenth twice": lambda seed: [shapes.exported_twice(independent(seed, 8000), 0.1)],
            "oversampled": lambda seed: [shapes.oversampled(independent(seed, 8000))],
        },
    ),
    "slates": (
        lambda: slates(FRESH),
        lambda seed: [one_row_of_each_slate(seed)],
        {
            "with an id": lambda seed: [slates(seed)],
            "without": lambda seed: [slates(seed).drop(columns="page")],
            "without, shuffled": lambda seed: [shuffled(slates(seed).drop(columns="page"))],
        },
    ),
    "stories": (
        lambda: stories(FRESH, [18], 10_000),
        lambda seed: [stories(seed), *next_day(seed)],
        {
            "alone": lambda seed: [stories(seed)],
            "newest first": lambda seed: [stories(seed)[::-1], *next_day(seed)],
        },
    ),
    "sorted by label": (
        lambda: independent(FRESH, visitors=2500),
        lambda seed: [independent(seed), *more_visitors(seed)],
        {"sorted": lambda seed: [independent(seed).sort_values("click"), *more_visitors(seed)]},
    ),
    "the rows to score": (
        lambda: shapes.regulars(FRESH),
        lambda seed: [shapes.regulars(seed)],
        {"as unlabelled rows": lambda seed: [shapes.regulars(seed), unlabelled_to_score()]},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_structure_neither_flatters_nor_harms(fit, name):
    make_fresh, plain, structured = CASES[name]
    fresh = make_fresh()
    right = mean_figures(fit, plain, fresh)
    for case, arguments_of in structured.items():
        found = mean_figures(fit, arguments_of, fresh)
        assert found.reported <= found.fresh + 0.03, case
        assert found.fresh >= right.fresh - 0.015, case
        assert found.calibration == pytest.approx(right.calibration, abs=0.15), case


def test_histories_are_split_by_their_order(fit, prectr, tmp_path):
    found = []
    for seed in SEEDS:
        log, out = shapes.moods(seed), tmp_path / f"histories-{seed}"
        parts = {"past": shuffled(log[:14_000]), "later": log[14_000:]}
        files = [saved(part, tmp_path / f"{name}.csv") for name, part in parts.items()]
        prectr(
            "history",
            *files,
            *["--by", "visitor", "--order", "step", "--of", "click", "--last", "10"],
            "--out",
            out,
        )
        run = fit(out / "past.parquet", "data.drop=step")
        assert '"step" orders the histories' in result(run)["split"]
        found.append(figures(run, pd.read_parquet(out / "later.parquet").astype({"click": int})))
    mean = Figures(*np.mean(found, 0))
    assert 0.65 < mean.reported <= mean.fresh + 0.03


def _cut_up(log, random):
    ends = np.sort(random.choice(len(log), 3, replace=False))
    parts = [log[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    return [parts[number] for number in random.permutation(len(parts))]


CHANGES = {
    "shuffled": lambda log, random: [shuffled(log, random.integers(1000))],
    "reversed": lambda log, _: [log[::-1]],
    "cut up": _cut_up,
    "repeated": lambda log, random: [
        log,
        shuffled(log).sample(frac=random.uniform(0.3, 1), random_state=0),
    ],
}
LOGS = (
    (lambda seed: independent(seed, 16_000), lambda: independent(FRESH)),
    (lambda seed: slates(seed, 16_000), lambda: slates(FRESH)),
    (stories, lambda: stories(FRESH, [18], 10_000)),
)


@pytest.mark.parametrize("change", CHANGES)
def test_no_arrangement_of_a_log_makes_its_auc_overstate(fit, change):
    random, excess = np.random.default_rng(list(CHANGES).index(change)), []
    for log, fresh in LOGS:
        files = CHANGES[change](log(int(random.integers(50))), random)
        found = figures(fit(*files), fresh())
        excess.append(found.reported - found.fresh)
    # One run's test rows have a standard error of 0.015.
    assert max(excess) < 0.045
    assert np.mean(excess[:2]) < 0.03


def test_the_newest_rows_are_measured_and_then_learnt(fit, prectr, refused, tmp_path):
    log = stories(0)
    run, measured = fit(log), fit(log, "finetune.refit=false")
    stored = result(run)
    assert stored["refitted"] == ["valid", "test"]
    assert stored["test"] == result(measured)["test"]
    assert json.loads(prectr("evaluate", run).out)["test"] == stored["test"]

    # Without the refit, scoring meets the newest stories as the metrics did.
    rows = pd.read_parquet(run / "data" / "test")["row"].to_numpy()
    assert figures(measured, log.iloc[rows]).fresh == pytest.approx(stored["test"]["auc"], abs=1e-5)
    tomorrow = stories(FRESH, [18], 5000)
    assert figures(run, tomorrow).fresh > figures(measured, tomorrow).fresh + 0.05

    file, scores = saved(tomorrow, tmp_path / "tomorrow.csv"), tmp_path / "scores.csv"
    prectr("export", run, "--out", tmp_path / "export")
    prectr("predict", tmp_path / "export", file, "--out", scores)
    auc = roc_auc_score(tomorrow["click"], read_scores(scores))
    assert json.loads(prectr("evaluate", run, file).out)["test"]["auc"] == pytest.approx(
        auc, abs=1e-5
    )
    assert "has learnt all 12,600 rows" in refused(
        "evaluate", run, saved(log, tmp_path / "a.parquet")
    )


def test_given_files_are_never_learnt(fit, prectr, tmp_path):
    valid = saved(stories(5, [18], 800), tmp_path / "valid.csv")
    run = fit(stories(0), "--valid", valid)
    assert result(run)["refitted"] == ["test"]
    assert json.loads(prectr("evaluate", run, valid).out)["test"]["rows"] == 800


def test_learnt_rows_count_in_no_metric(fit, prectr, tmp_path):
    log, fresh = independent(0), independent(FRESH, 3000)
    run = fit(log, "--test", shuffled(pd.concat([log[:3000], fresh])))
    trained = pd.read_parquet(run / "data" / "train")["row"]
    unlearnt = 6000 - (trained < 3000).sum()
    assert unlearnt - 20 <= result(run)["test"]["rows"] <= unlearnt
    found = figures(run, independent(FRESH + 1))
    assert found.reported <= found.fresh + 0.03

    other = fit(log[:6000], "data.split_seed=1")
    both = json.loads(
        prectr("evaluate", other, saved(log, tmp_path / "a.csv"), "--against", run).out
    )
    learnt = {*trained, *pd.read_parquet(other / "data" / "train")["row"]}
    assert both["test"]["rows"] == both["test"]["against"]["rows"]
    assert 12_000 - len(learnt) - 20 <= both["test"]["rows"] <= 12_000 - len(learnt)
