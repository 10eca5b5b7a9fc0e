"""Sequence fields, such as the items that a user saw before."""

from dataclasses import dataclass

from prectr.modules.fields.base import Field


@dataclass(frozen=True, eq=False)
class SequenceField(Field):
    """A row holds ids in order, oldest first, which a sequence encoder turns into one embedding.

    An empty list is stored as the one id of a missing value. A sequence is corrupted as a bag is.
    """

    length: int
    """The most ids that a row holds."""
    history: int
    """Sequences with the same number are aligned, and are encoded together."""
    target: int | None
    """The number of the field whose past values these are. A label's history has none."""

    is_jagged = True

    @property
    def shared_table(self) -> int | None:
        return self.target
