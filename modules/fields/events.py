"""The fields that a run with `--by` derives from each user's earlier events."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from prectr.modules.fields.base import Field
from prectr.modules.fields.sequence import SequenceField

if TYPE_CHECKING:
    from torch import nn

DEPTHS = (1, 2, 4, 16, 64)
"""A `CountsField` describes the newest so many events that match the row."""
COUNTS_WIDTH = 3 * len(DEPTHS) + 6


@dataclass(frozen=True, eq=False)
class EventField(SequenceField):
    """A sequence whose items are events, which have times and which a user's rows share.

    Scoring takes each row's list. In training the events lie in `Batch.events`, and the row's bag
    holds one missing value. No row can have a shared event replaced, so none is corrupted.
    """

    is_corrupted = False


@dataclass(frozen=True, eq=False)
class CountsField(Field):
    """Floats that tell how often, how lately and with what outcome some earlier events occurred.

    The first is log(1 + age / unit) of the newest such event.
    """

    history: int
    listed: int | None
    """The `EventField` in which an event must equal the row. If there is none, all events count."""
    outcome: int | None
    """The `EventField` that holds the events' labels."""
    unit: float
    """A short gap between two events, by which ages are divided."""

    is_corrupted = False

    @property
    def dense_width(self) -> int:
        return COUNTS_WIDTH

    def dense_layer(self, width: int) -> "nn.Module":
        from prectr.modules.layers.numeric import CountsNetwork

        return CountsNetwork(COUNTS_WIDTH, width)


class OrderField(Field):
    """Stand for an `--order` column that is no input. It holds a missing value in every row."""

    is_corrupted = False
