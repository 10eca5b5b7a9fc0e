"""The weights that a stage keeps. Any number of ranks can load what another saved."""

from collections.abc import Iterable

from torch import nn

from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.dcp_storage import read_shards, write_shards
from prectr.pipeline.checkpoint.local_shards import Shard, drop_cached_rows, local_shards
from prectr.pipeline.checkpoint.manifests import EPOCH, Weights
from prectr.pipeline.checkpoint.tensor_files import verify
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.errors import UserError


def save_weights(
    shards: Iterable[Shard], folder: str, fingerprint: str, epoch: int, context: DistributedContext
) -> Weights:
    """Write the tensors, beside any other epoch's. The caller saves the manifest if it is final."""
    shards = (shard for shard in shards if not state_names.is_training_only(shard.name))
    index = write_shards(shards, folder, context.control, f"{EPOCH}{epoch}/")
    return context.on_rank0(lambda: Weights(fingerprint=fingerprint, epoch=epoch, **dict(index)))


def load_weights(
    model: nn.Module, folder: str, weights: Weights, fingerprint: str, context: DistributedContext
) -> None:
    """Check a stage's files, and load them into the model. Every rank must call this."""
    if weights.fingerprint != fingerprint:
        raise UserError(f"{folder} was trained with another vocabulary than this data's.")
    verify(folder, weights, context)
    shards = [
        shard for shard in local_shards(model) if not state_names.is_training_only(shard.name)
    ]
    context.on_all_ranks(lambda: read_shards(shards, folder, weights))
    drop_cached_rows(model)
