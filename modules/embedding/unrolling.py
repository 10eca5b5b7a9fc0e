"""Looking up each item of a sequence, in the same lookup as its target.

Fused tables update in backward, so a second lookup would be a second optimizer step, and TorchRec's
EmbeddingCollection is silently wrong with the dense kernel. So each position of a sequence becomes
a key of the target's table, whose bag holds one id, or none where the row's list has ended.
Position 0 is the newest item. A batch's events are dealt to a few such keys, each event once. Where
they need more bags than there are rows, all other keys get empty ones.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from prectr.modules.batch import Batch
from prectr.modules.embedding.history import Items, LookedUp, SharedItems
from prectr.modules.schema import Schema

if TYPE_CHECKING:
    from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

    from prectr.modules.events import Events
    from prectr.modules.seats import Seats

_EVENT_KEYS = 4
"""A training batch has about so many events for each row."""


def unrolled_keys(schema: Schema) -> dict[int, list[str]]:
    """Return each field's keys, by its number. The fields of a table follow each other."""
    keys, owners = schema.keys, schema.owners
    sequences = {index: field.length for index, field in schema.sequences.items()}
    sequences |= dict.fromkeys(schema.events, _EVENT_KEYS)
    return {
        index: [f"{keys[index]}_{position}" for position in range(sequences[index])]
        if index in sequences
        else [keys[index]]
        for index in sorted(range(len(keys)), key=owners.__getitem__)
    }


class Unrolling(nn.Module):
    """Corrupt a batch, and then fill in its `unrolled` features."""

    def __init__(self, schema: Schema, shared: bool, corruption: nn.Module) -> None:
        super().__init__()
        self.corruption = corruption
        self.fields = unrolled_keys(schema)
        self.keys = [key for keys in self.fields.values() for key in keys]
        self.sequences = set(schema.sequences)
        self.event_offsets = {i: int(schema.offsets[i]) * shared for i in schema.events}

    def forward(self, batch: Batch) -> Batch:
        corrupted: Batch = self.corruption(batch)
        features = corrupted.features
        values = features.values().split(features.length_per_key())
        lengths = features.lengths().view(len(values), -1)
        parts, rows = {}, lengths.shape[1]
        if (events := batch.events) is not None:
            rows = max(rows, math.ceil(events.most / _EVENT_KEYS))
            lengths = pad(lengths, (0, rows - lengths.shape[1]))
            filled = torch.arange(_EVENT_KEYS * rows, device=lengths.device) < events.ids.shape[1]
            for (index, offset), ids in zip(self.event_offsets.items(), events.ids, strict=True):
                parts[index] = ids + offset, filled.int()
        for index in self.fields.keys() - parts:
            parts[index] = values[index], lengths[index]
            if index in self.sequences:
                parts[index] = _by_position(*parts[index], len(self.fields[index]))
        new_values, new_lengths = map(torch.cat, zip(*map(parts.get, self.fields), strict=True))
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
        self.sequences = {index: field.history for index, field in schema.sequences.items()}
        self.events = list(schema.events)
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
        self,
        rows: Tensor,
        features: KeyedJaggedTensor,
        dense: Tensor | None,
        events: Events | None = None,
        seats: dict[int, Seats] | None = None,
    ) -> tuple[list[Tensor], list[Tensor], Tensor | None, LookedUp]:
        sizes, count = self.keys_of_field, features.stride()
        blocks = dict(zip(sizes, rows.split(list(sizes.values()), dim=1), strict=True))
        lengths = features.lengths().view(len(sizes), -1, 1)
        sequences: dict[int, Items | SharedItems] = {}
        for index in self.events:
            assert events is not None
            in_order = blocks[index].transpose(0, 1).flatten(0, 1)
            sequences[index] = SharedItems(in_order, events)
        if len(rows) > count:
            blocks = {index: block[:count] for index, block in blocks.items()}
        for index in set(self.sequences).difference(self.events):
            real = torch.arange(sizes[index], device=rows.device) < lengths[index]
            lists, shared = blocks[index], (seats or {}).get(self.sequences[index])
            if shared is not None:
                lists, real = lists.index_select(0, shared.rows[:, 0]), real[shared.rows[:, 0]]
            sequences[index] = Items(lists, real, seats=shared)
        # The backward pass of a selection would fill a tensor of zeros for each field.
        pooled = [
            blocks[index][:, 0] if index in sequences else blocks[index].squeeze(1)
            for index in range(len(sizes))
        ]
        for index in self.bags:
            pooled[index] = pooled[index] / lengths[index]
        values = features.values().split(features.length_per_key())
        ids = [values[index] - offset for index, offset in self.dense_offsets.items()]
        if dense is not None:
            dense = dense.repeat(count // len(dense), 1)
        return pooled, ids, dense, sequences
