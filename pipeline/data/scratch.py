"""Arrow files through which the steps of preparing, and its ranks, hand rows on."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa

from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage

SCRATCH = ".scratch"


@contextmanager
def shared_scratch(scratch: str, group: RankGroup) -> Iterator[str]:
    """Yield a folder that all ranks see, and in which the next try finds what a kill left."""
    if storage.is_remote(scratch) and group.size == 1:
        with tempfile.TemporaryDirectory(prefix="prectr-") as local:
            yield local
        return
    group.on_rank0(lambda: storage.remove(scratch))
    try:
        yield scratch
    finally:
        if group.rank == 0:
            with suppress(OSError, UserError):  # It would hide the error that ended the work.
                storage.remove(scratch)


@contextmanager
def writer(path: str, columns: pa.Schema) -> Iterator[pa.RecordBatchFileWriter]:
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with (
        storage.writing(path, durable=False) as draft,
        pa.OSFile(draft, "wb") as sink,
        pa.ipc.new_file(sink, columns, options=options) as file,
    ):
        yield file


def write(path: str, batch: pa.RecordBatch) -> None:
    with writer(path, batch.schema) as file:
        file.write_batch(batch)


def read(path: str) -> Iterator[pa.RecordBatch]:
    with storage.borrowed(path) as local, pa.OSFile(local) as source:
        file = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(use_threads=False))
        for index in range(file.num_record_batches):
            yield file.get_batch(index)


def read_one(path: str, index: int) -> pa.RecordBatch:
    """Read one batch of a file, without fetching the others."""
    with storage.open_binary(path) as source:
        return pa.ipc.open_file(source).get_batch(index)


def gathered(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.Table]:
    """Gather batches into tables of at least `rows` rows. The last table may have fewer."""
    waiting, count = [], 0
    for batch in batches:
        waiting.append(batch)
        count += len(batch)
        if count >= rows:
            table, waiting, count = pa.Table.from_batches(waiting), [], 0
            yield table
    if count:
        yield pa.Table.from_batches(waiting)
