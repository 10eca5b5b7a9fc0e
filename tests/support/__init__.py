"""Small data, and a quick way to run a function on several ranks."""

import csv
import gc
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from prectr.modules.batch import Batch, BatchPosition
from prectr.modules.fields.base import Field
from prectr.modules.fields.multi_hot import MultiHotField
from prectr.modules.objectives import OBJECTIVES
from prectr.modules.schema import Schema
from prectr.pipeline.config.loading import read_settings
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.config.stage import FINETUNE, PRETRAIN
from prectr.pipeline.data.dataset import Dataset, write_rows
from prectr.pipeline.distributed.context import init_distributed
from prectr.pipeline.errors import UserError
from prectr.pipeline.jobs import train as jobs

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
SMALL = ["model.hidden=16", "model.embedding_dim=6", "batch_size=128", "precision=fp32"]
SMALL += ["finetune.refit=false", "finetune.reuse=weights"]
QUICK = [*SMALL, "pretrain.epochs=1", "finetune.epochs=2"]
EVERY_OBJECTIVE = [name for table in OBJECTIVES.values() for name in table]
WITHOUT_HISTORIES = [name for name in EVERY_OBJECTIVE if "next_item" not in name]

# Ranks fork from a server that has imported TorchRec once, and has started no threads.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["prectr.pipeline.jobs.train", "pandas", "pytest", "sklearn.metrics"])


def slow(*values):
    """Mark one case of a test as slow, so that `make test-quick` leaves it out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def _rank_main(rank, ranks, per_node, port, results, function, arguments):
    gc.freeze()
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank % per_node),
        WORLD_SIZE=str(ranks),
        LOCAL_WORLD_SIZE=str(per_node),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    try:
        with init_distributed() as context:
            results.put((rank, function(context, *arguments), None))
    except BaseException:
        results.put((rank, None, traceback.format_exc()))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(ranks, function, *arguments, per_node=None):
    """`function(world, *arguments)` on each rank. A hang fails the test."""
    results = _FORKS.Queue()
    shared = (ranks, per_node or ranks, free_port(), results, function, arguments)
    processes = [_FORKS.Process(target=_rank_main, args=(rank, *shared)) for rank in range(ranks)]
    for process in processes:
        process.start()
    try:
        values = {}
        for _ in processes:
            rank, values[rank], failure = results.get(timeout=240)
            assert failure is None, failure
        for process in processes:
            process.join(10)
        return [values[rank] for rank in range(ranks)]
    finally:
        for process in processes:
            process.kill()


def fit(context, paths, out, assignments):
    """The result, or the message of the error that ended the job."""
    paths = {split: [str(path)] for split, path in paths.items()}
    given = read_settings(None, ["data.label=click", *assignments])
    try:
        return jobs.fit(paths, given, str(out), context)
    except UserError as error:
        return str(error)


def result(run):
    return json.loads((run / "result.json").read_text())


def logged(run, stage):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["stage"] == stage]


def torchx(component, *arguments, j="1x2"):
    command = [BIN / "torchx", "run", "-s", "local_cwd", component, "-j", j, "--", *arguments]
    unactivated = os.environ | {"PATH": "/usr/bin:/bin"}
    return subprocess.run(command, env=unactivated, capture_output=True, text=True)


def settings(**values):
    """Resolved settings, with `__` for the dot."""
    return resolve({key.replace("__", "."): value for key, value in values.items()}).config


def make_rows(folder, rows, sizes=(3, 11, 50, 7), seed=0, ids=None, bags=()):
    """Prepared random rows, with each field's ids and the labels that were written.

    The fields numbered in `bags` hold 1 to 4 ids in a row.
    """
    random = np.random.default_rng(seed)

    def draw(count, size):
        return (random.random(count) ** 2 * size).astype(np.int32)

    ids = [draw(rows, size) for size in sizes] if ids is None else list(ids)
    for field in bags:
        ids[field] = [draw(length, sizes[field]) for length in random.integers(1, 5, rows)]
    labels = (np.arange(rows) % 3 == 0).astype(np.int8)
    counts = [np.bincount(np.hstack(own), minlength=n) for own, n in zip(ids, sizes, strict=True)]
    schema = schema_of(*counts, bags=bags, rows=rows)
    split = write_rows(str(folder), schema, map(pa.array, ids), pa.array(labels))
    return Dataset.of(str(folder), schema, split), ids, labels


def schema_of(*counts, bags=(), rows=100):
    fields = (
        (MultiHotField if i in bags else Field)(f"field{i}", np.asarray(own))
        for i, own in enumerate(counts)
    )
    return Schema(tuple(fields), "test", rows)


def cells(features):
    """A KeyedJaggedTensor as lists: [row][field] -> ids."""
    bags = [bag.tolist() for bag in features.values().split(features.lengths().tolist())]
    return [bags[row :: features.stride()] for row in range(features.stride())]


def batch_of(rows, seed=1, first=0, total=None, padding=0):
    """From [row][field] -> ids."""
    bags = [bag for column in zip(*rows, strict=True) for bag in column]
    features = KeyedJaggedTensor(
        keys=[f"f{field}" for field in range(len(rows[0]))],
        values=torch.tensor([value for bag in bags for value in bag]),
        lengths=torch.tensor(list(map(len, bags)), dtype=torch.int32),
    )
    real = len(rows) - padding
    shares, labels = (torch.arange(len(rows)) < real) / real, torch.arange(len(rows)) % 2.0
    return Batch(features, labels[:, None], shares, BatchPosition(seed, first, total or real))


def stage_of(objective):
    return FINETUNE if objective in OBJECTIVES["finetune"] else PRETRAIN


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


def write_csv(path, rows, encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding) as file:
        csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return path


def read_scores(path):
    header, *rows = read_csv(path)
    assert header == ["score"]
    return np.array([float(score) for (score,) in rows])


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
