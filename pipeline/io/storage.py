"""Reading, writing and removing files, wherever they are stored.

Inside a folder that is being recorded, only the files that prectr wrote are replaced or removed.
Elsewhere nothing is removed, and a write replaces the one file that the user named.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prectr.pipeline.errors import UserError
from prectr.pipeline.io import deletion, drafts
from prectr.pipeline.io.access import (
    S3,
    absolute,
    exists,
    files_under,
    is_folder,
    is_remote,
    is_s3,
    is_same_file,
    is_taken,
    join,
    lies_in,
    local,
    names_in,
    open_binary,
    read_range,
    sizes_under,
)
from prectr.pipeline.io.drafts import naming, no_room, require_room, writable
from prectr.pipeline.io.record import LOG_BYTES, record_of

__all__ = [
    "S3",
    "GrowingFile",
    "absolute",
    "borrowed",
    "digest",
    "exists",
    "files_under",
    "is_folder",
    "is_foreign",
    "is_ours",
    "is_remote",
    "is_s3",
    "is_same_file",
    "is_taken",
    "join",
    "lies_in",
    "local",
    "names_in",
    "naming",
    "no_room",
    "open_binary",
    "read_range",
    "read_text",
    "remove",
    "require_room",
    "sizes_under",
    "writable",
    "write_json",
    "write_text",
    "writing",
]


@contextmanager
def borrowed(path: str) -> Iterator[str]:
    """Yield a local path of the file, and keep no download of it afterwards."""
    copy = local(path)
    try:
        yield copy
    finally:
        if is_s3(path):
            deletion.delete_file(copy)


def digest(path: str) -> str:
    with borrowed(path) as copy, open(copy, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_ours(path: str) -> bool:
    """Tell whether the path holds a file that prectr wrote, in a folder that is being recorded."""
    record = record_of(path)
    return record is not None and record.owns(path)


def is_foreign(path: str) -> bool:
    """Tell whether the path holds something that a write in a recorded folder must not replace."""
    return record_of(path) is not None and is_taken(path) and not is_ours(path)


def remove_temporary(folder: str) -> None:
    """Delete a temporary folder that another of prectr's processes made, and has not outlived."""
    deletion.delete_tree(folder)


def remove(path: str) -> None:
    """Delete the files that prectr wrote at or below the path, and leave all others."""
    if record := record_of(path):
        record.remove(path)


@contextmanager
def writing(path: str, durable: bool = True, is_log: bool = False) -> Iterator[str]:
    """Yield a local path to write. It becomes `path` only if the block ends without an error.

    A durable file is on the disk before it has its name, so a power cut cannot leave it short.
    """
    record = record_of(path)
    if record is None:
        path = _named_by_user(path)
    elif link := record.link_on_way_to(path):
        raise record.in_the_way(link)
    with drafts.drafting(path) as draft:
        yield draft
        if durable and not is_remote(path):
            drafts.flush(draft)
        if record:
            record.publish(draft, path, durable, is_log)
        else:
            deletion.move_into_place(draft, path)


def copy(source: str, target: str) -> None:
    with borrowed(source) as original, writing(target) as draft:
        shutil.copyfile(original, draft)


def link(source: str, target: str) -> bool:
    """Give a file a second name, which takes no room, and tell whether the storage allows that."""
    if is_remote(source) or is_remote(target):
        return False
    with suppress(_NoLink), writing(target) as draft:
        try:
            os.link(os.path.realpath(source), draft)
        except OSError as error:
            raise _NoLink from error
        return True
    return False


class _NoLink(Exception):
    """The file systems differ, or have no hard links."""


def _named_by_user(path: str) -> str:
    """Return the file that an --out leads to, and clear the drafts that a kill left beside it."""
    if os.path.islink(path):
        path = os.path.realpath(path)
    if not is_remote(path) and os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"Cannot write {path}: it is not a plain file. Choose another --out.")
    drafts.sweep_beside(path)
    return path


class GrowingFile:
    """A log file. A remote file cannot be appended to, so it is sent whole from time to time."""

    _SEND_EVERY_SECONDS = 30

    def __init__(self, path: str, content: bytes) -> None:
        self._path, self._content = path, bytearray(content)
        self._send()

    def append(self, content: bytes) -> None:
        if is_remote(self._path):
            self._content += content
            if time.monotonic() - self._sent_at > self._SEND_EVERY_SECONDS:
                self._send()
        elif len(self._content) < LOG_BYTES:
            # The record knows a log by its first bytes, so these are entered as they come.
            self._content += content
            self._send()
        else:
            if (record := record_of(self._path)) and is_foreign(self._path):
                raise record.in_the_way(self._path)
            with naming(self._path), open(self._path, "ab") as file:
                file.write(content)

    def sync(self) -> None:
        if is_remote(self._path):
            self._send()

    def _send(self) -> None:
        with writing(self._path, is_log=True) as draft:
            Path(draft).write_bytes(self._content)
        self._sent_at = time.monotonic()


def read_text(path: str) -> str:
    return Path(local(path)).read_text(encoding="utf-8-sig")


def write_text(path: str, text: str) -> None:
    with writing(path) as draft:
        Path(draft).write_text(text, encoding="utf-8")


def write_json(path: str, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
