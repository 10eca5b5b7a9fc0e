"""From looked-up rows to one embedding for each field, whatever its kind.

Training and scoring share this module, and differ only in how they look rows up.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from prectr.modules.fields.sequence import SequenceField
from prectr.modules.schema import Schema
from prectr.modules.sequence_encoder import SequenceEncoder

EncoderFactory = Callable[[int, int], SequenceEncoder]
"""Build the encoder of a history from its width and its length."""
_EPSILON = 0.01
"""Rows far below a deviation of 0.1 stay small, so the L2 penalty still tells on rare items."""
_NARROWEST_TO_NORMALISE = 4
"""A mean and a variance are most of what a narrower row holds."""
_OUTPUT_SCALE = 0.1
"""An encoder's output is of order 1, and the other fields' embeddings are far smaller."""


class Items(NamedTuple):
    """A sequence's looked-up rows, the newest first."""

    rows: Tensor
    """The rows have the shape [B, L, D], and are zeros past the end of a list."""
    real: Tensor
    """[B, L] mask, false past the end of a list."""


def for_each_row(values: Tensor, rows: int) -> Tensor:
    """Repeat a tensor of one row, which all rows share. One that has every row stays as it is."""
    if torch.compiler.is_exporting():  # An exported `expand` would insist on one of the two cases.
        last = torch.arange(values.shape[0]).max()
        return values.index_select(0, torch.arange(rows).minimum(last))
    return values.expand(rows, *[-1] * (values.dim() - 1))


class History(nn.Module):
    """Encode aligned sequences together, and give each of them an embedding."""

    def __init__(
        self, members: Mapping[int, SequenceField], width: int, new_encoder: EncoderFactory
    ) -> None:
        super().__init__()
        self.targets = {index: field.target for index, field in members.items()}
        length = max(field.length for field in members.values())
        self.encoder = new_encoder(len(members) * width, length)

    def forward(
        self, embeddings: Sequence[Tensor], sequences: Mapping[int, Items], masked: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Return a [B, D] embedding for each member. What is masked reaches no other field."""
        items, targets = [], []
        for index, target in self.targets.items():
            rows = sequences[index].rows
            # A label's history has no target, since the row's own label is no input.
            query = torch.zeros_like(embeddings[index]) if target is None else embeddings[target]
            if masked is not None:
                rows = rows * ~masked[:, index, None, None]
                query = query if target is None else query * ~masked[:, target, None]
            items.append(rows)
            targets.append(query)
        real = torch.stack([sequences[index].real for index in self.targets]).any(0)
        # In serving, all rows may share one history.
        joined, count = _normalised(items), targets[0].shape[0]
        joined, real = for_each_row(joined, count), for_each_row(real, count)
        pooled = self.encoder(joined, _normalised(targets), real)
        encoded: tuple[Tensor, ...] = (pooled * _OUTPUT_SCALE).chunk(len(items), dim=1)
        return encoded


def _normalised(members: list[Tensor]) -> Tensor:
    """Join the members' rows, each at a variance near 1, as decay leaves their scale free."""
    width = members[0].shape[-1]
    if width >= _NARROWEST_TO_NORMALISE:
        members = [layer_norm(rows, [width], eps=_EPSILON) for rows in members]
    return members[0] if len(members) == 1 else torch.cat(members, dim=-1)


class Embedder(nn.Module):
    """Hold the weights of the kinds that need more than a lookup."""

    def __init__(self, schema: Schema, width: int, new_encoder: EncoderFactory) -> None:
        super().__init__()
        layers = {str(index): field.dense_layer(width) for index, field in enumerate(schema.fields)}
        self.dense = nn.ModuleDict({index: layer for index, layer in layers.items() if layer})
        self.dense_fields = list(map(int, self.dense))
        self.dense_widths = [schema.fields[index].dense_width for index in self.dense_fields]
        members: dict[int, dict[int, SequenceField]] = {}
        for index, field in schema.sequences.items():
            members.setdefault(field.history, {})[index] = field
        self.histories = nn.ModuleList(
            History(aligned, width, new_encoder) for aligned in members.values()
        )

    def forward(
        self,
        pooled: Sequence[Tensor],
        ids: Sequence[Tensor],
        dense: Tensor | None,
        sequences: Mapping[int, Items],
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
        sequences: Mapping[int, Items],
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
            encoded = history(pooled, sequences, masked)
            for index, embedding in zip(history.targets, encoded, strict=True):
                embeddings[index] = embedding.to(pooled[index].dtype)
        return embeddings
