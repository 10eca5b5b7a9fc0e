"""What reusing a source gains on small tasks, and what it costs.

    python -m prectr.benchmarks.reuse DATA_FOLDER OUT [--cases groceries census]

Each case trains one source with default settings, and then its task with three seeds. The first
seed also runs from scratch, for the ratio of CPU times.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pandas as pd

from prectr.benchmarks.drills.processes import PRECTR, peaks
from prectr.benchmarks.history import cpu_seconds_of_children

_SEEDS = (0, 1, 2)


class Case(NamedTuple):
    source: list[object]
    """The source's command."""
    task: list[object]
    """The task's files and label."""
    dropped: str = ""
    """What the task drops by itself, when it has no source."""


def _groceries(data: Path, out: Path, is_noise: bool = False) -> Case:
    data, files = data / "groceries", []
    for split in ("train", "valid", "test"):
        rows = pd.read_parquet(data / f"{split}.parquet")
        if is_noise:
            rows["bought"] = np.random.default_rng(0).permutation(rows["bought"])
        files.append(out / f"{split}.parquet")
        rows.to_parquet(files[-1], index=False)
    source = ["fit", files[0], "--valid", files[1], "--test", files[2], "--label", "bought"]
    task = [data / "small-train.parquet", "--test", data / "small-test.parquet"]
    return Case([*source, "data.drop=bought_two"], [*task, "--label", "bought_two"])


def _sampled(file: Path, rows: int, label: str, out: Path) -> list[object]:
    pd.read_parquet(file).sample(rows, random_state=0).sort_index().to_parquet(
        sample := out / "labelled.parquet", index=False
    )
    return [sample, "--test", file.with_name("test.parquet"), "--label", label]


def _kuairand(data: Path, out: Path) -> Case:
    data = data / "kuairand"
    source = ["fit", data / "train.parquet", "--label", "long_view", "data.drop=seq_no,is_like"]
    task = _sampled(data / "valid.parquet", 30_000, "is_like", out)
    return Case(source, task, "seq_no,long_view")


def _census(data: Path, out: Path) -> Case:
    rows, dropped = data / "census-kdd/train.parquet", "instance_weight,never_married"
    source = ["pretrain", rows, f"data.drop={dropped},income_50k"]
    return Case(source, _sampled(rows, 2000, "income_50k", out), dropped)


CASES: dict[str, Callable[[Path, Path], Case]] = {
    "groceries": _groceries,
    "kuairand": _kuairand,
    "census": _census,
    "noise": partial(_groceries, is_noise=True),
}


def _seconds(*arguments: object) -> float:
    before = cpu_seconds_of_children()
    peaks(*PRECTR, *arguments)
    return cpu_seconds_of_children() - before


def measured(name: str, data: Path, out: Path) -> Iterator[str]:
    out.mkdir(parents=True)
    case, source, gains = CASES[name](data, out), out / "source", []
    peaks(*PRECTR, *case.source, "--out", source)
    plain = f"data.drop={case.dropped}", "pretrain.objective=none"
    alone = _seconds("fit", *case.task, *plain, "--out", out / "scratch")
    for seed in _SEEDS:
        run = out / f"task-{seed}"
        seconds = _seconds("fit", *case.task, "--init-from", source, f"seed={seed}", "--out", run)
        reuse = json.loads((run / "result.json").read_text())["reuse"]
        gains.append((reuse["scratch_auc"], reuse["gain"]["mean"]))
        gain = "{mean:+.4f} ({low:+.4f} to {high:+.4f})".format(**reuse["gain"])
        yield f"{name} {seed}: {gain} from {gains[-1][0]:.4f}, {seconds / alone:.1f} x the CPU time"
    scratch, mean = map(fmean, zip(*gains, strict=True))
    yield f"{name}: {scratch:.4f} from scratch, and {scratch + mean:.4f} with reuse"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cases", choices=CASES, nargs="+", default=list(CASES))
    given = parser.parse_args()
    for name in given.cases:
        for line in measured(name, given.data, given.out / name):
            print(line, flush=True)


if __name__ == "__main__":
    main()
