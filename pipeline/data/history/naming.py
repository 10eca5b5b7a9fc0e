"""The name of each input file's output."""

import os
import re
from collections.abc import Callable, Mapping, Sequence

from prectr.pipeline.data.compression import SUFFIXES
from prectr.pipeline.data.readers.listing import list_files
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import access, storage

_COMPRESSION = "|".join(map(re.escape, SUFFIXES))
_ENDING = re.compile(rf"(?<=[^/])(\.[a-z][a-z0-9]*)??({_COMPRESSION})?$", re.IGNORECASE)
"""Matches a format's suffix and a compression's, but not the day in log.2024-01-31."""


def output_names(paths: Sequence[str], is_output: Callable[[str], bool]) -> dict[str, str]:
    """Return the input file for each output, sorted by the output's path below its folder.

    A folder or a pattern may also find what an earlier run wrote, for which `is_output` holds.
    """
    inputs: dict[str, str] = {}
    seen: set[str] = set()
    every = set(list_files(paths))  # Only a listing of all paths knows MovieLens's companions.
    for path in paths:
        found = [file for file in list_files([path]) if file in every]
        for file in [file for file in found if not is_output(file)] or found:
            name = _ENDING.sub(".parquet", _below(path, file), count=1)
            if access.resolved(file) in seen:
                raise UserError(f"{file} is named twice, so its rows would count twice.")
            if name in inputs:
                raise _clash(inputs[name], file, name)
            inputs[name] = file
            seen.add(access.resolved(file))
    for name, file in inputs.items():
        while name := os.path.dirname(name):
            if name in inputs:
                raise _clash(inputs[name], file, name)
    return dict(sorted(inputs.items()))


def in_tie_order(paths: Mapping[str, Sequence[str]]) -> list[tuple[str, str]]:
    """Return each file with its split, in the order that the files' outputs would have."""
    found = {}
    for split, named in paths.items():
        every = set(list_files(named))
        for path in named:
            for file in filter(every.__contains__, list_files([path])):
                found[file, split] = _ENDING.sub(".parquet", _below(path, file), count=1), file
    return sorted(found, key=found.__getitem__)


def _below(path: str, file: str) -> str:
    """Return a file's path below the folder that was named, or in which a pattern starts."""
    if path == file:
        return os.path.basename(file)
    folder = path if storage.exists(path) else re.split(r"[^/]*[*?[]", path)[0]
    name = os.path.relpath(file, folder or ".")
    return os.path.basename(file) if name.startswith("../") else name


def _clash(first: str, second: str, name: str) -> UserError:
    return UserError(
        f"{first} and {second} would both be written to {name}. Rename one, or give a folder that"
        " holds both, below which files keep their paths."
    )
