"""Round trips to the server, as ratios to work that takes turns with them."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count, cycle
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from prectr.benchmarks.serving import models
from prectr.benchmarks.serving.client import Client, Server
from prectr.pipeline.data.encoding.encoder import load_schema
from prectr.pipeline.distributed.hardware import keep_freed_memory
from prectr.pipeline.serving.encoding import RowEncoder
from prectr.pipeline.serving.export import ONNX
from prectr.pipeline.serving.loading import load_network, settings_of

Timed = Callable[[], Sequence[float]]
"""Do the next piece of work, and return its seconds on the wall clock and of CPU time."""
CANDIDATES = 500


def _timed(
    work: Callable[[Any], object], items: Sequence[Any], others: Sequence[int] = ()
) -> Timed:
    """The CPU time is that of this process, and of the `others` by their process ids."""
    remaining = cycle(items)
    clocks = [
        time.CLOCK_PROCESS_CPUTIME_ID,
        *(~pid << 3 | 2 for pid in others),
    ]  # Linux's numbering

    def run() -> Sequence[float]:
        item, cpu, start = (
            next(remaining),
            sum(map(time.clock_gettime, clocks)),
            time.perf_counter(),
        )
        work(item)
        return time.perf_counter() - start, sum(map(time.clock_gettime, clocks)) - cpu

    return run


def _asking(server: Server, path: str, contents: Sequence[Any] = (None,)) -> Timed:
    client = Client(server.ready())

    def ask(body: bytes | None) -> None:
        status, answer = client.ask(path, body)
        if status != 200:
            raise RuntimeError(answer)

    bodies = [content and json.dumps(content).encode() for content in contents]
    return _timed(ask, bodies, [worker.pid for worker in server.workers])


def _in_turns(sides: Mapping[str, Timed], turns: int, calls: int) -> dict[str, Any]:
    """Return each side's milliseconds as [median and 99th percentile, clock]. One turn warms."""
    seconds: dict[str, list[Sequence[float]]] = {name: [] for name in sides}
    for _ in range(turns + 1):
        for name, side in sides.items():
            seconds[name] += [side() for _ in range(calls)]
    return {
        name: np.percentile(found[calls:], [50, 99], 0) * 1e3 for name, found in seconds.items()
    }


def _compared(title: str, ours: Any, theirs: Any) -> str:
    lines = [title]
    for clock, *sides in zip(("wall clock", "CPU time"), ours.T, theirs.T, strict=True):
        pairs = zip(*sides, strict=True)
        median, tail = (f"{a / b:.2f}x ({a:.2f} ms against {b:.2f})" for a, b in pairs)
        lines.append(f"  {clock}: median {median}, 99th percentile {tail}")
    return "\n".join(lines)


@contextmanager
def _serving(*paths: Path) -> Iterator[list[Server]]:
    with ExitStack() as stack:
        yield [stack.enter_context(Server(path)) for path in paths]


def _both_ways(folder: Path) -> dict[str, Path]:
    run = models.trained(folder)
    return {"a run": run, "an ONNX export": models.exported(run, with_onnx=True)}


def one_row(folder: Path) -> Iterator[str]:
    requests = [{"rows": [row]} for row in models.rows_in(folder)]
    for way, path in _both_ways(folder).items():
        with _serving(path) as (server,):
            sides = {"row": _asking(server, "/predict", requests)}
            found = _in_turns(sides | {"health": _asking(server, "/v2/health/ready")}, 30, 100)
        yield _compared(f"One row from {way}, against a health check", *found.values())


def _bare_model(path: Path, batches: Sequence[list[models.Row]]) -> Timed:
    """Time the model in this process on encoded rows, in ONNX Runtime if the folder has a graph."""
    keep_freed_memory()  # The server does so too.
    inputs = list(map(RowEncoder(path).encode, batches))
    if (path / ONNX).exists():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(path / ONNX, options)
        return _timed(lambda arrays: session.run(["score"], arrays), inputs)
    network = load_network(str(path), settings_of(str(path), False), load_schema(str(path)))
    tensors = [list(map(torch.from_numpy, arrays.values())) for arrays in inputs]
    return _timed(torch.inference_mode()(lambda given: network(*given)), tensors)


def candidates(folder: Path) -> Iterator[str]:
    """No request is sent twice, but items recur as they do in the log."""
    rows, paths = models.rows_in(folder, 21 * 10 * CANDIDATES), _both_ways(folder)
    starts = range(0, len(rows), CANDIDATES)
    pairs = (models.with_shared(rows[start : start + CANDIDATES]) for start in starts)
    requests, batches = zip(*pairs, strict=True)
    with ExitStack() as stack:
        servers, sides = stack.enter_context(_serving(*paths.values())), {}
        for server, (way, path) in zip(servers, paths.items(), strict=True):
            sides[way] = _asking(server, "/predict", requests)
            sides[f"bare {way}"] = _bare_model(path, batches)
        sides["new"] = _asking(servers[0], "/predict", list(map(_all_new, requests, count(1))))
        found = _in_turns(sides, 20, 10)
    for way in paths:
        title = f"{CANDIDATES} candidates from {way}, against"
        yield _compared(f"{title} the bare model", found[way], found[f"bare {way}"])
    title = f"{CANDIDATES} candidates from a run with values never sent before, against"
    yield _compared(f"{title} the bare model", found["new"], found["bare a run"])


def _all_new(request: models.Row, number: int) -> models.Row:
    """Give each candidate an item and a price that the server cannot have kept."""
    rows = enumerate(request["rows"], number * 10_000)
    return request | {"rows": [row | {"item": n, "price": n / 10_007} for n, row in rows]}


def features(folder: Path) -> Iterator[str]:
    """Each request has a value drawn evenly from the grown field, so caches help least."""
    rows, random, sides = models.rows_in(folder), np.random.default_rng(0), {}
    with ExitStack() as stack:
        for size in (4_400_000, 10_000):
            path, values = models.grown(models.trained(folder), size)
            drawn = values.take(random.integers(len(values), size=len(rows))).to_pylist()
            pairs = zip(rows, drawn, strict=True)
            requests = [{"rows": [row | {models.GROWN: value}]} for row, value in pairs]
            sides[str(size)] = _asking(stack.enter_context(Server(path)), "/predict", requests)
        found = _in_turns(sides, 30, 100)
    yield _compared("One row at 4.4M features, against 10,000", *found.values())
