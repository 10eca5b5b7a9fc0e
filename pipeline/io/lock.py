"""A lock admits one job at a time to a folder. A job that dies leaves none to remove by hand."""

import fcntl
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from prectr.pipeline.errors import Interruption, UserError, abort
from prectr.pipeline.io import access, deletion, storage
from prectr.pipeline.io.record import Record

LOCK = ".lock"
RENEW_SECONDS = 2.0
LEASE_SECONDS = 30.0
_CONTENT = re.compile(rb"process \d+ on \S+(\n[0-9a-f-]{36})?")
"""A lock comes before the folder's record, so prectr knows its lock files by this content."""


def locked(folder: str) -> AbstractContextManager[None]:
    """Lock a local or S3 folder. Other iopath handlers offer nothing to build a lock on."""
    if access.is_s3(folder):
        return _leased(folder)
    return nullcontext() if storage.is_remote(folder) else _flocked(folder)


def _holder() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _in_use(folder: str, holder: str) -> UserError:
    return UserError(
        f"{folder} is in use by another job ({holder}). Wait for it, or choose another --out."
    )


def _is_ours(path: str) -> bool:
    found = access.read_start(path, 1024)
    return found is not None and _CONTENT.fullmatch(found[1]) is not None


@contextmanager
def _flocked(folder: str) -> Iterator[None]:
    """Lock the file. One that the user made serves as well, and is neither changed nor deleted."""
    path = storage.join(folder, LOCK)
    if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise Record(folder).in_the_way(path)
    with storage.writable(folder):
        try:
            descriptor, is_new = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), True
        except FileExistsError:
            descriptor, is_new = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), False
    with open(descriptor, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A job that ended just now has removed the file that we hold.
            if not os.path.samestat(os.fstat(descriptor), os.stat(path)):
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            holder = file.read().decode() if _is_ours(path) else f"it holds {LOCK}"
            raise _in_use(folder, holder) from None
        try:
            if is_new or _is_ours(path):
                os.ftruncate(descriptor, os.write(descriptor, _holder().encode()))
            yield
        finally:
            if _is_ours(path) or (is_new and not os.fstat(descriptor).st_size):
                deletion.delete_file(path)


@contextmanager
def _leased(folder: str) -> Iterator[None]:
    """Hold a lease by rewriting an object, which another job takes over once it stops changing.

    The two machines' clocks are never compared.
    """
    path, handler = storage.join(folder, LOCK), storage.S3

    def renew(version: str | None) -> str | None:
        return handler.swap(path, f"{_holder()}\n{uuid.uuid4()}", version)

    def current() -> str | None:
        return (handler.head(path) or {}).get("ETag")

    seen, deadline = current(), time.monotonic() + LEASE_SECONDS
    if seen and not _is_ours(path) and current():
        raise Record(folder).in_the_way(path)
    while seen and time.monotonic() < deadline and current() == seen:
        time.sleep(RENEW_SECONDS / 2)
    version = renew(seen) or renew(None)
    if version is None:
        raise _in_use(folder, storage.read_text(path).partition("\n")[0])
    released = threading.Event()

    def keep(version: str | None) -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(UserError):  # The next turn shows whether an outage cost the lease.
                version = renew(version)
            if version is None:
                abort(Interruption(f"The lock on {folder} was lost, so this job stops."))

    keeper = threading.Thread(target=keep, args=(version,), daemon=True)
    keeper.start()
    try:
        yield
    finally:
        released.set()
        keeper.join()
        if _is_ours(path):
            deletion.delete_file(path)
