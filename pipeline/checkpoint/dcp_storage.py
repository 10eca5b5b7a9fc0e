"""Saving shards as safetensors files and loading them, through torch.distributed.checkpoint.

That library plans who writes what, checks that the pieces cover each tensor, and works out
which pieces a rank needs under another sharding. The storage is ours, since torch's keeps the index
in a pickle. No rank handles another's rows, nor more than a file's worth on each thread.
"""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from prectr.pipeline.checkpoint.local_shards import Shard
from prectr.pipeline.checkpoint.tensor_files import (
    FILE_BYTES,
    StoredTensor,
    TensorIndex,
    threads_for,
)
from prectr.pipeline.errors import Damaged, UserError, system_refusals
from prectr.pipeline.io import storage
from prectr.pipeline.io.threads import in_threads


def write_shards(
    shards: Iterable[Shard], folder: str, group: dist.ProcessGroup, prefix: str = ""
) -> TensorIndex:
    """Write the shards. Every rank must call this, and only rank 0 gets the index filled in."""
    writer = _Writer(folder, f"{prefix}rank-{group.rank():05d}")
    with _unwrapped():
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(shards), process_group=group)
    return writer.index


def read_shards(shards: Iterable[Shard], folder: str, index: TensorIndex) -> None:
    """Fill this rank's shards. Nothing that does not fit is skipped."""
    shards = list(shards)
    for shard in shards:
        stored = index.tensors.get(shard.name)
        if stored is None or stored.shape != (shard.shape or (1,)):
            raise UserError(f"{folder} holds another model: {shard.name} does not fit.")
    with _unwrapped():
        dcp.load(
            {}, storage_reader=_Reader(folder, index), planner=_LoadPlanner(shards), no_dist=True
        )


@contextmanager
def _unwrapped() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as failure:
        with system_refusals():
            raise next(iter(failure.failures.values()))[0] from None


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


def _chunk(first: int, rows: int, shape: tuple[int, ...]) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(Size([first, *[0] * len(shape[1:])]), Size([rows, *shape[1:]]))


class _SavePlanner(dcp.DefaultSavePlanner):
    """Cut shards into pieces that fit a file. A piece's lowest rank writes it."""

    def __init__(self, shards: Iterable[Shard]) -> None:
        super().__init__(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
        self._pieces: dict[MetadataIndex, Tensor] = {}
        self._items = []
        for name, tensor, first, shape, _ in shards:
            tensor, shape = torch.atleast_1d(tensor), shape or (1,)
            step = max(1, FILE_BYTES * len(tensor) // max(1, tensor.nbytes))
            for start in range(0, len(tensor), step):
                piece = tensor[start : start + step]
                chunk = _chunk(first + start, len(piece), shape)
                data = TensorWriteData(chunk, TensorProperties(tensor.dtype), Size(shape))
                index = MetadataIndex(name, chunk.offsets)
                self._pieces[index] = piece
                self._items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self._items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index]


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, shards: Iterable[Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = {shard.name: shard for shard in shards}

    def create_local_plan(self) -> dcp.LoadPlan:
        stored: Any = self.metadata
        items = []
        for name, tensor, first, shape, _ in self._shards.values():
            wanted = _chunk(first, len(torch.atleast_1d(tensor)), shape)
            items += create_read_items_for_chunk_list(
                name, stored.state_dict_metadata[name], [wanted]
            )
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        tensor: Tensor = torch.atleast_1d(self._shards[index.fqn].tensor)
        return tensor


class _Plain:
    """The steps of torch's storage protocol in which our files need nothing done."""

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None: ...
    def set_up_storage_writer(self, *_: Any, **__: Any) -> None: ...
    def set_up_storage_reader(self, *_: Any, **__: Any) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


class _Writer(_Plain, dcp.StorageWriter):
    def __init__(self, folder: str, stem: str) -> None:
        self._folder, self._stem, self.index = folder, stem, TensorIndex()

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        files: list[dict[str, dcp.WriteItem]] = []
        room = 0
        for item in plan.items:
            size = item.tensor_storage_size() or 0
            if not files or size > room or item.index.fqn in files[-1]:
                files.append({})
                room = FILE_BYTES
            files[-1][item.index.fqn] = item
            room -= size

        def write(file: tuple[dict[str, dcp.WriteItem], str]) -> list[WriteResult]:
            items, name = file
            digest = self._write(name, {k: planner.resolve_data(v) for k, v in items.items()})
            return [WriteResult(item.index, 0, (name, digest)) for item in items.values()]

        named = list(zip(files, self._free_names(), strict=False))
        written = in_threads(write, named, threads_for(len(named)))
        return _done([result for of_file in written for result in of_file])

    def _free_names(self) -> Iterator[str]:
        """Yield this rank's file names in turn, but for any that a user's file has."""
        for number in itertools.count():
            name = f"{self._stem}-{number:04d}.safetensors"
            if not storage.is_foreign(storage.join(self._folder, name)):
                yield name

    def _write(self, name: str, tensors: dict[str, Tensor]) -> str:
        # safetensors refuses tied weights, which a file with one tensor cannot have.
        copies = {
            key: tensor.to("cpu", copy=len(tensors) > 1).contiguous()
            for key, tensor in tensors.items()
        }
        with storage.writing(storage.join(self._folder, name)) as draft:
            Path(draft).touch()
            mode = Path(draft).stat().st_mode
            try:
                save_file(copies, draft)
            except SafetensorError as error:
                raise storage.no_room(storage.join(self._folder, name), str(error)) from error
            Path(draft).chmod(mode)  # safetensors leaves a file that only its owner can read.
            return storage.digest(draft)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        files = {result.index: result.storage_data for of_rank in results for result in of_rank}
        self.index.digests = dict(files.values())
        for name, tensor in metadata.state_dict_metadata.items():
            rows = {
                files[MetadataIndex(name, chunk.offsets)][0]: (chunk.offsets[0], chunk.sizes[0])
                for chunk in tensor.chunks
            }
            self.index.tensors[name] = StoredTensor(shape=tensor.size, files=rows)


class _Reader(_Plain, dcp.StorageReader):
    def __init__(self, folder: str, index: TensorIndex) -> None:
        self._folder, self._index = folder, index

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return dcp.Metadata(
            {
                name: dcp.TensorStorageMetadata(
                    TensorProperties(),
                    Size(stored.shape),
                    [_chunk(*rows, stored.shape) for rows in stored.files.values()],
                )
                for name, stored in self._index.tensors.items()
            }
        )

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        wanted: dict[str, list[dcp.ReadItem]] = {}
        for item in plan.items:
            files = list(self._index.tensors[item.storage_index.fqn].files)
            wanted.setdefault(files[item.storage_index.index or 0], []).append(item)

        def read(name: str) -> None:
            path = storage.join(self._folder, name)
            try:
                with storage.borrowed(path) as local, safe_open(local, "pt") as file:
                    for item in wanted[name]:
                        first, piece = item.storage_offsets[0], file.get_slice(item.dest_index.fqn)
                        planner.resolve_tensor(item).copy_(piece[first : first + item.lengths[0]])
            except SafetensorError as error:
                raise Damaged(f"{path} is damaged: {error}.") from error

        list(in_threads(read, wanted, threads_for(len(wanted))))
        return _done(None)
