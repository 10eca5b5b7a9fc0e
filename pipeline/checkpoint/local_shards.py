"""What one rank holds of a model's tensors."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torchrec.distributed.types import ShardedModule

from prectr.modules.embedding.tables import named_tables


class Shard(NamedTuple):
    """A view of this rank's rows of one tensor."""

    name: str
    tensor: Tensor
    first_row: int
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    replicated: bool


def shards_of(name: str, value: Tensor | ShardedTensor) -> Iterator[Shard]:
    """Yield this rank's shards of a tensor. A plain tensor is one replicated shard."""
    if isinstance(value, ShardedTensor):
        for part in value.local_shards():
            first = part.metadata.shard_offsets[0]
            yield Shard(name, part.tensor.detach(), first, tuple(value.size()), False)
    else:
        yield Shard(name, value.detach(), 0, tuple(value.shape), True)


def local_shards(module: nn.Module) -> Iterator[Shard]:
    """Yield this rank's shards of a module's state, whether or not the module is sharded.

    Rows that a GPU has cached are written back first.
    """
    for name, value in module.state_dict().items():
        yield from shards_of(name, value)


def drop_cached_rows(module: nn.Module) -> None:
    """Empty the GPU's cache of rows, whose copies are stale after a write to the shards."""
    for tables in named_tables(module).values():
        if isinstance(tables.bags, ShardedModule):
            tables.bags.drop_cached_rows()
