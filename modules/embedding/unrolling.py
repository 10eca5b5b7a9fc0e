"""Looking up each item of a sequence, in the same lookup as its target.

Fused tables update in backward, so a second lookup would be a second optimizer step, and TorchRec's
EmbeddingCollection is silently wrong with the dense kernel. So each position of a sequence becomes
a key of the target's table, whose bag holds one id, or none where the row's list has ended.
Position 0 is the newest item.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from prectr.modules.batch import Batch
from prectr.modules.embedding.embedder import Items
from prectr.modules.schema import Schema

if TYPE_CHECKING:
    from torchrec.sparse.jagged_tensor import KeyedJaggedTensor


def unrolled_keys(schema: Schema) -> dict[int, list[str]]:
    """Return each field's keys, by its number. The fields of a table follow each other."""
    keys, owners, sequences = schema.keys, schema.owners, schema.sequences
    return {
        index: [f"{keys[index]}_{position}" for position in range(sequences[index].length)]
        if index in sequences
        else [keys[index]]
        for index in sorted(range(len(keys)), key=owners.__getitem__)
    }


class Unrolling(nn.Module):
    """Corrupt a batch, and then fill in its `unrolled` features."""

    def __init__(self, schema: Schema, corruption: nn.Module) -> None:
        super().__init__()
        self.corruption = corruption
        self.fields = unrolled_keys(schema)
        self.keys = [key for keys in self.fields.values() for key in keys]
        self.sequences = set(schema.sequences)

    def forward(self, batch: Batch) -> Batch:
        corrupted: Batch = self.corruption(batch)
        features = corrupted.features
        values = features.values().split(features.length_per_key())
        lengths = features.lengths().view(len(values), -1)
        parts = [
            _by_position(values[index], lengths[index], len(keys))
            if index in self.sequences
            else (values[index], lengths[index])
            for index, keys in self.fields.items()
        ]
        new_values, new_lengths = map(torch.cat, zip(*parts, strict=True))
        unrolled = type(features)(self.keys, new_values, lengths=new_lengths)
        return replace(corrupted, unrolled=unrolled)


def _by_position(ids: Tensor, lengths: Tensor, positions: int) -> tuple[Tensor, Tensor]:
    """Reorder ids from row by row to position by position, with the length of each new bag."""
    back = torch.arange(positions, device=ids.device)[:, None]
    real = back < lengths
    # No list is longer than its positions, so the number of ids is known without the device.
    filled = real.flatten().nonzero_static(size=len(ids)).flatten()
    return ids.take((lengths.cumsum(0) - 1 - back).take(filled)), real.flatten().int()


class EmbedderInputs(nn.Module):
    """Sort the one lookup of a step into the arguments of the `Embedder`."""

    def __init__(self, schema: Schema, shared: bool) -> None:
        super().__init__()
        self.keys_of_field = {index: len(keys) for index, keys in unrolled_keys(schema).items()}
        self.sequences = list(schema.sequences)
        offsets = schema.offsets * shared
        self.dense_offsets = {
            index: int(offsets[index])
            for index, field in enumerate(schema.fields)
            if field.dense_width
        }
        # Unrolled tables leave the averaging of bags to this layer.
        self.bags = [
            index
            for index, field in enumerate(schema.fields)
            if field.is_jagged and self.sequences and index not in self.sequences
        ]

    def forward(
        self, rows: Tensor, features: KeyedJaggedTensor, dense: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor], Tensor | None, dict[int, Items]]:
        sizes = self.keys_of_field
        blocks = dict(zip(sizes, rows.split(list(sizes.values()), dim=1), strict=True))
        lengths = features.lengths().view(len(sizes), -1, 1)
        sequences = {
            index: Items(
                blocks[index], torch.arange(sizes[index], device=rows.device) < lengths[index]
            )
            for index in self.sequences
        }
        pooled = [blocks[index][:, 0] for index in range(len(sizes))]
        for index in self.bags:
            pooled[index] = pooled[index] / lengths[index]
        values = features.values().split(features.length_per_key())
        ids = [values[index] - offset for index, offset in self.dense_offsets.items()]
        if dense is not None:
            dense = dense.repeat(len(rows) // len(dense), 1)
        return pooled, ids, dense, sequences
