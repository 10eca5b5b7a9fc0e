"""Giving the values that training has not seen the embedding that they were measured with."""

import torch
from torch import nn

from prectr.modules.schema import UNKNOWN, Schema
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.local_shards import drop_cached_rows, local_shards
from prectr.pipeline.data.late_values import LateValues
from prectr.pipeline.distributed.group import RankGroup

_BLOCK_ROWS = 1 << 20


@torch.no_grad()
def copy_unknown_rows(model: nn.Module, schema: Schema, late: LateValues, ranks: RankGroup) -> None:
    """Copy each table's out-of-vocabulary row to its late values. Every rank must call this."""
    shards = []
    for shard in local_shards(model):
        table = state_names.key_of_field_table(shard.name)
        for owner in late.bits:
            if shard.shape and table in (state_names.SHARED_TABLE, schema.keys[owner]):
                start = int(schema.offsets[owner]) * (table == state_names.SHARED_TABLE)
                shards.append((shard, owner, shard.first_row - start))
    held = {
        (shard.name, owner): shard.tensor[UNKNOWN - first].to("cpu", copy=True)
        for shard, owner, first in shards
        if 0 <= UNKNOWN - first < len(shard.tensor)
    }
    unknown = {key: row for of_rank in ranks.all_gather(held) for key, row in of_rank.items()}
    for shard, owner, first in shards:
        stop = min(first + len(shard.tensor), schema.sizes[owner])
        for start in range(max(first, 0), stop, _BLOCK_ROWS):
            ids = torch.arange(start, min(start + _BLOCK_ROWS, stop))
            rows = ids[torch.from_numpy(late.among(owner, ids.numpy()))] - first
            shard.tensor[rows] = unknown[shard.name, owner].to(shard.tensor)
    drop_cached_rows(model)
