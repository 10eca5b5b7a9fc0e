"""How long a health check waits beside the largest requests that are allowed, and refused."""

import json
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from prectr.benchmarks.serving import models
from prectr.benchmarks.serving.client import Client, Server
from prectr.pipeline.serving.server.inference_protocol import HEADER_LENGTH
from prectr.pipeline.serving.server.limits import MAX_JSON_VALUES, MAX_ROWS

_INFER = "/v2/models/ctr/infer"


def _requests(rows: list[models.Row]) -> Iterator[tuple[str, str, bytes, dict[str, str]]]:
    rows = rows * (MAX_ROWS // len(rows))
    spare = MAX_JSON_VALUES // len(rows) - len(rows[0]) - 4
    for name, sent in {
        "most rows": rows,
        "most numbers": [row | {"unused": [0.25] * spare} for row in rows],
        "most lists": [row | {"unused": [[]] * (spare // 2)} for row in rows],
        "one cell of 4 MB": [rows[0] | {"unused": [[]] * 1_300_000}],
        "15M zeros": [rows[0] | {"unused": [0] * 15_000_000}],
    }.items():
        yield name, "/predict", json.dumps({"rows": sent}, separators=(",", ":")).encode(), {}
    texts = {name: [str(row[name] or "").encode() for row in rows] for name in rows[0]}
    blocks = {n: b"".join(struct.pack("<I", len(t)) + t for t in ts) for n, ts in texts.items()}
    form = {"datatype": "BYTES", "shape": [len(rows)]}
    sizes = {name: {"binary_data_size": len(block)} for name, block in blocks.items()}
    inputs = [form | {"name": name, "parameters": size} for name, size in sizes.items()]
    head = json.dumps({"inputs": inputs}).encode()
    body = b"".join([head, *blocks.values()])
    yield "most rows, in binary", _INFER, body, {HEADER_LENGTH: str(len(head))}


def health_checks(folder: Path) -> Iterator[str]:
    with Server(models.trained(folder)) as server, ThreadPoolExecutor(1) as pool:
        checker = Client(server.ready())
        for name, path, body, headers in _requests(models.rows_in(folder)):
            start, waits = time.perf_counter(), list[float]()
            answer = pool.submit(Client(server.ready()).ask, path, body, headers)
            while not (waits and answer.done()):
                asked = time.perf_counter()
                checker.ask("/v2/health/ready")
                waits.append(time.perf_counter() - asked)
                time.sleep(0.005)
            yield (
                f"Health checks beside {name} ({len(body) / 2**20:.0f} MiB, status"
                f" {answer.result()[0]} in {time.perf_counter() - start:.1f} s): at most"
                f" {1000 * max(waits):.0f} ms"
            )
