"""One job at a time in a folder. A job that dies leaves no lock to remove by hand."""

import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from filelock import FileLock, Timeout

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


def _signature(path: str) -> str | None:
    """Return the holder that a lock file names, or None if prectr did not write the file."""
    found = access.read_start(path, 1024)
    return found[1].decode() if found and _CONTENT.fullmatch(found[1]) else None


@contextmanager
def _flocked(folder: str) -> Iterator[None]:
    """Lock the file. One that the user made serves as well, and is neither changed nor deleted."""
    path = storage.join(folder, LOCK)
    if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise Record(folder).in_the_way(path)
    is_new = not os.path.exists(path)

    def sign(descriptor: int) -> None:
        if is_new or _signature(path):
            with suppress(OSError):  # On a full disk the lock holds without its holder's name.
                os.ftruncate(descriptor, os.write(descriptor, _holder().encode()))

    lock = FileLock(path, blocking=False, fallback_to_soft=False, on_acquired=sign)
    with storage.writable(folder):
        try:
            lock.acquire()
        except Timeout:
            raise _in_use(folder, _signature(path) or f"it holds {LOCK}") from None
    try:
        yield
    finally:
        if _signature(path) or (is_new and access.read_start(path, 1) == (0, b"")):
            deletion.delete_file(path)
        lock.release()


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
    if seen and not _signature(path) and current():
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
        if _signature(path):
            deletion.delete_file(path)
