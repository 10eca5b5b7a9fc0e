"""Finding the files that a user's paths, folders and patterns stand for."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import takewhile
from urllib.parse import unquote

from prectr.pipeline.data.readers import movielens
from prectr.pipeline.data.readers.tables import TableFiles, table_in
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import outputs, storage

_OURS = {"prepared.json", "export.json", ".prectr-run", ".prectr-study"}
"""Files that mark a folder as written by prectr, and so as holding no raw data."""
_MAGIC = re.compile(r"[*?[]")
_PARTITION = re.compile(r"[^=]+=.*", re.DOTALL)

TableIn = Callable[[str], TableFiles | None]


class _Listed(str):
    """A file's path, with what its folder or its table says of its columns."""

    partitions: Mapping[str, str]
    columns: Sequence[str]

    @classmethod
    def of(cls, path: str, partitions: Mapping[str, str], columns: Sequence[str] = ()) -> str:
        listed = cls(path)
        listed.partitions, listed.columns = partitions, columns
        return listed


def list_files(paths: Sequence[str]) -> list[str]:
    """Return the paths, with each folder or pattern replaced by its live files in sorted order."""
    files, walk = [], partial(_walk, tables=cache(table_in), entries=cache(_s3_entries))
    for path in paths:
        if storage.exists(path):
            top, found = path, list(walk(path, is_listed=False))
        elif magic := _MAGIC.search(path):
            top = path[: path.rfind("/", 0, magic.start()) + 1]
            matches = _match(top, list(filter(None, path[len(top) :].split("/"))))
            found = sorted({file for match in matches for file in walk(match)})
        else:
            raise UserError(f"{path}: no such file.")
        if not found and storage.exists(path) and not storage.is_folder(path):
            raise UserError(f"{path} is no live file of its Delta table. Name the table's folder.")
        if not found:
            raise UserError(f"{path}: it holds no file of data.")
        files += [_with_partitions(file, top) for file in found]
    return movielens.without_companions(files)


def partitions(path: str) -> Mapping[str, str]:
    """Return the columns that a file's Hive folders stand for, as in day=1/hour=2/a.parquet."""
    if isinstance(path, _Listed):
        return path.partitions
    return _parsed(_innermost_partitions(os.path.dirname(storage.absolute(path))))


def shared_partitions(paths: Iterable[str]) -> set[tuple[str, str]]:
    """Return the columns and values of the folders that hold all these files."""
    return set.intersection(*(set(partitions(path).items()) for path in paths))


def implied_columns(path: str) -> dict[str, str]:
    """Return a file's partitions, and an empty value for each other column of its table."""
    columns = path.columns if isinstance(path, _Listed) else ()
    return {**dict.fromkeys(columns, ""), **partitions(path)}


def _innermost_partitions(folder: str) -> list[str]:
    return list(takewhile(_PARTITION.fullmatch, reversed(folder.split("/"))))[::-1]


def _parsed(folders: Sequence[str]) -> dict[str, str]:
    pairs = (map(unquote, name.split("=", 1)) for name in filter(_PARTITION.fullmatch, folders))
    return {key: "" if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _with_partitions(file: str, top: str) -> str:
    """Below the folder that was named, a partition also counts with plain folders inside it."""
    if isinstance(file, _Listed) or file == top:
        return file
    below = file.removeprefix(top).split("/")[:-1]
    above = _innermost_partitions(storage.absolute(top or ".").rstrip("/"))
    return _Listed.of(file, _parsed([*above, *below]))


def _inside(folder: str) -> list[str]:
    """List a folder, without hidden files and those such as _SUCCESS that Spark leaves."""
    names = storage.names_in(folder or ".")
    if _OURS.intersection(names):
        names = outputs.raw_names(folder or ".")
    return [name for name in names if name[0] != "." and (name[0] != "_" or "=" in name)]


def _s3_entries(folder: str) -> set[str]:
    return set(storage.S3.entries(folder))


def _walk(
    path: str, tables: TableIn, entries: Callable[[str], set[str]], is_listed: bool = True
) -> Iterator[str]:
    whole = storage.absolute(path).rstrip("/")
    if is_listed and storage.is_s3(path) and not path.endswith("/"):
        # Asking would take a request for each file.
        is_folder = f"{os.path.basename(path)}/" in entries(os.path.dirname(path))
    else:
        is_folder = storage.is_folder(path)
    if is_folder or path.endswith(".parquet"):
        table = _table_around(whole if is_folder else os.path.dirname(whole), tables)
        if table:
            yield from _live_files(table, path, whole[len(table.folder) + 1 :])
            return
    if not is_folder:
        yield path
        return
    for name in _inside(path):
        yield from _walk(storage.join(path, name), tables, entries)


def _table_around(folder: str, tables: TableIn) -> TableFiles | None:
    """Find the table that a folder is, or of which it is a partition."""
    while not (table := tables(folder)) and _PARTITION.fullmatch(os.path.basename(folder)):
        folder = os.path.dirname(folder)
    return table


def _live_files(table: TableFiles, path: str, below: str) -> Iterator[str]:
    """Yield those at or under `path`, which lies at `below` in the table's folder."""
    prefix = below and f"{below}/"
    names = [below] if below in table.files else [n for n in table.files if n.startswith(prefix)]
    for name in sorted(names):
        file = path if name == below else storage.join(path, name[len(prefix) :])
        if not storage.is_remote(file) and not os.path.exists(file):
            raise UserError(f"{file} is missing from its Delta table. Copy the table again.")
        yield _Listed.of(file, table.files[name], table.columns)


def _match(folder: str, parts: list[str]) -> Iterator[str]:
    """Expand a pattern as a shell would, but on any storage."""
    if not parts:
        yield folder or "."
        return
    if parts[0] == "**":
        yield from _match(folder, parts[1:])
    for name in fnmatch.filter(_inside(folder), parts[0]):
        yield from _match(storage.join(folder, name), parts if parts[0] == "**" else parts[1:])
