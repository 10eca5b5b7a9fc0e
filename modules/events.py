"""The events of a training batch, which lie in one run that all its rows point into."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prectr.modules.seats import Movable, Seats
from prectr.modules.sequence_encoder import Windows


@dataclass(frozen=True)
class Events(Movable):
    """E events, oldest first within a user, for B rows. An empty history is one missing event."""

    ids: Tensor
    """[lists, E], for each of the schema's `events` in turn."""
    times: Tensor
    """[E], in float64."""
    users: Tensor
    """[E] numbers, which are equal where events may lie in one history."""
    stops: Tensor
    """Each row's history ends before this event. The [B] places never fall."""
    counts: Tensor
    """The [B] lengths of the histories."""
    seats: Seats
    """Neighbouring rows share a window."""
    span: int
    """T: the most events that the histories of a window cover."""
    most: int
    """The greatest E on any rank, since the ranks' lookups must be equally long."""

    def windows(self, items: Tensor, waits: Tensor, unit: float) -> Windows:
        """Cut [E, W] items into windows. `waits` has the age of each row's newest event."""
        stops, counts, waits = (
            self.seats.seated(of_rows.view(-1, 1)) for of_rows in (self.stops, self.counts, waits)
        )
        steps = torch.arange(self.span, device=stops.device)
        places, back = stops[:, -1] - 1 - steps, steps - (stops[:, -1:] - stops)
        users = self.users[places.clamp(min=0)].masked_fill(places < 0, -1)
        places = places.clamp(min=0)
        gaps = (self.times[stops - 1] - self.times[places][:, None]).float()
        return Windows(
            nn.functional.embedding(places, items),
            users,
            back,
            (back >= 0) & (back < counts),
            log_ages(gaps, waits, unit),
            seats=self.seats,
        )


def log_ages(gaps: Tensor, waits: Tensor, unit: float) -> Tensor:
    """Return log(1 + age / unit), from the times before a row's newest event and that one's age.

    Both are never negative, so their sum loses no digits in float32, as a difference would.
    """
    return (gaps.clamp(min=0) / unit + waits.exp()).log()
