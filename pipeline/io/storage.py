"""Every path goes through here, and so through iopath and the handlers registered with it."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from iopath.common.file_io import g_pathmgr

from prectr.pipeline.errors import UserError
from prectr.pipeline.io import s3

join = os.path.join

S3 = s3.S3Handler()
g_pathmgr.register_handler(S3, allow_override=True)
_PARTIAL = ".partial-"


def is_remote(path: str) -> bool:
    return "://" in path


def _checked(path: str) -> str:
    # Without a handler, iopath takes gs://bucket for a local folder named "gs:".
    if is_remote(path) and not any(map(path.startswith, g_pathmgr._path_handlers)):
        raise UserError(f"{path}: no iopath handler is registered for this kind of path.")
    return path


def exists(path: str) -> bool:
    return bool(g_pathmgr.exists(_checked(path)))


def is_folder(path: str) -> bool:
    return bool(g_pathmgr.isdir(_checked(path)))


def names_in(folder: str) -> list[str]:
    return sorted(g_pathmgr.ls(folder)) if is_folder(folder) else []


def absolute(path: str) -> str:
    return path.rstrip("/") if is_remote(path) else os.path.abspath(path)


def local(path: str) -> str:
    """Return a path on this machine from which the file can be read."""
    if not exists(path):
        raise UserError(f"{path}: no such file.")
    return str(g_pathmgr.get_local_path(path))


@contextmanager
def borrowed(path: str) -> Iterator[str]:
    """Yield a local path of the file, and keep no download of it afterwards."""
    copy = local(path)
    try:
        yield copy
    finally:
        if path.startswith(s3.PREFIX):
            Path(copy).unlink(missing_ok=True)


def open_binary(path: str) -> IO[bytes]:
    """Open a file to read parts of it, without fetching the rest."""
    file: IO[bytes] = g_pathmgr.open(_checked(path), "rb")
    return file


def digest(path: str) -> str:
    with borrowed(path) as copy, open(copy, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove(path: str) -> None:
    """Delete a file, or a folder, if there is one."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)  # iopath removes only files
    elif is_remote(path) and is_folder(path):
        for name in names_in(path):
            remove(join(path, name))
    elif exists(path):
        g_pathmgr.rm(path)


def sweep(folder: str) -> None:
    """Delete the drafts that a killed process left."""
    for name in names_in(folder):
        if name.startswith(_PARTIAL):
            remove(join(folder, name))


@contextmanager
def writable(folder: str) -> Iterator[None]:
    """Make the folder, and explain a failure to do so or to create something in it."""
    try:
        g_pathmgr.mkdirs(folder)
        yield
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        way_out = "Make room" if error.errno == errno.ENOSPC else "Choose another --out"
        raise UserError(f"Cannot write in {folder}: {cause}. {way_out}.") from error


@contextmanager
def writing(path: str, durable: bool = True) -> Iterator[str]:
    """Yield a local path to write. It becomes `path` only if the block ends without an error.

    A durable file is on the disk before it has its name, so a power cut cannot leave it short.
    """
    remote = is_remote(_checked(path))
    if not remote and os.path.islink(path):
        path = os.path.realpath(path)
    if not remote and exists(path) and not g_pathmgr.isfile(path):
        raise UserError(f"Cannot write {path}: it is not a plain file. Choose another --out.")
    folder, name = os.path.split(path)
    with writable(folder or "."):
        scratch = tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=None if remote else folder)
    with scratch, naming(path):
        draft = join(scratch.name, name)
        yield draft
        if remote:
            g_pathmgr.copy_from_local(draft, path, overwrite=True)
            return
        if durable:
            with open(draft, "rb") as file:
                os.fsync(file.fileno())
        os.replace(draft, path)


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Name the file that met a full disk, which the system's error does not."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise no_room(path, os.strerror(error.errno)) from error


def no_room(path: str, cause: str) -> UserError:
    return UserError(f"Cannot write {path}: {cause}. Make room, and run the same command again.")


class GrowingFile:
    """A log file. A remote file cannot be appended to, so it is sent whole from time to time."""

    _SEND_EVERY_SECONDS = 30

    def __init__(self, path: str, content: bytes) -> None:
        self._path, self._content = path, bytearray(content)
        self._send()

    def append(self, content: bytes) -> None:
        if not is_remote(self._path):
            with naming(self._path), open(self._path, "ab") as file:
                file.write(content)
            return
        self._content += content
        if time.monotonic() - self._sent_at > self._SEND_EVERY_SECONDS:
            self._send()

    def sync(self) -> None:
        if is_remote(self._path):
            self._send()

    def _send(self) -> None:
        with writing(self._path) as draft:
            Path(draft).write_bytes(self._content)
        self._sent_at = time.monotonic()


def claim(folder: str, contents: Collection[str], marker: str) -> None:
    """Check that `folder` can be written, and that any of `contents` in it is ours to replace.

    It is ours if the file `marker` is there, which this creates.
    """
    names = names_in(folder)
    if marker not in names and (foreign := sorted(set(names).intersection(contents))):
        raise UserError(
            f"{folder} holds {foreign[0]}, which this command would replace. Choose another --out."
        )
    write_text(join(folder, marker), "")


def read_text(path: str) -> str:
    return Path(local(path)).read_text(encoding="utf-8-sig")


def write_text(path: str, text: str) -> None:
    with writing(path) as draft:
        Path(draft).write_text(text, encoding="utf-8")


def write_json(path: str, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
