"""From looked-up rows to one embedding for each field, whatever its kind.

Training and scoring share this module, and differ only in how they look rows up.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prectr.modules.embedding.history import EncoderFactory, History, LookedUp
from prectr.modules.schema import Schema


class Embedder(nn.Module):
    """Hold the weights of the kinds that need more than a lookup."""

    def __init__(self, schema: Schema, width: int, new_encoder: EncoderFactory) -> None:
        super().__init__()
        layers = {str(index): field.dense_layer(width) for index, field in enumerate(schema.fields)}
        self.dense = nn.ModuleDict({index: layer for index, layer in layers.items() if layer})
        self.dense_fields = list(map(int, self.dense))
        self.dense_widths = [schema.fields[index].dense_width for index in self.dense_fields]
        numbers = dict.fromkeys(field.history for field in schema.sequences.values())
        self.histories = nn.ModuleList(History(schema, n, width, new_encoder) for n in numbers)

    def forward(
        self,
        pooled: Sequence[Tensor],
        ids: Sequence[Tensor],
        dense: Tensor | None,
        sequences: LookedUp,
        masked: Tensor | None = None,
    ) -> Tensor:
        """Return [B, F, D] embeddings.

        `pooled` has each field's looked-up [B, D] rows, of which a sequence's are not used. `ids`
        has the [B] ids of each of the `dense_fields`, and `dense` has their floats.
        """
        changed = self.changed(pooled, ids, dense, sequences, masked)
        return torch.stack([changed.get(index, rows) for index, rows in enumerate(pooled)], dim=1)

    def changed(
        self,
        pooled: Sequence[Tensor],
        ids: Sequence[Tensor],
        dense: Tensor | None,
        sequences: LookedUp,
        masked: Tensor | None = None,
    ) -> dict[int, Tensor]:
        """Return the [B, D] embedding of each field for which it is more than the lookup."""
        embeddings = {}
        if dense is not None:
            inputs = zip(self.dense_fields, ids, dense.split(self.dense_widths, 1), strict=True)
            for index, field_ids, floats in inputs:
                embeddings[index] = pooled[index] + self.dense[str(index)](field_ids, floats)
        for history in self.histories:
            assert isinstance(history, History)
            encoded = history(pooled, dense, sequences, masked)
            for index, embedding in zip(history.targets, encoded, strict=True):
                embeddings[index] = embedding.to(pooled[index].dtype)
        return embeddings
