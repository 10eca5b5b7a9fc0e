"""Checking an --out against the command's inputs and the user's files, before any work is done.

These checks only make a refusal early. It is the record that keeps a user's file safe.
"""

import fnmatch
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from prectr.pipeline.errors import UserError
from prectr.pipeline.io import access, drafts, storage
from prectr.pipeline.io.access import join
from prectr.pipeline.io.record import RECORD, Record

logger = logging.getLogger(__name__)


class FolderKind(NamedTuple):
    """A kind of folder that prectr writes: a run, a study, an export or prepared data."""

    marker: str
    """The empty file that marks a folder as one of the kind."""
    names: Collection[str]
    """A folder that is not yet marked must hold none of these."""


def claim(
    folder: str, kind: FolderKind, adopt: Callable[[Record], None], inputs: Iterable[str] = ()
) -> None:
    """Give a locked folder its record and its marker, and clear the drafts that a kill left.

    `adopt` enters prectr's files in a folder that is marked but has no record.
    """
    record, names = Record(folder), access.names_in(folder)
    if kind.marker not in names and (taken := sorted(set(names).intersection(kind.names))):
        raise record.in_the_way(join(folder, taken[0]))
    header = record.header()
    holds_data = any(_is_within(path, folder) for path in inputs)
    if header is None and kind.marker in names:
        adopt(record)
    if header is None or (holds_data and not header.get("holds_data")):
        record.begin(holds_data)
    if kind.marker not in names:
        storage.write_text(join(folder, kind.marker), "")
    drafts.sweep(folder)
    for name in {RECORD, *kind.names}.intersection(names):
        record.sweep(join(folder, name))


def check_free(record: Record, folder: str, patterns: Iterable[str]) -> None:
    """Refuse whatever lies where the patterns say that files will be written, if it is a user's.

    A pattern that ends in a slash asks only that nothing is in the way of that folder.
    """
    names_in = cache(access.names_in)

    def obstacles(parent: str, parts: Sequence[str]) -> Iterator[str]:
        for name in fnmatch.filter(names_in(parent), parts[0]):
            path = join(parent, name)
            if len(parts) == 1:
                if not record.owns(path):
                    yield path
            elif os.path.islink(path) or os.path.isfile(path):
                yield path
            else:
                yield from obstacles(path, parts[1:])

    if folder != record.folder and (os.path.islink(folder) or os.path.isfile(folder)):
        raise record.in_the_way(folder)
    for pattern in patterns:
        for path in obstacles(folder, pattern.split("/")):
            raise record.in_the_way(path)


def check_not_replaced(inputs: Iterable[str], folder: str, names: Iterable[str]) -> None:
    """Refuse an input that lies at or below a name that the command writes in `folder`."""
    places = {join(access.resolved(join(folder, name)), ""): name for name in names}
    for path in inputs:
        for place in filter(join(access.resolved(path), "").startswith, places):
            raise UserError(
                f"{path} is an input, and this command writes {places[place]} in {folder}."
                " Choose another --out."
            )


def check_still_found(named: Collection[str], found: Iterable[str], folder: str) -> None:
    """Refuse to write where a folder or a pattern among the inputs has found raw files."""
    for path in found:
        if path not in named and _is_within(path, folder):
            raise UserError(
                f"--out {folder} holds {path}, which is read as data. Choose another --out."
            )


def check_not_an_input(out: str, inputs: Iterable[str], flag: str = "--out") -> None:
    """Refuse a single file to write that is one of the inputs, by whatever name."""
    for path in inputs:
        if access.is_same_file(out, path):
            alias = "" if path == out else f", as {path}"
            raise UserError(f"{flag} {out} is also an input{alias}. Choose another {flag}.")


def check_apart(out: str, source: str) -> None:
    """Refuse an --out that is the folder `source`, lies in it or holds it, by whatever name."""
    if access.lies_in(out, source) or access.lies_in(source, out):
        raise UserError(f"--out must lie apart from {source}, which is never changed.")


def files_of(folder: str, names: Collection[str]) -> Iterator[str]:
    """Yield prectr's files in a folder. Without a record, they are all that `names` hold."""
    record, present = Record(folder), access.names_in(folder)
    yield from access.files_under(join(folder, RECORD))
    has_record = record.header() is not None
    for name in present:
        path = join(folder, name)
        if name in names:
            # The slash leads through a link, for a part of a run that was moved to another disk.
            files = access.files_under(join(path, "") if os.path.isdir(path) else path)
            yield from filter(record.lists, files) if has_record else files
        elif has_record and record.lists(path):
            yield path


def raw_names(folder: str) -> list[str]:
    """Return the names to read as data in a folder that prectr has marked.

    They are the user's files if the command that marked the folder read its data from there.
    Otherwise there are none, and a warning names what is left out.
    """
    record = Record(folder)
    if (header := record.header()) is None:
        return []

    def is_users(name: str) -> bool:
        files = list(access.files_under(join(folder, name)))
        is_nested = any(f"/{RECORD}/" in file.removeprefix(folder) for file in files)
        return bool(files) and not is_nested and not any(map(record.lists, files))

    visible = (name for name in access.names_in(folder) if not name.startswith((".", "_")))
    names = list(filter(is_users, visible))
    if names and not header.get("holds_data"):
        logger.warning(
            f"{join(folder, names[0])} is left out, as it lies in a folder that prectr wrote."
            " To read it, name it."
        )
        return []
    return names


def _is_within(path: str, folder: str) -> bool:
    """Tell whether the folder holds the file, or the link by which the file was named."""
    return access.lies_in(path, folder) or access.lies_in(os.path.dirname(path) or ".", folder)
