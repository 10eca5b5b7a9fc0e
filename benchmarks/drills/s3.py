"""Run a job on an S3 mock that throttles and cuts, and read from a slow one."""

import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

import boto3
import numpy as np
import pyarrow as pa

from prectr.benchmarks.drills.processes import Job
from prectr.benchmarks.drills.rehearsal import Rehearsal, expect, new_folder
from prectr.benchmarks.drills.s3_proxy import Faults, faulty_proxy
from prectr.benchmarks.workload import avazu_shape
from prectr.pipeline.data.dataset import GROUP_ROWS, GROUPS_PER_PART, Dataset, Split, write_rows
from prectr.pipeline.data.loader import BatchLoader
from prectr.pipeline.data.synth import long_tail

_HOST, _BUCKET = "127.0.0.1", "drill"
_FILES, _RANK_BATCH, _WANTED_RATE = 8, 2048, 300_000


def _use_only(endpoint: str) -> None:
    """Point this process and its children at the mock, whatever account the user has set up."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        no_proxy=_HOST,
    )


def _bucket(endpoint: str) -> Any:
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    store = boto3.resource("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)
    return store.Bucket(_BUCKET)


def _slow_store(faults: Faults) -> None:
    folder, schema = f"s3://{_BUCKET}/rows", avazu_shape(1_000_000)
    random, size = np.random.default_rng(0), GROUP_ROWS * GROUPS_PER_PART
    ids = [pa.array(long_tail(random.random(size), count), pa.int32()) for count in schema.sizes]
    labels = pa.array(random.integers(2, size=size, dtype=np.int8))
    parts = (write_rows(folder, schema, ids, labels, number) for number in range(_FILES))
    rows = Dataset.of(folder, schema, Split.joined(parts))
    faults.delay_seconds, started = 0.05, time.monotonic()
    read = sum(len(batch.shares) for batch in BatchLoader(rows, _RANK_BATCH, 0).epoch(0))
    rate, faults.delay_seconds = read / (time.monotonic() - started), 0
    expect(rate >= _WANTED_RATE, f"with 50 ms added to a request, a rank reads {rate:,.0f} rows/s")


def _unreliable_store(folder: Path, faults: Faults, bucket: Any) -> None:
    rehearsal = Rehearsal(folder, epochs=1)
    faults.counts.clear()
    faults.throttled, faults.cut = 0.2, 0.05
    with rehearsal.start(f"s3://{_BUCKET}/run") as job:
        expect(job.wait(3600) == 0, f"a job finishes, with {dict(faults.counts)}", job.output)
    faults.throttled = faults.cut = 0
    for stored in bucket.objects.filter(Prefix="run/"):
        (folder / stored.key).parent.mkdir(parents=True, exist_ok=True)
        (folder / stored.key).write_bytes(stored.get()["Body"].read())
    rehearsal.expect_unbroken(folder / "run")


def main() -> None:
    folder, faults = new_folder(__doc__), Faults()
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with (
        Job([sys.executable, "-m", "moto.server", "-H", _HOST, "-p", port]) as store,
        faulty_proxy((_HOST, port), faults) as endpoint,
    ):
        store.wait_for("Running on")
        _use_only(endpoint)
        bucket = _bucket(endpoint)
        bucket.create()
        _unreliable_store(folder, faults, bucket)
        _slow_store(faults)


if __name__ == "__main__":
    main()
