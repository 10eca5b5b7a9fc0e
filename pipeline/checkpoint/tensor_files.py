"""Reading and checking the safetensors files of a stage, with no process group."""

import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import Damaged, UserError, in_units
from prectr.pipeline.io import storage

TYPES = {"F32": torch.float32, "F64": torch.float64, "I64": torch.int64, "I32": torch.int32}
TYPES |= {"F16": torch.float16, "BF16": torch.bfloat16, "I8": torch.int8, "BOOL": torch.bool}
TYPES |= {"U8": torch.uint8, "I16": torch.int16}
_USUAL_HEADER, _LONGEST_HEADER = 1 << 16, 1 << 27
_MAP_NORESERVE = 0x4000
"""Linux's flag, which Python names only from 3.13 on."""
FILE_BYTES = 1 << 27
_THREADS = 4
DRAFT_BYTES = _THREADS * FILE_BYTES
"""A rank holds at most this much of a remote checkpoint in its temporary folder."""


def threads_for(files: int) -> int:
    """Return the threads on which a rank writes, hashes or reads so many files."""
    return max(1, min(files, _THREADS))


class StoredTensor(BaseModel):
    """A tensor's shape and the files that hold its rows."""

    shape: tuple[int, ...]
    """The shape of the whole tensor. A scalar is stored as one row."""
    files: dict[str, tuple[int, int]]
    """The first row and the count of rows that each file holds."""


class TensorIndex(BaseModel):
    """Tensors and their files, by names relative to the manifest's folder."""

    tensors: dict[str, StoredTensor] = {}
    digests: dict[str, str] = {}


def read_rows(folder: str, index: TensorIndex, name: str, first: int, count: int) -> Tensor:
    """Read `count` rows of one tensor, from whichever files hold them. No file is downloaded."""
    parts: list[Tensor] = []
    for file, (start, rows) in sorted(
        index.tensors[name].files.items(), key=lambda entry: entry[1]
    ):
        low, high = max(first - start, 0), min(first + count - start, rows)
        if 0 <= low <= high and (low < high or not parts):
            path = storage.join(folder, file)
            with _parsing(path):
                entry = _entries(path)[name]
                begin, end = entry["data_offsets"]
                step = (end - begin) // max(1, rows)
                content = storage.read_range(path, begin + low * step, begin + high * step)
                shape = (high - low, *entry["shape"][1:])
                parts.append(_tensor(bytearray(content), entry["dtype"], shape))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def mapped_tensors(path: str) -> dict[str, Tensor]:
    """Map a local file's tensors into memory, which may be smaller than they are.

    safetensors would have the system reserve room for a copy of every page.
    """
    with _parsing(path), open(path, "rb") as file:
        entries = _entries(path)
        try:
            pages = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE))
        except OSError as error:
            raise UserError(
                f"Cannot map the {in_units(file.seek(0, 2))} of {path}: {error.strerror}. Raise"
                " `ulimit -v`, allow overcommitting, or export with --int8."
            ) from error
        return {
            name: _tensor(pages[slice(*entry["data_offsets"])], entry["dtype"], entry["shape"])
            for name, entry in entries.items()
        }


def _entries(path: str) -> dict[str, Any]:
    """Read each tensor's entry in a file's header, with its offsets from the start of the file."""
    start = storage.read_range(path, 0, _USUAL_HEADER)
    end = 8 + min(int.from_bytes(start[:8], "little"), _LONGEST_HEADER)
    entries = json.loads((start if end <= len(start) else storage.read_range(path, 0, end))[8:end])
    return {
        name: entry | {"data_offsets": [end + offset for offset in entry["data_offsets"]]}
        for name, entry in entries.items()
        if name != "__metadata__"
    }


def _tensor(content: bytearray | memoryview, kind: str, shape: tuple[int, ...]) -> Tensor:
    dtype = TYPES[kind]
    flat = torch.frombuffer(content, dtype=dtype) if len(content) else torch.empty(0, dtype=dtype)
    return flat.view(shape)


@contextmanager
def _parsing(path: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Damaged(f"{path} is damaged: its header does not describe its tensors.") from error


def verify(folder: str, index: TensorIndex, group: RankGroup) -> None:
    """Raise `Damaged` on every rank unless each file is as it was written."""

    def check(name: str) -> None:
        path = storage.join(folder, name)
        if not storage.exists(path) or storage.digest(path) != index.digests.get(name):
            raise Damaged(f"{path} is damaged or missing.")

    in_use = {name for tensor in index.tensors.values() for name in tensor.files}
    names = sorted(in_use.union(index.digests))
    group.map_sharded(check, names, threads_for(len(names) // group.size))
