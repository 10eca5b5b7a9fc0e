"""From the looked-up items of aligned sequences to an embedding for each of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from prectr.modules.events import Events, log_ages
from prectr.modules.fields.events import CountsField
from prectr.modules.schema import Schema
from prectr.modules.seats import Seats
from prectr.modules.sequence_encoder import HistoryShape, SequenceEncoder, Windows, by_window

EncoderFactory = Callable[[HistoryShape], SequenceEncoder]
_EPSILON = 0.01
"""Rows far below a deviation of 0.1 stay small, so the L2 penalty still tells on rare items."""
_NARROWEST_TO_NORMALISE = 4
"""A mean and a variance are most of what a narrower row holds."""
_OUTPUT_SCALE = 0.1
"""An encoder's output is of order 1, and the other fields' embeddings are far smaller."""


class Items(NamedTuple):
    """A sequence's looked-up rows, the newest first. In scoring, all rows may share one list."""

    rows: Tensor
    """The rows have the shape [B, L, D], and are zeros past the end of a list."""
    real: Tensor
    """[B, L] mask, false past the end of a list."""
    gaps: Tensor | None = None
    """For events, the [B, L] times by which they precede the newest."""
    seats: Seats | None = None
    """If rows share their lists, there is one for each window of these seats, and not B."""

    def newest(self, count: int) -> "Items":
        return Items(self.rows[:, :count], self.real[:, :count])


class SharedItems(NamedTuple):
    """The [E, D] looked-up rows of a training batch's events."""

    rows: Tensor
    events: Events

    def newest(self, count: int) -> Items:
        back = torch.arange(count, device=self.rows.device)
        real = back < self.events.counts[:, None]
        places = (self.events.stops[:, None] - 1 - back) * real
        return Items(nn.functional.embedding(places, self.rows) * real[..., None], real)


LookedUp = Mapping[int, Items | SharedItems]
"""Each sequence's looked-up rows, by its field's number."""


class History(nn.Module):
    """Encode aligned sequences together, and give each of them an embedding."""

    def __init__(
        self, schema: Schema, number: int, width: int, new_encoder: EncoderFactory
    ) -> None:
        super().__init__()
        members = {i: field for i, field in schema.sequences.items() if field.history == number}
        self.targets = {index: field.target for index, field in members.items()}
        self.clock: tuple[int, float] | None = None
        """For events, the place of the newest one's age among a row's floats, and the unit."""
        for index, field in enumerate(schema.fields):
            if isinstance(field, CountsField) and field.history == number and field.listed is None:
                self.clock = schema.dense_spans[index].start, field.unit
        self.encoder = new_encoder(
            HistoryShape(
                len(members) * width,
                max(field.length for field in members.values()),
                has_targets=tuple(target is not None for target in self.targets.values()),
                of_events=self.clock is not None,
            )
        )

    def forward(
        self,
        embeddings: Sequence[Tensor],
        dense: Tensor | None,
        sequences: LookedUp,
        masked: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """Return a [B, D] embedding for each member. What is masked reaches no other field."""
        items, queries, reals = [], [], []
        for index, target in self.targets.items():
            found, rows = sequences[index], sequences[index].rows
            # A label's history has no target, since the row's own label is no input.
            query = torch.zeros_like(embeddings[index]) if target is None else embeddings[target]
            if masked is not None and target is not None:
                query = query * ~masked[:, target, None]
            if isinstance(found, Items):
                rows = rows if masked is None else rows * ~masked[:, index, None, None]
                reals.append(found.real)
            items.append(rows)
            queries.append(query)
        joined, targets = _normalised(items), _normalised(queries)
        if isinstance(found, SharedItems):
            pooled = self._of_events(joined, targets, found.events, dense)
        else:
            ages, seats = None, found.seats
            if found.gaps is not None:
                waits, unit = self._waits(dense)
                ages = log_ages(found.gaps[:, None], by_window(waits, joined.shape[0], seats), unit)
            windows = Windows.of_lists(joined, torch.stack(reals).any(0), ages, seats)
            pooled = self.encoder.encode(windows, targets)
        encoded: tuple[Tensor, ...] = (pooled * _OUTPUT_SCALE).chunk(len(items), dim=1)
        return encoded

    def _of_events(
        self, items: Tensor, targets: Tensor, events: Events, dense: Tensor | None
    ) -> Tensor:
        """An objective's views of the rows follow each other, and all share the windows."""
        rows, (waits, unit) = len(events.stops), self._waits(dense)
        windows = events.windows(items, waits[:rows], unit)
        return torch.cat([self.encoder.encode(windows, view) for view in targets.split(rows)])

    def _waits(self, dense: Tensor | None) -> tuple[Tensor, float]:
        assert dense is not None
        assert self.clock is not None
        place, unit = self.clock
        return dense[:, place : place + 1], unit


def _normalised(members: list[Tensor]) -> Tensor:
    """Join the members' rows, each at a variance near 1, as decay leaves their scale free."""
    width = members[0].shape[-1]
    if width >= _NARROWEST_TO_NORMALISE:
        members = [layer_norm(rows, [width], eps=_EPSILON) for rows in members]
    return members[0] if len(members) == 1 else torch.cat(members, dim=-1)
