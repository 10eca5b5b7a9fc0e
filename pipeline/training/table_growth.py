"""Filling tables from the weights of a run whose vocabulary has since grown."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from prectr.modules.schema import FIRST_VALUE, UNKNOWN, Schema
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.dcp_storage import read_shards
from prectr.pipeline.checkpoint.local_shards import Shard
from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.tensor_files import read_rows
from prectr.pipeline.data.features.encoder import Encoder
from prectr.pipeline.errors import UserError

_BLOCK_ROWS = 1 << 18


def known_ids(old_folder: str, new_folder: str, weights: Weights) -> list[NDArray[np.uint8]]:
    """Return, for each field, a bit for each id that tells whether the old vocabulary had it.

    The ids that both vocabularies have are in the same order in both.
    """
    old, new, bits = Encoder.load(old_folder), Encoder.load(new_folder), []
    if weights.fingerprint != old.schema.fingerprint:
        raise UserError(f"{old_folder} was trained with another vocabulary than the one in it.")
    for before, after in zip(old.vocabularies, new.vocabularies, strict=True):
        known = np.ones(len(after.counts), np.bool_)
        known[FIRST_VALUE:][: len(after.values)] = before.encode(after.values).to_numpy() != UNKNOWN
        bits.append(np.packbits(known))
    return bits


class TableGrowth:
    """This class copies known rows to their new ids, and starts new ones as the unknown row."""

    def __init__(
        self, folder: str, weights: Weights, schema: Schema, bits: list[NDArray[np.uint8]]
    ) -> None:
        self._folder, self._weights, self._schema, self._bits = folder, weights, schema, bits

    def fill(self, shards: list[Shard]) -> None:
        """Fill this rank's shards. Tensors that have no row for each id are read as they are."""
        rest = []
        for shard in shards:
            if (table := state_names.key_of_field_table(shard.name)) and shard.shape:
                self._fill_rows(shard, table)
            else:
                rest.append(shard)
        read_shards(rest, self._folder, self._weights)

    def _fields(self, table: str) -> Iterator[tuple[NDArray[np.bool_], int, int]]:
        """Yield each field's known ids, and its first row in the old table and in the new one."""
        old = new = 0
        for key, size, bits in zip(self._schema.keys, self._schema.sizes, self._bits, strict=True):
            if key in self._schema.tables and table in (state_names.SHARED_TABLE, key):
                known = np.unpackbits(bits, count=size).view(np.bool_)
                yield known, old, new
                old, new = old + int(np.count_nonzero(known)), new + size

    def _fill_rows(self, shard: Shard, table: str) -> None:
        def read(first: int, count: int) -> torch.Tensor:
            return read_rows(self._folder, self._weights, shard.name, first, count).to(shard.tensor)

        for known, old, new in self._fields(table):
            low = max(0, shard.first_row - new)
            high = min(len(known), shard.first_row + len(shard.tensor) - new)
            unknown, old = read(old + UNKNOWN, 1), old + int(np.count_nonzero(known[:low]))
            for start in range(low, high, _BLOCK_ROWS):
                is_known = torch.from_numpy(known[start : min(start + _BLOCK_ROWS, high)])
                rows, count = (
                    shard.tensor[new + start - shard.first_row :][: len(is_known)],
                    int(is_known.sum()),
                )
                rows[:] = 0 if state_names.is_optimizer_state(shard.name) else unknown
                rows[is_known.to(rows.device)] = read(old, count)
                old += count
