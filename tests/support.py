"""Small data, and a quick way to run a function on several ranks."""

import csv
import multiprocessing
import os
import socket
import traceback

import numpy as np
import pyarrow as pa

from prectr.modules.schema import Field, Schema
from prectr.pipeline.config import make_config
from prectr.pipeline.data.dataset import Chunk, Rows, write_split
from prectr.pipeline.models import resolve
from prectr.pipeline.world import join_world

SMALL = ["model.hidden=16", "model.embedding_dim=6", "batch_size=128", "precision=fp32"]
QUICK = [*SMALL, "pretrain.epochs=1", "finetune.epochs=2"]

# Ranks fork from a server that has imported TorchRec once, and has started no threads.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["prectr.pipeline.jobs", "pytest"])


def _rank_main(rank, ranks, port, results, function, arguments):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(ranks),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    try:
        with join_world() as world:
            results.put((rank, function(world, *arguments), None))
    except BaseException:
        results.put((rank, None, traceback.format_exc()))


def on_ranks(ranks, function, *arguments):
    """`function(world, *arguments)` on each rank. A hang fails the test."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    results = _FORKS.Queue()
    processes = [
        _FORKS.Process(target=_rank_main, args=(rank, ranks, port, results, function, arguments))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    try:
        values = {}
        for _ in processes:
            rank, values[rank], failure = results.get(timeout=120)
            assert failure is None, failure
        for process in processes:
            process.join(10)
        return [values[rank] for rank in range(ranks)]
    finally:
        for process in processes:
            process.kill()


def settings(**values):
    """Resolved settings, with `__` for the dot."""
    return resolve(make_config({key.replace("__", "."): value for key, value in values.items()}))


def make_rows(folder, rows, sizes=(3, 11, 50, 7), seed=0, ids=None):
    """Prepared random rows, with the [F, rows] ids and the labels that were written."""
    random = np.random.default_rng(seed)
    if ids is None:
        ids = np.stack([(random.random(rows) ** 2 * size).astype(np.int32) for size in sizes])
    labels = (np.arange(rows) % 3 == 0).astype(np.int8)
    counts = [np.bincount(column, minlength=size) for column, size in zip(ids, sizes, strict=True)]
    schema = Schema(tuple(Field(f"field{i}", c) for i, c in enumerate(counts)), "test")
    chunk = Chunk(ids, pa.array(labels), pa.array(np.arange(rows)))
    split = write_split(str(folder), "train", schema, [chunk])
    return Rows.of(str(folder), schema, split), ids, labels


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
