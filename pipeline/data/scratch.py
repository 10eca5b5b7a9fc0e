"""Arrow files through which the steps of preparing, and its ranks, hand rows on."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import pyarrow as pa

from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import Damaged, Interruption, StorageError, UserError
from prectr.pipeline.io import drafts, storage
from prectr.pipeline.io.lock import locked
from prectr.pipeline.io.record import RECORD, Record, numbered, recording


@contextmanager
def private_scratch() -> Iterator[str]:
    """Yield a temporary folder on this machine, in which `storage.remove` works."""
    with tempfile.TemporaryDirectory(prefix="prectr-") as folder, recording(folder):
        yield folder


@contextmanager
def scratch_beside(out: str, group: RankGroup) -> Iterator[str]:
    """Yield a folder that all ranks see beside the file `out`. Its lock shows that it is in use."""
    folder = group.on_rank0(lambda: _begin(_first_free(_beside(out))))
    try:
        with ExitStack() as lock, recording(folder):
            group.on_rank0(lambda: lock.enter_context(locked(folder)))
            yield folder
    finally:
        if group.rank == 0:
            _clear_if_abandoned(folder)


def sweep_beside(out: str) -> None:
    """Clear the folders that `scratch_beside` made for jobs that were then killed."""
    parent = os.path.dirname(out) or "."
    with suppress(OSError):
        # A remote folder may be too large to list.
        names = [os.path.basename(_beside(out))] if storage.is_remote(out) else os.listdir(parent)
        for name in names:
            if name.startswith(drafts.PARTIAL):
                _clear_if_abandoned(storage.join(parent, name))


def _beside(out: str) -> str:
    return storage.join(os.path.dirname(out), drafts.PARTIAL + os.path.basename(out))


def _first_free(scratch: str) -> str:
    def is_free(folder: str) -> bool:
        if not storage.is_taken(folder):
            return True
        _clear_if_abandoned(folder)
        return not storage.is_taken(folder)

    return next(filter(is_free, numbered(scratch)))


def _begin(folder: str) -> str:
    Record(folder).begin()
    return folder


def is_scratch(folder: str) -> bool:
    return not os.path.islink(folder) and storage.exists(storage.join(folder, RECORD))


def _clear_if_abandoned(folder: str) -> None:
    with suppress(OSError, UserError):
        if is_scratch(folder):
            with locked(folder):
                Record(folder).remove(folder)
            Record(folder).erase()


@contextmanager
def writer(
    path: str, columns: pa.Schema, compressed: bool = True
) -> Iterator[pa.RecordBatchFileWriter]:
    """Yield a file to write. One that goes over the network is always compressed."""
    compression = "lz4" if compressed or storage.is_remote(path) else None
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with (
        storage.writing(path, durable=False) as draft,
        pa.OSFile(draft, "wb") as sink,
        pa.ipc.new_file(sink, columns, options=options) as file,
    ):
        yield file


def write(path: str, batch: pa.RecordBatch, compressed: bool = True) -> None:
    with writer(path, batch.schema, compressed) as file:
        file.write_batch(batch)


def read(path: str) -> Iterator[pa.RecordBatch]:
    with _reading(path), storage.borrowed(path) as local, pa.OSFile(local) as source:
        file = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(use_threads=False))
        for index in range(file.num_record_batches):
            yield file.get_batch(index)


def read_one(path: str, index: int) -> pa.RecordBatch:
    """Read one batch of a file, without fetching the others."""
    opened = storage.open_binary if storage.is_remote(path) else pa.OSFile
    with _reading(path), opened(path) as source:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_file(source, options=options).get_batch(index)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (Interruption, StorageError):
        raise
    except (FileNotFoundError, UserError, pa.ArrowInvalid) as error:
        raise Damaged(f"{path} is missing or damaged. Run the same command again.") from error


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
