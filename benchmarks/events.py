"""Training from an event log, in turns with a release that needs each row's lists.

    python -m prectr.benchmarks.events DATA NEW_FOLDER --release COMMAND

It gives the test AUC, the CPU time from the raw log and the size of the prepared data. `--hstu`
compares the speed of that encoder over 200 events instead, and `--memory` the peak memory on an
even log and on one in which a single user has 90% of the events.
"""

import argparse
import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pyarrow.compute as pc
import pyarrow.parquet as pq

from prectr.benchmarks.drills.processes import PRECTR, peaks
from prectr.benchmarks.history import cpu_seconds_of_children, write_log

SPLITS = ("train", "valid", "test")


class Log(NamedTuple):
    label: str
    flags: str
    drop: str
    events: str | None = None


LOGS = {
    "ml-1m-full": Log("label", "--by user_id --order seq_no --of movie_id,label", "seq_no"),
    "kuairand": Log(
        "long_view", "--by user_id --order seq_no --of video_id,long_view", "seq_no,is_like"
    ),
    "groceries": Log(
        "bought",
        "--by household_id --order ts --of product_id,product_type",
        "bought_two",
        "purchases.parquet",
    ),
}


class Figures(NamedTuple):
    auc: float
    seconds: float
    megabytes: float


def fit(
    release: Sequence[str] | None, log: Log, data: Path, run: Path, *more: str, last: int = 0
) -> Figures:
    """Go from the raw files to the test AUC. A `release` first writes the lists."""
    before, flags = cpu_seconds_of_children(), log.flags.split() + ["--last", last] * bool(last)
    if release:
        lists = run.with_name(f"{run.name}-lists")
        peaks(*release, "history", *(data / f"{s}.parquet" for s in SPLITS), *flags, "--out", lists)
        data, flags = lists, []
    elif log.events:
        flags += ["--events", data / log.events]
    train, valid, test = (data / f"{split}.parquet" for split in SPLITS)
    given = train, *flags, "--valid", valid, "--test", test, "--label", log.label, "--out", run
    peaks(*(release or PRECTR), "fit", *given, f"data.drop={log.drop}", *more)
    size = sum(path.stat().st_size for path in (run / "data").rglob("*") if path.is_file())
    auc = json.loads((run / "result.json").read_text())["test"]["auc"]
    return Figures(auc, cpu_seconds_of_children() - before, size / 1e6)


def whole_runs(arguments: argparse.Namespace) -> Iterator[str]:
    yield "| Data | Code | Seed | Test AUC | CPU seconds | Prepared MB |\n|---|---|---|---|---|---|"
    row = "| {} | {} | {} | {:.4f} | {:.0f} | {:.1f} |"
    for name in arguments.logs:
        log, found = LOGS[name], dict[str, list[Figures]]()
        for turn, seed in enumerate(arguments.seeds):
            compares = arguments.release and turn < arguments.release_seeds and not log.events
            for side in ["this", *["release"] * bool(compares)]:
                run, release = arguments.out / f"{name}-{side}-{seed}", arguments.release
                command = release if side == "release" else None
                figures = fit(command, log, arguments.data / name, run, f"seed={seed}")
                found.setdefault(side, []).append(figures)
                yield row.format(name, side, seed, *figures)
        for side, runs in found.items():
            yield row.format(name, side, "mean", *map(fmean, zip(*runs, strict=True)))


def hstu_speeds(arguments: argparse.Namespace) -> Iterator[str]:
    """Train for one epoch on some of ML-1M's users, and give the rows for each second of it."""
    (data := arguments.out / "users").mkdir()
    for split in SPLITS:
        rows = pq.read_table(arguments.data / "ml-1m-full" / f"{split}.parquet")
        pq.write_table(
            rows.filter(pc.field("user_id") <= arguments.users), data / f"{split}.parquet"
        )
    settings = ["model.sequence_encoder=hstu", "data.sequence_length=200", "batch_size=2048"]
    settings += ["pretrain.objective=none", "finetune.epochs=1", "metrics.importance_rows=0"]
    for side, release in (("this", None), ("release", arguments.release)):
        fit(release, LOGS["ml-1m-full"], data, run := arguments.out / side, *settings, last=200)
        line = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        yield f"{side}: {line['rows_per_s']:,.0f} rows/s"


def peak_memory(arguments: argparse.Namespace) -> Iterator[str]:
    """Prepare all of a log, and train on a part of it that fills the loader's buffers."""
    for shape in ("typical", "heavy"):
        write_log(log := arguments.out / f"{shape}.parquet", int(arguments.memory), shape)
        flags = "--label", "click", "--by", "user", "--order", "ts", "--of", "item,click"
        (preparing,) = peaks(*PRECTR, "prepare", log, *flags, "--out", data := log.with_suffix(""))
        settings = ["pretrain.objective=none", "finetune.epochs=1", "finetune.refit=false"]
        settings += [f"finetune.label_fraction={min(1, 1.1e6 / 0.8 / arguments.memory)}"]
        (training,) = peaks(*PRECTR, "fit", data, "--out", f"{data}-run", *settings)
        yield f"{shape}: {preparing:,.0f} MiB to prepare, and {training:,.0f} MiB to train"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data sets")
    parser.add_argument("out", type=Path)
    parser.add_argument("--release", type=shlex.split, help="the earlier release's command")
    parser.add_argument("--logs", choices=LOGS, nargs="+", default=list(LOGS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--release-seeds", type=int, default=3, metavar="N")
    parser.add_argument("--hstu", dest="users", type=int, metavar="USERS")
    parser.add_argument("--memory", type=float, metavar="EVENTS")
    arguments = parser.parse_args()
    if arguments.users and not arguments.release:
        parser.error("--hstu needs --release")
    arguments.out.mkdir(parents=True)
    measure = peak_memory if arguments.memory else hstu_speeds if arguments.users else whole_runs
    for line in measure(arguments):
        print(line, flush=True)


if __name__ == "__main__":
    main()
