"""Filling tables from the weights of a run that had other values, or other columns."""

from collections.abc import Iterator, Sequence

import torch

from prectr.modules.fields.base import Field
from prectr.modules.schema import MISSING, UNKNOWN, Schema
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
    maps = list(map(IdMap.between, old.vocabularies, new.vocabularies))
    return maps + list(map(IdMap.of_new_field, new.schema.sizes[len(maps) :]))


class TableGrowth:
    """Copy known rows to their new ids, and start new ones as the unknown row.

    A new field keeps the weights that it was built with. An absent one reads as the mask vector, if
    pretraining left one.
    """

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
            elif not self._maps[-1].old_size and state_names.may_grow_with_fields(shard.name):
                self._fill_corner(shard)
            else:
                rest.append(shard)
        read_shards(rest, self._folder, self._weights)

    def _fill_corner(self, shard: Shard) -> None:
        """Read what the source has of a dense tensor, which comes first along each axis."""
        name, tensor = shard.name, torch.atleast_1d(shard.tensor)
        if state_names.is_optimizer_state(name) or state_names.is_map_of_added_fields(name):
            tensor.zero_()
        if stored := self._weights.tensors.get(name):
            old = read_rows(self._folder, self._weights, name, 0, stored.shape[0])
            tensor[tuple(map(slice, old.shape))] = old

    def _fields(self, table: str) -> Iterator[tuple[Field, IdMap, int, int]]:
        """Yield each old field and its map, and its first row in the old table and the new one."""
        old = new = 0
        schema, tables = self._schema, self._schema.tables
        for key, field, id_map in zip(schema.keys, schema.fields, self._maps, strict=True):
            if id_map.old_size and key in tables and table in (state_names.SHARED_TABLE, key):
                yield field, id_map, old, new
                old, new = old + id_map.old_size, new + id_map.new_size

    def _fill_rows(self, shard: Shard, table: str) -> None:
        def read(first: int, count: int) -> torch.Tensor:
            return read_rows(self._folder, self._weights, shard.name, first, count).to(shard.tensor)

        for field, id_map, old, new in self._fields(table):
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
            mask = self._weights.tensors.get(name := state_names.mask_of_table(shard.name))
            if mask and field.is_absent and low == MISSING:
                vector = read_rows(self._folder, self._weights, name, 0, mask.shape[0])
                rows[MISSING, : len(vector)] = vector
