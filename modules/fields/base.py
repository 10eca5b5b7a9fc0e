"""What every kind of field has in common, which is also all that a category needs."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, ClassVar

from prectr.modules.fields.counts import Counts

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, eq=False)
class Field:
    """One input of the model. This base kind is a category: one id in each row.

    Every kind has ids, which are looked up in a table, and embeds to [B, D].
    """

    name: str
    counts: Counts
    """How often each id occurs in the training rows."""
    _: KW_ONLY
    is_absent: bool = False
    """Whether no row has the field's column, so that its id is always that of a missing value."""
    is_added: bool = False
    """Whether the field reaches the interaction through `AddedFields`. Such fields come last."""
    has_rare: bool = False
    """Whether values that occur once have ids for their statistics, and share an embedding with
    those that are out of vocabulary."""

    is_jagged: ClassVar[bool] = False
    """Whether a row holds a list of at least one id, and not a single id."""
    is_corrupted: ClassVar[bool] = True
    """Whether an objective may mask the field, or replace its ids by draws from `counts`."""

    @property
    def size(self) -> int:
        return len(self.counts)

    @property
    def shared_table(self) -> int | None:
        """The number of another field, if this one's ids are rows of that field's table."""
        return None

    @property
    def dense_width(self) -> int:
        """The number of floats that a row holds beside its ids."""
        return 0

    def dense_layer(self, width: int) -> "nn.Module | None":
        """Build the layer that maps [B] ids and their floats to an addend of the embedding."""
        return None
