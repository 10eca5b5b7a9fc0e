"""The columns that a run with `--by` adds to its inputs.

What they give a row depends on its other columns, and in training on other rows. So each encodes to
missing values, which `data/events` replaces.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa

from prectr.modules.fields.base import Field
from prectr.modules.fields.counts import Counts
from prectr.modules.fields.events import COUNTS_WIDTH, CountsField, EventField, OrderField
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.sequences import SUFFIX
from prectr.pipeline.data.encoding.tokens import Tokens
from prectr.pipeline.data.values.arrays import TEXT

_COUNTS = ".counts"


class DerivedColumn(Column, frozen=True):
    is_derived: ClassVar[bool] = True

    @property
    def floats(self) -> int:
        return 0

    def tokens(self, cells: int) -> Tokens:
        """Return a missing value for each of so many cells."""
        lengths = np.ones(cells, np.int64) if self.role == "history" else None
        return Tokens(
            [pa.nulls(1, TEXT)] * len(self.own_fields), np.zeros(cells, np.int64), lengths
        )


class HistoryColumn(DerivedColumn, frozen=True):
    """The values that one column of `--of` had in a user's earlier events."""

    role: Literal["history"]
    item: Column
    """The rules by which each value is read."""
    target: str | None
    """The field that has the row's own value, and whose table is shared. An outcome has none."""
    length: int
    """The encoder reads so many of the newest events."""
    history: int
    positive: tuple[str, ...] | None = None
    """For the label that the counts tell of, `data.positive`."""

    def rules(self) -> dict[str, Any]:
        return super().rules() | {"item": self.item.rules()}

    def describe(self) -> str:
        return f"earlier values of {self.item.name}, newest {self.length}"

    def field(self, name: str, counts: Counts, numbers: Mapping[str, int]) -> Field:
        target = None if self.target is None else numbers[self.target]
        return EventField(name, counts, self.length, self.history, target)


class TimesColumn(DerivedColumn, frozen=True):
    """The times of the earlier events. Its fields count all of them, and those like the row."""

    role: Literal["times"]
    item: Column
    """The rules by which `--order` is read."""
    by: tuple[str, ...]
    last: int
    unit: float
    history: int
    counted: tuple[str, ...]
    """The history columns that have a target."""
    outcome: str | None
    has_candidates: bool = False
    """Whether the events came from files of their own, so that rows are no events."""

    def rules(self) -> dict[str, Any]:
        rules = super().rules() | {"item": self.item.rules()}
        return {name: rule for name, rule in rules.items() if name != "has_candidates"}

    @property
    def own_fields(self) -> list[str]:
        return [name + _COUNTS for name in (self.name, *self.counted)]

    @property
    def floats(self) -> int:
        return COUNTS_WIDTH * len(self.own_fields)

    def describe(self) -> str:
        return f"counts and ages, newest {self.last:,}"

    def field(self, name: str, counts: Counts, numbers: Mapping[str, int]) -> Field:
        place = self.own_fields.index(name)
        listed = numbers[self.counted[place - 1]] if place else None
        outcome = None if self.outcome is None else numbers[self.outcome]
        return CountsField(name, counts, self.history, listed, outcome, self.unit)


class OrderColumn(DerivedColumn, frozen=True):
    """The `--order` column where it is no input. A row with lists needs it for their ages."""

    role: Literal["order"]

    def describe(self) -> str:
        return "the order of the events"

    def field(self, name: str, counts: Counts, numbers: Mapping[str, int]) -> Field:
        return OrderField(name, counts)


def times_column(columns: Sequence[Column]) -> TimesColumn | None:
    """Return the column that describes the histories, if the model was trained with `--by`."""
    return next((column for column in columns if isinstance(column, TimesColumn)), None)


def list_name(name: str) -> str:
    return name + SUFFIX
