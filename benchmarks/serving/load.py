"""A load test: many clients, a tenth of their requests malformed, and five swaps of the model."""

import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prectr.benchmarks.drills.processes import family
from prectr.benchmarks.serving import models
from prectr.benchmarks.serving.client import Client, Server, point
from prectr.pipeline.serving.engines import TOLERANCE
from prectr.pipeline.serving.loading import TENSORS
from prectr.pipeline.serving.model import Model

_KINDS = 200
"""The number of different requests."""


class Probe(NamedTuple):
    """A request, with its right scores by each model's folder unless it is malformed."""

    body: bytes
    scores: Mapping[str, NDArray[np.float64]] | None


class Outcome(NamedTuple):
    answers: Counter[str]
    """The right answers are counted by their model's folder, and others as refused or wrong."""
    mebibytes: list[float]
    """The server's memory before each swap, and at the end."""


def _malformed(row: models.Row, kind: int) -> bytes:
    whole = json.dumps({"rows": [row]}).encode()
    contents: list[Any] = [
        {"rows": [row, row | {"item": [1, 2]}]},
        {"rows": [row | {"price": "cheap"}] * 10},
        {"rows": [{"item": 1}]},
        {"rows": [row, 7]},
        {"rows": [row], "shared": row},
        [row],
    ]
    bodies = [whole[:-9], b"\xff" + whole, b"[" * 5000, *(json.dumps(c).encode() for c in contents)]
    return bodies[kind % len(bodies)]


def _probes(rows: list[models.Row], folders: Sequence[Path]) -> list[Probe]:
    """Most requests have a few rows, and some have 200 candidates."""
    loaded, probes = {folder.name: Model(folder) for folder in folders}, []
    for number in range(_KINDS):
        size = 200 if number % 50 == 1 else 1 + number % 7
        request, whole = models.with_shared(rows[number : number + size])
        if number % 10:
            scores = {name: model.predict(whole) for name, model in loaded.items()}
            body = json.dumps(request if number % 2 else {"rows": whole}).encode()
            probes.append(Probe(body, scores))
        else:
            probes.append(Probe(_malformed(whole[0], number // 10), None))
    return probes


def _verdict(probe: Probe, status: int, answer: Any) -> str:
    if probe.scores is None:
        return "refused" if 400 <= status < 500 and answer["error"] else "wrong"
    if status != 200 or (folder := answer["model"].rpartition("-")[0]) not in probe.scores:
        return "wrong"
    return folder if np.abs(answer["scores"] - probe.scores[folder]).max() <= TOLERANCE else "wrong"


def under_load(
    rows: list[models.Row], first: Path, second: Path, requests: int, clients: int
) -> Outcome:
    """Swap between a model and an export of another, and once to a damaged copy of that export.

    The clients go on past `requests` if the swaps have not ended by then.
    """
    probes, numbers, sent = _probes(rows, [first, second]), count(), [0]
    is_swapping, memory = [True], []

    def send(port: int) -> Counter[str]:
        client, answers = Client(port), Counter[str]()
        while (number := next(numbers)) < requests or is_swapping:
            sent[0], probe = number, probes[number % len(probes)]
            status, answer = client.ask("/predict", probe.body)
            verdict = _verdict(probe, status, json.loads(answer))
            answers[verdict] += 1
            if verdict == "wrong":
                print(f"{probe.body[:200]!r} got {status} {answer[:200]!r}", file=sys.stderr)
        return answers

    with tempfile.TemporaryDirectory(prefix="prectr-") as scratch:
        link, damaged = Path(scratch, "current"), Path(scratch, "damaged")
        shutil.copytree(second, damaged)
        weights = bytearray((damaged / TENSORS).read_bytes())
        weights[-99] ^= 0x40
        (damaged / TENSORS).write_bytes(weights)
        point(link, first.resolve())
        with Server(link, "--workers", 2) as server, ThreadPoolExecutor(clients) as pool:
            sending = [pool.submit(send, server.ready()) for _ in range(clients)]

            def measure() -> None:
                shares = (process.memory_full_info().pss for process in family(server.pid))
                memory.append(sum(shares) / 2**20)

            try:
                for swap, target in enumerate((second, first, damaged, second, first), 1):
                    while sent[0] < requests * swap // 6 and not all(f.done() for f in sending):
                        time.sleep(0.05)
                    measure()
                    start = len(server.output)
                    point(link, target.resolve())
                    server.wait_for("is refused" if target == damaged else "in place of", start)
            finally:
                is_swapping.clear()
            answers = sum((future.result() for future in sending), Counter[str]())
            measure()
    return Outcome(answers, memory)


def load_test(folder: Path) -> Iterator[str]:
    first, second = models.trained(folder), models.exported(models.trained(folder, 1), True)
    answers, memory = under_load(models.rows_in(folder), first, second, 50_000, 32)
    yield f"{answers.total():,} requests, {answers['wrong']} answered wrongly: {dict(answers)}"
    yield "MiB before each swap, and at the end: " + ", ".join(f"{size:.0f}" for size in memory)
    if answers["wrong"]:
        raise SystemExit(1)
