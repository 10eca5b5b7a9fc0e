"""Filling tables from the weights of a run whose vocabulary has since gained or lost values."""

from collections.abc import Iterator, Sequence

import torch

from prectr.modules.schema import UNKNOWN, Schema
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.dcp_storage import read_shards
from prectr.pipeline.checkpoint.local_shards import Shard
from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.tensor_files import read_rows
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.id_map import IdMap
from prectr.pipeline.distributed.group import SINGLE_PROCESS
from prectr.pipeline.errors import UserError

_BLOCK_ROWS = 1 << 18


def id_maps(old_folder: str, new_folder: str, weights: Weights) -> list[IdMap]:
    """Return each field's map from the ids that the weights were trained with to the new ones."""
    old, new = (Encoder.load(folder, group=SINGLE_PROCESS) for folder in (old_folder, new_folder))
    if weights.fingerprint != old.schema.fingerprint:
        raise UserError(f"{old_folder} was trained with another vocabulary than the one in it.")
    return [IdMap.between(*pair) for pair in zip(old.vocabularies, new.vocabularies, strict=True)]


class TableGrowth:
    """Copy known rows to their new ids, and start new ones as the unknown row."""

    def __init__(
        self, folder: str, weights: Weights, schema: Schema, maps: Sequence[IdMap]
    ) -> None:
        self._folder, self._weights, self._schema, self._maps = folder, weights, schema, maps

    def fill(self, shards: list[Shard]) -> None:
        """Fill this rank's shards. Tensors that have no row for each id are read as they are."""
        rest = []
        for shard in shards:
            if (table := state_names.key_of_field_table(shard.name)) and shard.shape:
                self._fill_rows(shard, table)
            else:
                rest.append(shard)
        read_shards(rest, self._folder, self._weights)

    def _fields(self, table: str) -> Iterator[tuple[IdMap, int, int]]:
        """Yield each field's map, and its first row in the old table and in the new one."""
        old = new = 0
        for key, id_map in zip(self._schema.keys, self._maps, strict=True):
            if key in self._schema.tables and table in (state_names.SHARED_TABLE, key):
                yield id_map, old, new
                old, new = old + id_map.old_size, new + id_map.new_size

    def _fill_rows(self, shard: Shard, table: str) -> None:
        def read(first: int, count: int) -> torch.Tensor:
            return read_rows(self._folder, self._weights, shard.name, first, count).to(shard.tensor)

        for id_map, old, new in self._fields(table):
            low = max(0, shard.first_row - new)
            high = min(id_map.new_size, shard.first_row + len(shard.tensor) - new)
            if low >= high:
                continue
            rows = shard.tensor[new + low - shard.first_row :][: high - low]
            rows[:] = 0 if state_names.is_optimizer_state(shard.name) else read(old + UNKNOWN, 1)
            for old_ids, new_ids in id_map.blocks(low, high, _BLOCK_ROWS):
                first, last = old_ids[[0, -1]].tolist()
                block = read(old + first, last + 1 - first)
                rows[torch.from_numpy(new_ids - low)] = block[torch.from_numpy(old_ids - first)]
