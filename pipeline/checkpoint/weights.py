"""The weights that a stage keeps. Any number of ranks can load what another saved."""

from collections.abc import Iterable

from torch import nn

from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.dcp_storage import read_shards, write_shards
from prectr.pipeline.checkpoint.local_shards import Shard, drop_cached_rows, local_shards
from prectr.pipeline.checkpoint.manifests import EPOCH, Weights
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.errors import UserError


def save_weights(
    shards: Iterable[Shard], folder: str, fingerprint: str, epoch: int, context: DistributedContext
) -> Weights:
    """Write the tensors, beside any other epoch's. The caller saves the manifest if it is final."""
    shards = (shard for shard in shards if not state_names.is_training_only(shard.name))
    index = write_shards(shards, folder, context.control, f"{EPOCH}{epoch}/")
    return context.on_rank0(lambda: Weights(fingerprint=fingerprint, epoch=epoch, **dict(index)))


def load_weights(model: nn.Module, folder: str, fingerprint: str) -> None:
    """Load a stage's weights into the model, unless they belong to another vocabulary."""
    weights = Weights.load(folder)
    if weights.fingerprint != fingerprint:
        raise UserError(f"{folder} was trained with another vocabulary than this data's.")
    read_shards(local_shards(model), folder, weights)
    drop_cached_rows(model)
