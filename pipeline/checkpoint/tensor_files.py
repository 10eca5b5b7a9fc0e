"""Reading and checking the safetensors files of a stage, with no process group."""

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import Tensor

from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import Damaged
from prectr.pipeline.io import storage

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
    """Read `count` rows of one tensor, from whichever files hold them."""
    parts: list[Tensor] = []
    for file, (start, rows) in sorted(
        index.tensors[name].files.items(), key=lambda entry: entry[1]
    ):
        low, high = max(first - start, 0), min(first + count - start, rows)
        if 0 <= low <= high and (low < high or not parts):
            path = storage.join(folder, file)
            try:
                with safe_open(storage.local(path), "pt") as opened:
                    parts.append(opened.get_slice(name)[low:high])
            except SafetensorError as error:
                raise Damaged(f"{path} is damaged: {error}.") from error
    return torch.cat(parts)


def verify(folder: str, index: TensorIndex, group: RankGroup) -> None:
    """Raise `Damaged` on every rank unless each file is as it was written."""

    def check(name: str) -> None:
        path = storage.join(folder, name)
        if not storage.exists(path) or storage.digest(path) != index.digests.get(name):
            raise Damaged(f"{path} is damaged or missing.")

    in_use = {name for tensor in index.tensors.values() for name in tensor.files}
    names = sorted(in_use.union(index.digests))
    group.map_sharded(check, names, threads_for(len(names) // group.size))
