"""Measure the latency and the memory of `prectr serve`, and test it under load."""

import argparse
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

PARTS = ("row", "candidates", "features", "memory", "health", "load")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the models, which take 3 GB")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    # A worker computes on one thread, and so does all that it is compared with.
    os.environ.update(OMP_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
    warnings.simplefilter("ignore")  # A few rows with one user look like skew.
    from prectr.benchmarks.serving import health, latency, load, memory

    parts: tuple[Callable[[Path], Iterator[str]], ...]
    parts = latency.one_row, latency.candidates, latency.features
    parts += memory.second_worker, health.health_checks, load.load_test
    for name, part in zip(PARTS, parts, strict=True):
        for line in part(arguments.folder) if name in arguments.only else ():
            print(line, flush=True)


if __name__ == "__main__":
    main()
