"""This module finds the files that a user's paths, folders and patterns stand for."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from prectr.pipeline.data.readers import movielens
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import outputs, storage

_OURS = {"prepared.json", "export.json", ".prectr-run", ".prectr-study"}
"""These files mark a folder as written by prectr, and so as holding no raw data."""
_MAGIC = re.compile(r"[*?[]")


def list_files(paths: Sequence[str]) -> list[str]:
    """Return the paths, with each folder or pattern replaced by its files in sorted order."""
    files = []
    for path in paths:
        if storage.exists(path):
            found = list(_walk(path))
        elif magic := _MAGIC.search(path):
            start = path.rfind("/", 0, magic.start()) + 1
            matches = _match(path[:start], list(filter(None, path[start:].split("/"))))
            found = sorted({file for match in matches for file in _walk(match)})
        else:
            raise UserError(f"{path}: no such file.")
        if not found:
            raise UserError(f"{path}: it holds no file of data.")
        files += found
    return movielens.without_companions(files)


def _inside(folder: str) -> list[str]:
    """List a folder, without hidden files and those such as _SUCCESS that Spark leaves."""
    names = storage.names_in(folder or ".")
    if _OURS.intersection(names):
        names = outputs.raw_names(folder or ".")
    return [name for name in names if not name.startswith((".", "_"))]


def _walk(path: str) -> Iterator[str]:
    if not storage.is_folder(path):
        yield path
    for name in _inside(path):
        yield from _walk(storage.join(path, name))


def _match(folder: str, parts: list[str]) -> Iterator[str]:
    """Expand a pattern as a shell would, but on any storage."""
    if not parts:
        yield folder or "."
        return
    if parts[0] == "**":
        yield from _match(folder, parts[1:])
    for name in fnmatch.filter(_inside(folder), parts[0]):
        yield from _match(storage.join(folder, name), parts if parts[0] == "**" else parts[1:])


def partitions(path: str) -> dict[str, str]:
    """Return the columns that a file's Hive folders stand for, as in day=1/hour=2/a.parquet."""
    found: list[tuple[str, str]] = []
    for name in reversed(os.path.dirname(storage.absolute(path)).split("/")):
        key, equals, value = map(unquote, name.partition("="))
        if not key or not equals:
            break
        found.append((key, "" if value == "__HIVE_DEFAULT_PARTITION__" else value))
    return dict(reversed(found))
