"""A lock admits one job at a time to a folder. A job that dies leaves none to remove by hand."""

import fcntl
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from prectr.pipeline.errors import Interruption, UserError, abort
from prectr.pipeline.io import s3, storage

LOCK = ".lock"
RENEW_SECONDS = 2.0
LEASE_SECONDS = 30.0


def locked(folder: str) -> AbstractContextManager[None]:
    """Lock a local or S3 folder. Other iopath handlers offer nothing to build a lock on."""
    if folder.startswith(s3.PREFIX):
        return _leased(folder)
    return nullcontext() if storage.is_remote(folder) else _flocked(folder)


def _holder() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _in_use(folder: str, holder: str) -> UserError:
    return UserError(
        f"{folder} is in use by another job ({holder}). Wait for it, or choose another --out."
    )


@contextmanager
def _flocked(folder: str) -> Iterator[None]:
    path = storage.join(folder, LOCK)
    with storage.writable(folder):
        file = open(path, "a+", encoding="utf-8")  # noqa: SIM115
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A job that ended just now has removed the file that we hold.
            if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            file.seek(0)
            raise _in_use(folder, file.read()) from None
        try:
            file.truncate(0)
            os.write(file.fileno(), _holder().encode())
            yield
        finally:
            storage.remove(path)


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
        storage.remove(path)
