"""The default model on logs of growing size.

    python -m prectr.benchmarks.scaling items NEW_FOLDER
    python -m prectr.benchmarks.scaling fields NEW_FOLDER
    python -m prectr.benchmarks.scaling sizes FOLDER --rows 1e4 1e6 --arms model.hidden=128,128

`items` sets plain `fit` on two ranks beside a smoothed count, where each item has a click rate of
its own. `fields` runs it on a table with more and more columns of noise. `sizes` gives the
validation AUC of each arm's settings on `prectr synth`'s log.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prectr.benchmarks.drills.processes import PRECTR, TORCHX, peaks
from prectr.benchmarks.history import cpu_seconds_of_children
from prectr.pipeline.metrics.auc import auc

_ROWS, _ITEMS, _HELD_OUT = 5_000_000, 1_200_000, 250_000
_CLICKS, _OTHERS = 1.5, 4.5
"""The items' click rates follow a beta law with these parameters, which the count is told."""
_TABLE_ROWS, _TELLING_FIELDS, _WIDTHS, _VALUES = 20_000, 20, (40, 400), 30
_MEASURING = "pretrain.objective=none", "finetune.refit=false", "metrics.importance_rows=0"


def _auc(run: Path, split: str) -> str:
    return f"{json.loads((run / 'result.json').read_text())[split]['auc']:.4f}"


def against_a_count(out: Path) -> Iterator[str]:
    random, rows = np.random.default_rng(0), _ROWS + 2 * _HELD_OUT
    items, rates = random.integers(_ITEMS, size=rows), random.beta(_CLICKS, _OTHERS, _ITEMS)
    clicks = random.random(rows) < rates[items]
    log = pa.table({"item_id": items, "slot_id": random.integers(6, size=rows), "click": clicks})
    out.mkdir(parents=True)
    train, valid, test = (out / f"{name}.parquet" for name in ("train", "valid", "test"))
    for file, part in (
        (train, log[:_ROWS]),
        (valid, log[_ROWS:-_HELD_OUT]),
        (test, log[-_HELD_OUT:]),
    ):
        pq.write_table(part, file)
    seen, clicked = (np.bincount(items[:_ROWS], own, _ITEMS) for own in (None, clicks[:_ROWS]))
    smoothed = ((clicked + _CLICKS) / (seen + _CLICKS + _OTHERS))[items[-_HELD_OUT:]]
    yield f"A smoothed count has a test AUC of {auc(smoothed, clicks[-_HELD_OUT:], None):.4f}."
    launch = TORCHX, "run", "-s", "local_cwd", "prectr.fit", "-j", "1x2", "--"
    peaks(
        *launch, train, "--valid", valid, "--test", test, "--label", "click", "--out", out / "run"
    )
    yield f"fit has {_auc(out / 'run', 'test')}."


def by_width(out: Path) -> Iterator[str]:
    """Categories and numbers take turns, and the first of them add up to the click's logit.

    There are as many test rows as other rows.
    """
    random, rows = np.random.default_rng(0), 2 * _TABLE_ROWS
    columns: dict[str, pa.Array] = {}
    logits = np.full(rows, -1.0)
    for field in range(max(_WIDTHS)):
        if field % 2:
            effect = random.normal(size=rows)
            columns[f"number_{field}"] = pa.array(effect)
        else:
            codes = random.integers(_VALUES, size=rows)
            columns[f"category_{field}"] = pa.array(np.char.add("v", codes.astype(str)))
            effect = random.normal(size=_VALUES)[codes]
        if field < _TELLING_FIELDS:
            logits += 0.3 * effect
    clicks = random.logistic(size=rows) < logits
    true_auc = auc(logits[_TABLE_ROWS:], clicks[_TABLE_ROWS:], None)
    yield f"The true logits have a test AUC of {true_auc:.4f}."
    out.mkdir(parents=True)
    log = pa.table({"click": clicks} | columns)
    for width in _WIDTHS:
        table, run = log.select(range(1 + width)), out / str(width)
        pq.write_table(table[:_TABLE_ROWS], train := out / f"train-{width}.parquet")
        pq.write_table(table[_TABLE_ROWS:], test := out / f"test-{width}.parquet")
        before = cpu_seconds_of_children()
        peaks(*PRECTR, "fit", train, "--test", test, "--label", "click", "--out", run)
        seconds = cpu_seconds_of_children() - before
        yield f"With {width} fields, fit has {_auc(run, 'test')} in {seconds:.0f} CPU seconds."


def by_size(out: Path, sizes: list[float], arms: list[str]) -> Iterator[str]:
    """The same command goes on from the runs that have finished."""
    yield f"| Rows | {' | '.join(arms)} |\n|---|{'---|' * len(arms)}"
    for rows in map(int, sizes):
        log, data, aucs = out / f"{rows}.parquet", out / str(rows), []
        if not log.exists():
            peaks(*PRECTR, "synth", "--rows", rows, "--features", rows // 20, "--out", log)
        peaks(*PRECTR, "prepare", log, "--label", "click", "--out", data)
        for arm in arms:
            run = out / f"{rows} {arm}"
            peaks(*PRECTR, "fit", data, "--out", run, *_MEASURING, *arm.split())
            aucs.append(_auc(run, "valid"))
        yield f"| {rows:,} | {' | '.join(aucs)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("items", "fields", "sizes"))
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=float, nargs="+", default=[1e4, 1e5, 1e6, 5e6, 2e7])
    parser.add_argument(
        "--arms", nargs="+", default=[f"model.hidden={n},{n}" for n in (64, 128, 256)]
    )
    given = parser.parse_args()
    measurements = {
        "items": against_a_count(given.out),
        "fields": by_width(given.out),
        "sizes": by_size(given.out, given.rows, given.arms),
    }
    for line in measurements[given.what]:
        print(line, flush=True)


if __name__ == "__main__":
    main()
