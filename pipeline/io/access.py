"""Looking at files and reading them, through iopath and the handlers registered with it."""

import os
from collections.abc import Iterator
from typing import IO

from iopath.common.file_io import PathManager, g_pathmgr

from prectr.pipeline.errors import UserError
from prectr.pipeline.io import s3

join = os.path.join

S3 = s3.S3Handler()
# iopath's global manager belongs to the host program, which may have its own handler for s3://.
_S3_MANAGER = PathManager()
_S3_MANAGER.register_handler(S3)


def is_remote(path: str) -> bool:
    return "://" in path


def _is_registered(path: str) -> bool:
    return any(path.startswith(prefix) for prefix in g_pathmgr._path_handlers.keys() - {s3.PREFIX})


def is_s3(path: str) -> bool:
    """Tell whether prectr's S3 handler serves the path."""
    return path.startswith(s3.PREFIX) and not _is_registered(path)


def manager(path: str) -> PathManager:
    """Return the iopath manager that has a handler for the path."""
    if is_s3(path):
        return _S3_MANAGER
    # Without a handler, iopath takes gs://bucket for a local folder named "gs:".
    if is_remote(path) and not _is_registered(path):
        raise UserError(f"{path}: no iopath handler is registered for this kind of path.")
    return g_pathmgr


def exists(path: str) -> bool:
    return bool(manager(path).exists(path))


def is_folder(path: str) -> bool:
    return bool(manager(path).isdir(path))


def is_taken(path: str) -> bool:
    """Tell whether anything has this name, be it a link that leads nowhere."""
    return os.path.islink(path) or exists(path)


def names_in(folder: str) -> list[str]:
    if is_s3(folder) or is_folder(folder):
        return sorted(manager(folder).ls(folder))
    return []


def files_under(path: str) -> Iterator[str]:
    """Yield the path if it is a file, or else all files below it. Links count as files."""
    if is_s3(path):
        yield from (file for file, _ in S3.sizes_under(path))
    elif is_folder(path) and not os.path.islink(path):
        for name in names_in(path):
            yield from files_under(join(path, name))
    elif is_taken(path):
        yield path


def sizes_under(path: str) -> dict[str, int]:
    """Return the bytes of the file at the path, or of each below it. Links are followed."""
    if is_s3(path):
        return dict(S3.sizes_under(path))
    sizes = {}
    for name in files_under(join(path, "") if is_folder(path) else path):
        with open_binary(name) as file:
            sizes[name] = file.seek(0, os.SEEK_END)
    return sizes


def absolute(path: str) -> str:
    return path.rstrip("/") if is_remote(path) else os.path.abspath(path)


def resolved(path: str) -> str:
    """Return the place that a path leads to, through symbolic links and `..`."""
    return path.rstrip("/") if is_remote(path) else os.path.realpath(path)


def lies_in(path: str, folder: str) -> bool:
    """Tell whether a path resolves to the folder, or to a place inside it."""
    return join(resolved(path), "").startswith(join(resolved(folder), ""))


def is_same_file(first: str, second: str) -> bool:
    """Tell whether two paths lead to one file, also through a hard link."""
    paths = resolved(first), resolved(second)
    return paths[0] == paths[1] or (all(map(os.path.exists, paths)) and os.path.samefile(*paths))


def local(path: str) -> str:
    """Return a path on this machine from which the file can be read."""
    if not exists(path):
        raise UserError(f"{path}: no such file.")
    return str(manager(path).get_local_path(path))


def open_binary(path: str) -> IO[bytes]:
    """Open a file to read parts of it, without fetching the rest."""
    file: IO[bytes] = manager(path).open(path, "rb")
    return file


def read_start(path: str, count: int) -> tuple[int, bytes] | None:
    """Return a plain file's size and its first `count` bytes, or None if there is no such file."""
    if is_s3(path):
        return S3.read_start(path, count)
    if os.path.islink(path) or not manager(path).isfile(path):
        return None
    with open_binary(path) as file:
        start = file.read(count)
        return file.seek(0, os.SEEK_END), start


def read_range(path: str, start: int, stop: int) -> bytes:
    """Read some of a file's bytes, in one request. They are fewer if the file ends before."""
    if is_s3(path):
        return S3.read_range(path, start, stop) if stop > start else b""
    with open_binary(path) as file:
        file.seek(start)
        return file.read(stop - start)
