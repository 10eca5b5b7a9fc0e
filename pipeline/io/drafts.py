"""Drafts, in which files are written until they are whole.

Each draft has a folder to itself, whose name is the record of it: a random number, a digest of
the draft's name, and a checksum of both. Its writer holds a lock in that folder while it lives.
"""

import errno
import fcntl
import hashlib
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prectr.pipeline.errors import StorageError, UserError, in_units
from prectr.pipeline.io import deletion
from prectr.pipeline.io.access import is_remote, join, manager

PARTIAL = ".partial-"
_FOLDER = re.compile(re.escape(PARTIAL) + r"([0-9a-f]{16}([0-9a-f]{8}))([0-9a-f]{8})")
_WRITER_LOCK = ".prectr-writer"
_SAFETENSORS_DRAFT = re.compile(r"\.tmp[0-9A-Za-z]{6}")
"""safetensors writes under such a name first, beside the draft that it was asked to write."""


@contextmanager
def drafting(path: str) -> Iterator[str]:
    """Yield a local path at which to write `path`. What is left there afterwards is deleted."""
    parent, name = os.path.split(path)
    with writable(parent or "."):
        folder, lock = _new_folder(_place_of_drafts(path), name)
    try:
        with naming(path):
            yield join(folder, name)
    finally:
        _discard(folder, lock)


def flush(draft: str) -> None:
    """Put a draft on the disk before it has its name, so that a power cut cannot leave it short."""
    with open(draft, "rb") as file:
        os.fsync(file.fileno())


def sweep(folder: str) -> None:
    """Delete the drafts that dead processes left in a local folder, as far as that is allowed."""
    with suppress(OSError):
        for name in filter(is_draft_folder, os.listdir(folder)):
            with suppress(OSError):
                _discard_if_abandoned(join(folder, name))


def sweep_beside(path: str) -> None:
    sweep(_place_of_drafts(path))


def is_draft_folder(name: str) -> bool:
    match = _FOLDER.fullmatch(name)
    return match is not None and _checksum(match[1]) == match[3]


def _place_of_drafts(path: str) -> str:
    return tempfile.gettempdir() if is_remote(path) else os.path.dirname(path) or "."


def _checksum(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def _open_lock(folder: str) -> int:
    return os.open(join(folder, _WRITER_LOCK), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _new_folder(parent: str, name: str) -> tuple[str, int]:
    """Make a draft's folder and lock it. Another is made if a sweep took it before the lock."""
    while True:
        stem = secrets.token_hex(8) + _checksum(name)
        folder = join(parent, PARTIAL + stem + _checksum(stem))
        os.mkdir(folder, 0o700)
        with suppress(FileNotFoundError):
            lock = _open_lock(folder)
            with suppress(OSError):  # Where a file system has no locks, no sweep gets one either.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if os.fstat(lock).st_nlink:
                return folder, lock
            os.close(lock)


def _discard_if_abandoned(folder: str) -> None:
    if os.path.islink(folder):
        return
    lock = _open_lock(folder)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(lock)
    else:
        _discard(folder, lock)


def _discard(folder: str, lock: int) -> None:
    match = _FOLDER.fullmatch(os.path.basename(folder))
    assert match
    try:
        for name in os.listdir(folder):
            is_lock = name == _WRITER_LOCK and not os.fstat(lock).st_size
            if is_lock or _checksum(name) == match[2] or _SAFETENSORS_DRAFT.fullmatch(name):
                deletion.delete_file(join(folder, name))
    finally:
        os.close(lock)
    deletion.delete_if_empty(folder)


@contextmanager
def writable(folder: str) -> Iterator[None]:
    """Make the folder, and explain a failure to do so or to create something in it."""
    try:
        manager(folder).mkdirs(folder)
        yield
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        way_out = "Make room" if error.errno == errno.ENOSPC else "Choose another --out"
        raise StorageError(f"Cannot write in {folder}: {cause}. {way_out}.") from error


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Name the file that met a full disk, which the system's error does not."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise no_room(path, os.strerror(error.errno)) from error


def require_room(path: str, size: int) -> None:
    """Refuse a file whose draft would not fit, before any of it is written."""
    place = _place_of_drafts(path)
    if size > (free := shutil.disk_usage(place).free):
        raise StorageError(
            f"{path} takes {in_units(size)}, and is first written in {place}, which has"
            f" {in_units(free)} free. Make room{' or set TMPDIR' * is_remote(path)}, and run the"
            " same command again."
        )


def no_room(path: str, cause: str) -> UserError:
    return StorageError(f"Cannot write {path}: {cause}. Make room, and run the same command again.")
