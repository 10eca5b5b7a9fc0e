"""Time whole commands: prepare against pandas, predict against the bare model."""

import csv
import os
import shutil
import statistics
import sys
import time
import timeit
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.csv import CSVWriter, ParseOptions, ReadOptions, WriteOptions, read_csv

from prectr.benchmarks.drills.processes import PRECTR, Job, peaks
from prectr.benchmarks.drills.rehearsal import new_folder
from prectr.benchmarks.workload import AVAZU_FEATURES, avazu_shape
from prectr.pipeline.checkpoint.run_dir import RunDir
from prectr.pipeline.config.presets import PRESETS
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.data.dataset import open_splits
from prectr.pipeline.data.encoding.ids import Ids
from prectr.pipeline.data.synth import long_tail, synthesise
from prectr.pipeline.distributed.hardware import keep_freed_memory
from prectr.pipeline.serving.encoding import RowEncoder
from prectr.pipeline.serving.engines import scores
from prectr.pipeline.serving.loading import load_network
from prectr.pipeline.serving.model import Model

ROUNDS = 3
_CHUNK_ROWS = 100_000
_CRITEO_SIZES = (
    *(1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194),
    *(27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572),
)
_FRAPPE_SIZES = (957, 4082, 7, 7, 2, 3, 2, 9, 80, 233)
_DIGITS = np.frombuffer(b"0123456789abcdef", "S1")


def write_criteo_shape(path: Path, rows: int) -> None:
    """Write a label, 13 counts and 26 hashes, with Criteo's numbers of values and some gaps."""
    random = np.random.default_rng(0).random
    options = WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as file:
        for start in range(0, rows, _CHUNK_ROWS):
            count = min(_CHUNK_ROWS, rows - start)
            columns = [pa.array((random(count) < 0.25).astype(np.int8))]
            for number in range(13):
                values = long_tail(random(count), 10 ** (1 + number % 5))
                columns.append(pa.array(values, mask=random(count) < 0.2))
            for size in _CRITEO_SIZES:
                hashes = long_tail(random(count), size) * 0x9E3779B1 + size
                text = _DIGITS[hashes[:, None] >> np.arange(0, 32, 4) & 15].view("S8")[:, 0]
                columns.append(pa.array(text, mask=random(count) < 0.1).cast(pa.string()))
            table = pa.table(columns, names=list(map(str, range(len(columns)))))
            with CSVWriter(file, table.schema, write_options=options) as writer:
                writer.write_table(table)


class _Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float

    def __str__(self) -> str:
        return "{:.1f} s and {:.1f} CPU seconds in {:,.0f} MiB".format(*self)


def _timed(*command: object) -> _Cost:
    before, start = os.times(), time.perf_counter()
    (peak,) = peaks(*command)
    seconds, after = time.perf_counter() - start, os.times()
    spent = [times.children_user + times.children_system for times in (before, after)]
    return _Cost(seconds, spent[1] - spent[0], peak)


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def _prepared(log: Path, out: Path) -> _Cost:
    cost = _timed(*PRECTR, "prepare", log, "--preset", "criteo", "--out", out)
    shutil.rmtree(out)
    return cost


def time_prepare(folder: Path) -> str:
    log, out, ratios, cpu_ratios = folder / "criteo.txt", folder / "prepared", [], []
    write_criteo_shape(log, 5_000_000)
    for _ in range(ROUNDS):
        ours = _prepared(log, out)
        theirs = _timed(sys.executable, "-m", "prectr.benchmarks.pandas_prepare", log, out)
        shutil.rmtree(out)
        ratios.append(theirs.seconds / ours.seconds)
        cpu_ratios.append(theirs.cpu_seconds / ours.cpu_seconds)
    return (
        f"prepare: {_spread(ratios)} times as fast, and {_spread(cpu_ratios)} in CPU time."
        f" Last: {ours}, against pandas's {theirs}"
    )


def time_many_files(folder: Path) -> str:
    """Time 50,000 rows in 500 files against the same rows in one, as text and as Parquet."""
    work, said = folder / "files", []
    for form in ("text", "parquet"):
        (work / form).mkdir(parents=True)
    write_criteo_shape(work / "one.text", 50_000)
    lines = (work / "one.text").read_bytes().splitlines(keepends=True)
    names = ReadOptions(column_names=PRESETS["criteo"].layouts[0])
    table = read_csv(work / "one.text", names, ParseOptions(delimiter="\t"))
    pq.write_table(table, work / "one.parquet")
    for start in range(0, len(lines), 100):
        (work / "text" / f"{start:05}").write_bytes(b"".join(lines[start : start + 100]))
        pq.write_table(table[start : start + 100], work / "parquet" / f"{start:05}")
    for form in ("text", "parquet"):
        ratios = [
            _prepared(work / form, work / "out").cpu_seconds
            / _prepared(work / f"one.{form}", work / "out").cpu_seconds
            for _ in range(ROUNDS)
        ]
        said.append(f"{form} {_spread(ratios)}")
    return f"500 files, in times the CPU time of one: {', '.join(said)}"


def time_predict(folder: Path) -> str:
    log, run, rows, shares = folder / "scored.txt", folder / "run", 2_000_000, []
    write_criteo_shape(log, rows)
    briefly = "pretrain.objective=none", "finetune.epochs=1", "finetune.label_fraction=0.01"
    peaks(*PRECTR, "fit", log, "--preset", "criteo", "--out", run, *briefly)
    valid = open_splits(f"{run}/data")["valid"]
    score = partial(
        scores, load_network(str(run), resolve(RunDir(str(run)).settings).config, valid.schema)
    )
    keep_freed_memory()
    ids = Ids.from_columns(pa.concat_batches(map(valid.read, valid.groups)).columns[:-1])
    score(ids)
    for _ in range(ROUNDS):
        seconds = _timed(*PRECTR, "predict", run, log, "--out", folder / "scores.csv").seconds
        start = time.perf_counter()
        score(ids)
        shares.append(rows / seconds / (len(valid) / (time.perf_counter() - start)))
    return (
        f"predict: {_spread(shares)} of the bare model's rate. Last: {rows / seconds:,.0f} rows/s"
    )


def time_start(folder: Path) -> str:
    log, data, seconds = folder / "avazu.parquet", folder / "avazu", []
    schema = avazu_shape(AVAZU_FEATURES)
    numbers, sizes = np.arange(max(schema.sizes)), zip(schema.keys, schema.sizes, strict=True)
    pq.write_table(pa.table({key: numbers % size for key, size in sizes}), log)
    peaks(*PRECTR, "prepare", log, "--out", data, "data.min_count=1")
    settings = "pretrain.objective=mfp", "model.hidden=1000,1000,1000", "batch_size=4096"
    for _ in range(ROUNDS):
        command = *PRECTR, "pretrain", data, "--out", folder / "start", "log.every_steps=1"
        start = time.perf_counter()
        with Job([*command, *settings]) as job:
            job.wait_for("step 1/")
            seconds.append(time.perf_counter() - start)
    return f"start: {_spread(seconds)} s to the end of MFP's first step, at 4.4M features"


def time_one_row(folder: Path) -> str:
    """Time a row of Criteo's shape, whose 39 fields need more rules than Avazu's."""
    log, said = folder / "row.txt", []
    write_criteo_shape(log, 2000)
    row = dict(
        zip(PRESETS["criteo"].layouts[0], log.read_text().split("\n")[0].split("\t"), strict=True)
    )
    for features in (10_000, AVAZU_FEATURES):
        values, run = folder / f"{features}.parquet", folder / f"row-{features}"
        numbers = np.arange(features)
        columns = {name: numbers % (features if name == "C3" else 7) for name in row}
        pq.write_table(pa.table(columns | {"label": numbers % 3 == 0}), values)
        briefly = "pretrain.objective=none", "finetune.epochs=1", "finetune.label_fraction=0.01"
        overrides = "--preset", "criteo", "--valid", log, "--test", log, "data.min_count=1"
        peaks(*PRECTR, "fit", values, "--out", run, *overrides, *briefly)
        model = Model(run)
        with warnings.catch_warnings(action="ignore"):  # The row is unlike the made-up values.
            totals = timeit.repeat(partial(model.predict, [row]), number=100)
        said.append(f"{_spread([total * 10 for total in totals])} ms at {features:,} features")
    return f"one row: {', and '.join(said)}"


def time_encoding(folder: Path) -> str:
    """Time the encoding of one row against ONNX Runtime's scoring of it, on three shapes of log."""
    import onnxruntime

    random, rows, said = np.random.default_rng(0), 50_000, []
    frappe = {
        name: long_tail(random.random(rows), size)
        for name, size in zip(PRESETS["frappe"].layouts[1], _FRAPPE_SIZES, strict=True)
    }
    with CSVWriter(
        folder / "frappe",
        (table := pa.table({"label": random.integers(2, size=rows)} | frappe)).schema,
    ) as writer:
        writer.write_table(table)
    synthesise(str(folder / "synth.csv"), rows=rows, features=10_000, seed=0)
    write_criteo_shape(folder / "criteo", rows)
    for log, *options in (
        ("frappe", "--preset", "frappe"),
        ("synth.csv", "--label", "click"),
        ("criteo", "--preset", "criteo", "data.min_count=1"),
    ):
        run, export = folder / f"{log}-run", folder / f"{log}-export"
        briefly = "pretrain.objective=none", "finetune.epochs=1", "finetune.label_fraction=0.01"
        peaks(*PRECTR, "fit", folder / log, "--out", run, *options, *briefly)
        peaks(*PRECTR, "export", run, "--out", export, "--onnx")
        with (folder / log).open() as file:
            header, mark = (PRESETS["criteo"].layouts[0], "\t") if log == "criteo" else (None, ",")
            requests = [[row] for row in islice(csv.DictReader(file, header, delimiter=mark), 1000)]
        encode, session = (
            RowEncoder(export).encode,
            onnxruntime.InferenceSession(export / "model.onnx"),
        )
        inputs = list(map(encode, requests))
        ours = [_each(encode, requests) for _ in range(ROUNDS)]
        theirs = [_each(partial(session.run, ["score"]), inputs) for _ in range(ROUNDS)]
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        said.append(f"{log} {_spread(ratios)}, {min(ours):.0f} against {min(theirs):.0f} µs")
    return f"encoding one row, in times ONNX Runtime's scoring: {'; '.join(said)}"


def _each(work: Callable[[Any], object], items: Sequence[Any]) -> float:
    """Return the median microseconds of one call."""
    return 1e6 * statistics.median(timeit.timeit(partial(work, item), number=1) for item in items)


if __name__ == "__main__":
    work = new_folder(__doc__)
    of_files = time_prepare, time_many_files, time_predict
    for measure in (*of_files, time_start, time_one_row, time_encoding):
        print(measure(work), flush=True)
