"""Plain `fit`, CatBoost and LightGBM on the same splits: test AUC, logloss and CPU seconds.

Each result is a file in OUT, so the command resumes. It needs the `trees` extra.
"""

import argparse
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean

from sklearn.metrics import log_loss, roc_auc_score

from prectr.benchmarks.yardstick.sets import DataSet, public_sets, run_prectr, users_table
from prectr.benchmarks.yardstick.trees import TREES, Rows, tree_inputs

Figures = dict[str, float]
ARMS = ("prectr", *TREES)


def _fit(data: DataSet, folder: Path, seed: int) -> Figures:
    """Timed as the whole command, from its start to its report."""
    arguments, run = data.arguments(folder), folder / f"run-{seed}"
    if run.exists():
        raise SystemExit(f"{run} would resume, and so take too little time. Remove it.")
    before = os.times()
    run_prectr("fit", "--out", run, *arguments, f"seed={seed}")
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    result = json.loads((run / "result.json").read_text())
    test, valid = result["test"], result["valid"]
    figures = {"auc": test["auc"], "logloss": test["logloss"], "valid_auc": valid["auc"]}
    return figures | {"seconds": seconds}


def _boost(arm: str, splits: Sequence[Rows], seed: int) -> Figures:
    """Timed as training and scoring, from rows that are already in memory."""
    train, valid, test = splits
    start = time.process_time()
    predict = TREES[arm](train, valid, seed)
    scores = predict(test.inputs)
    return {
        "seconds": time.process_time() - start,
        "auc": roc_auc_score(test.labels, scores),
        "logloss": log_loss(test.labels, scores),
        "valid_auc": roc_auc_score(valid.labels, predict(valid.inputs)),
    }


def measure(data: DataSet, folder: Path, seeds: Mapping[str, int]) -> dict[str, Figures]:
    """Return each arm's figures, as means over its count of seeds."""
    folder.mkdir(parents=True, exist_ok=True)
    splits: Callable[[], list[Rows]] = cache(lambda: tree_inputs(data, data.splits(folder)))
    means = {}
    for arm, count in seeds.items():
        runs = []
        for seed in range(count):
            file = folder / f"{arm}-{seed}.json"
            if not file.exists():
                found = _boost(arm, splits(), seed) if arm in TREES else _fit(data, folder, seed)
                file.write_text(json.dumps(found))
            runs.append(json.loads(file.read_text()))
        means[arm] = {key: fmean(run[key] for run in runs) for key in runs[0]}
    return means


def table(sets: Mapping[str, DataSet], out: Path, seeds: Mapping[str, int]) -> Iterator[str]:
    compares = "prectr" in seeds and len(seeds) > 1
    yield f"| Data | {' | '.join(seeds)} |" + " Lead over the better tree |" * compares
    yield "|---" * (1 + len(seeds) + compares) + "|"
    for name, data in sets.items():
        means = measure(data, out / name, seeds)
        cells = ["{auc:.4f}, {logloss:.4f}, {seconds:.0f} s".format(**of) for of in means.values()]
        if compares:
            best = max(means[arm]["auc"] for arm in seeds if arm in TREES)
            cells.append(f"{means['prectr']['auc'] - best:+.4f}")
        yield f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data sets")
    parser.add_argument("out", type=Path)
    parser.add_argument("--sets", metavar="A,B", help="the default is all of them")
    parser.add_argument(
        "--table",
        action="append",
        default=[],
        metavar="FILE:LABEL[:CODE,...]",
        help="a CSV file to add, with those numeric columns that the trees take as categories",
    )
    parser.add_argument("--arms", default=",".join(ARMS), metavar="A,B")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tree-seeds", type=int, help="the default is --seeds")
    arguments = parser.parse_args()
    sets = public_sets(arguments.data) | dict(map(users_table, arguments.table))
    names, arms = (arguments.sets or ",".join(sets)).split(","), arguments.arms.split(",")
    if unknown := {*names} - {*sets} | {*arms} - {*ARMS}:
        parser.error(f"{', '.join(unknown)} is none of {', '.join([*sets, *ARMS])}")
    seeds = {arm: (arm in TREES and arguments.tree_seeds) or arguments.seeds for arm in arms}
    os.environ["OMP_NUM_THREADS"] = "1"
    for line in table({name: sets[name] for name in names}, arguments.out, seeds):
        print(line, flush=True)


if __name__ == "__main__":
    main()
