"""Run the GPU tests and the benchmark from a checkout, within 9 minutes, and write one report."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import torch

from prectr.pipeline.io import storage
from prectr.version import __version__

BATCH_SIZES = (65_536, 16_384, 4_096)
TARGET_ROWS_PER_S, TARGET_SPEEDUP = 1_000_000, 5
_ALL_SECONDS, _TEST_SECONDS, _GRACE_SECONDS = 530, 240, 5
_DEFAULT_MODEL_SECONDS = 110
_SHOWN_LINES = 15
_PRECTR = (sys.executable, "-m", "prectr")
_LOG_ROWS = 500_000


class CommandResult(NamedTuple):
    """What a command printed, and why it failed if it did."""

    output: str
    failure: str | None


def run(command: Sequence[str], seconds: float, environment: Mapping[str, str]) -> CommandResult:
    """Run a command. When its time is up, interrupt it, and then kill it with its children."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            command, stdout=out, stderr=errors, env=os.environ | environment, process_group=0
        )
        try:
            status = process.wait(seconds)
            cause = f"It ended with status {status}." if status else ""
        except subprocess.TimeoutExpired:
            cause = f"It was stopped after {seconds:.0f} s."
            process.send_signal(signal.SIGINT)  # pytest then reports the tests that have run.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0)
        errors.seek(0)
        output = out.read()
        last = (errors.read() or output).splitlines()[-_SHOWN_LINES:]
    return CommandResult(output, "\n".join([cause, *last]) if cause else None)


def run_tests(folder: str, seconds: float) -> tuple[list[str], bool]:
    """Return the report's lines on the tests, and whether some passed and none failed."""
    with tempfile.TemporaryDirectory(prefix="prectr-") as scratch:
        results = Path(scratch, "results.xml")
        command = [sys.executable, "-m", "pytest", folder, "-m", "gpu", f"--junitxml={results}"]
        failure = run(command, seconds, {"PRECTR_TEST_GPUS": "1"}).failure
        tests = ElementTree.parse(results).iter("testcase") if results.exists() else ()
    counts, details = dict.fromkeys(("passed", "failed", "skipped"), 0), []
    for test in filter(lambda test: test.get("name"), tests):
        mark = next((part for part in test if part.tag in ("failure", "error", "skipped")), None)
        state = "passed" if mark is None else "skipped" if mark.tag == "skipped" else "failed"
        counts[state] += 1
        if mark is not None:
            details += [f"`{test.get('name')}` {state}:", "", *_block(mark.get("message", ""))]
    summary = ", ".join(f"{count} {state}" for state, count in counts.items())
    lines = [f"{summary}.", "", *details, *(_block(failure) if failure else ())]
    return lines, not failure and counts["passed"] > 0


def describe_benchmark(outcomes: Mapping[int, CommandResult]) -> Iterator[str]:
    """Yield a row for each batch size, and hold the best against the targets."""
    measured: dict[int, dict[str, Any]] = {
        size: json.loads(outcome.output.splitlines()[-1])
        for size, outcome in sorted(outcomes.items())
        if not outcome.failure
    }
    yield "| Batch | Precision | Rows/s | Range | The papers' recipe | Speedup |"
    yield "|---|---|---|---|---|---|"
    for size, figures in measured.items():
        theirs, speedup = figures["baseline_rows_per_s"], figures["speedup"]
        yield f"| {size:,} | {_rates(figures)} | {theirs:,.0f} | {speedup:.2f} |"
    yield ""
    if measured:
        ours, theirs = (
            max(figures[name] for figures in measured.values())
            for name in ("rows_per_s", "baseline_rows_per_s")
        )
        yield "The targets are for one H100. Each side counts at its best batch."
        yield ""
        for found, target, unit in (
            (ours, TARGET_ROWS_PER_S, "rows a second"),
            (ours / theirs, TARGET_SPEEDUP, "times the papers' recipe"),
        ):
            shown = f"{found:,.0f}" if target > 100 else f"{found:.2f}"
            yield f"- {target:,} {unit}: {'met' if found >= target else 'missed'}, with {shown}."
        yield ""
    for size, outcome in outcomes.items():
        if outcome.failure:
            yield from (f"The batch of {size:,} has no figures:", "", *_block(outcome.failure))


def time_default_model(rows: int, steps: int, seconds: float) -> tuple[list[str], bool]:
    """Time `fit`'s model on a synthetic event log, without histories and with them."""
    deadline = time.monotonic() + seconds

    def in_turn(*commands: Sequence[str]) -> CommandResult:
        for command in commands:
            outcome = run([*_PRECTR, *command], max(1, deadline - time.monotonic()), {})
            if outcome.failure:
                break
        return outcome

    lines = ["| Default model | Batch | Precision | Rows/s | Range |", "|---|---|---|---|---|"]
    failures = []
    timed = "--objective", "click", "--no-baseline", "--rounds", "3", "--steps", str(steps)
    histories = "--by", "user", "--order", "time", "--of", "item,category,click"
    with tempfile.TemporaryDirectory(prefix="prectr-") as folder:
        log = f"{folder}/log.parquet"
        synthesis = [("synth", "--rows", str(rows), "--features", str(rows), "--out", log)]
        for name, flags in (("Without histories", ()), ("With histories", histories)):
            data = f"{folder}/data-{len(flags)}"
            outcome = in_turn(
                *(() if os.path.exists(log) else synthesis),
                ("prepare", log, "--label", "click", *flags, "--out", data),
                ("bench", data, *timed, "--json"),
            )
            if outcome.failure:
                failures += [f"{name}, it has no figures:", "", *_block(outcome.failure)]
            else:
                figures = json.loads(outcome.output.splitlines()[-1])
                lines.append(f"| {name} | {figures['batch_size']:,} | {_rates(figures)} |")
    return [*lines, "", *failures], not failures


def _rates(figures: Mapping[str, Any]) -> str:
    low, high = figures["rows_per_s_range"]
    return f"{figures['precision']} | {figures['rows_per_s']:,.0f} | {low:,.0f} to {high:,.0f}"


def _block(text: str) -> list[str]:
    return [*(f"    {line}" for line in text.splitlines()[: _SHOWN_LINES + 1]), ""]


def main() -> int:
    parser = ArgumentParser(description=__doc__, prog="python -m prectr.benchmarks.gpu_report")
    parser.add_argument("--out", default="gpu-report.md", help="the report, in Markdown")
    out, started = parser.parse_args().out, time.monotonic()
    if not Path("tests/gpu").is_dir():
        parser.exit(2, "prectr: run this in a checkout of prectr, which has the tests.\n")
    if missing := [name for name in ("pytest", "pandas") if not find_spec(name)]:
        parser.exit(2, f"prectr: the tests need {' and '.join(missing)}. Run `make install`.\n")
    if not torch.cuda.is_available():
        parser.exit(2, "prectr: torch sees no GPU. `prectr doctor` checks the installation.\n")
    versions = f"prectr {__version__}, torch {version('torch')}, torchrec {version('torchrec')}"
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    lines = ["# prectr on a GPU", "", f"{gpus}, CUDA {torch.version.cuda}, {versions}.", ""]
    print(f"Running the tests on {gpus}.", file=sys.stderr)
    tested, passed = run_tests("tests/gpu", _TEST_SECONDS)
    lines += ["## Tests", "", *tested]
    storage.write_text(out, "\n".join(lines))
    print("Timing the default model.", file=sys.stderr)
    timings, is_timed = time_default_model(_LOG_ROWS, 48, _DEFAULT_MODEL_SECONDS)
    lines += ["## The default model on one GPU", "", *timings]
    outcomes: dict[int, CommandResult] = {}
    for size in BATCH_SIZES:
        print(f"Timing RFD in batches of {size:,}.", file=sys.stderr)
        seconds = (_ALL_SECONDS - (time.monotonic() - started)) / (len(BATCH_SIZES) - len(outcomes))
        flags = "--objective", "rfd", "--batch-size", str(size), "--rounds", "3", "--steps", "48"
        outcomes[size] = run([*_PRECTR, "bench", *flags, "--json"], seconds, {})
    lines += ["## RFD on one GPU", "", *describe_benchmark(outcomes)]
    report = "\n".join([*lines, f"This took {time.monotonic() - started:.0f} s.", ""])
    storage.write_text(out, report)
    print(f"{report}\nWrote {out}.")
    is_timed &= not any(outcome.failure for outcome in outcomes.values())
    return 0 if passed and is_timed else 1


if __name__ == "__main__":
    sys.exit(main())
