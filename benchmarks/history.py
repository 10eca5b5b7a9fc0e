"""Measure the CPU time and the memory of `prectr history` on logs of any skew.

With --prepare, measure the memory of `prectr prepare` for histories of some lengths instead.
"""

import argparse
import resource
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.benchmarks.drills.processes import PRECTR, peaks
from prectr.pipeline.data.synth import long_tail
from prectr.pipeline.data.table_writer import table_writer

Draws = NDArray[np.float64]
SHAPES: dict[str, Callable[[Draws, Draws], tuple[NDArray[np.generic], NDArray[np.generic]]]] = {
    "typical": lambda user, time: (long_tail(user, 1_000_000), time * 1e15),
    "heavy": lambda user, time: (np.maximum(user - 0.9, 0) * 1e6, time * 1e15),
    "ties": lambda user, time: (user * 3, time * 10),
}
"""Each shape turns uniform draws into users and times.

In `heavy` one user has 90% of the rows, and in `ties` 3 users share 10 moments.
"""
_CHUNK_ROWS = 500_000
_START_NANOSECONDS = 1_700_000_000 * 10**9


def write_log(path: Path, rows: int, shape: str) -> None:
    """Write rows in no order, with a million items and times in nanoseconds."""
    random = np.random.default_rng(0).random
    schema = pa.schema(dict.fromkeys(("user", "ts", "item", "click"), pa.int64()))
    with table_writer(str(path), schema) as write:
        for start in range(0, rows, _CHUNK_ROWS):
            count = min(_CHUNK_ROWS, rows - start)
            users, times = SHAPES[shape](random(count), random(count))
            columns = users, times, long_tail(random(count), 1_000_000), random(count) < 0.2
            user, time, item, click = (column.astype(np.int64) for column in columns)
            write(pa.table([user, time + _START_NANOSECONDS, item, click], schema=schema))


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(rows: int, shape: str, suffix: str) -> str:
    with tempfile.TemporaryDirectory(prefix="prectr-") as folder:
        write_log(log := Path(folder, f"log.{suffix}"), rows, shape)
        flags = "--by", "user", "--order", "ts", "--of", "item,click", "--out", Path(folder, "out")
        before = cpu_seconds_of_children()
        (peak,) = peaks(*PRECTR, "history", log, *flags)
        seconds = cpu_seconds_of_children() - before
    return f"{shape}, {rows:,} rows of {suffix}: {seconds:.1f} CPU seconds, {peak:,.0f} MiB"


def measure_prepare(rows: int, last: int) -> str:
    with tempfile.TemporaryDirectory(prefix="prectr-") as folder:
        write_log(log := Path(folder, "log.parquet"), rows, "heavy")
        flags = "--by", "user", "--order", "ts", "--of", "item,click", "--last", str(last)
        peaks(*PRECTR, "history", log, *flags, "--out", lists := Path(folder, "lists"))
        (peak,) = peaks(*PRECTR, "prepare", lists, "--label", "click", "--out", Path(folder, "out"))
    return f"prepare, {rows:,} rows with histories of {last:,}: {peak:,.0f} MiB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, nargs="+", default=[1e6, 1e7], metavar="N")
    parser.add_argument("--shapes", choices=SHAPES, nargs="+", default=list(SHAPES))
    parser.add_argument("--format", choices=("parquet", "csv"), default="parquet")
    parser.add_argument("--prepare", type=int, nargs="+", default=[], metavar="LENGTH")
    arguments = parser.parse_args()
    for length in arguments.prepare:
        print(measure_prepare(int(arguments.rows[0]), length), flush=True)
    for name in () if arguments.prepare else arguments.shapes:
        for size in arguments.rows:
            print(measure(int(size), name, arguments.format), flush=True)
