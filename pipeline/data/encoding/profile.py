"""What a model's own rows were like, with which the rows that it scores are compared."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from prectr.modules.fields.counts import summary_of
from prectr.modules.schema import FIRST_VALUE, MISSING, UNKNOWN, Schema, values_seen_once


class ColumnProfile(BaseModel, frozen=True):
    """A column of the training rows. All but `empty` describe the numbers in it, if it has any."""

    empty: float
    zeros: float = 0
    whole: float = 0
    """All three are shares."""
    noughts: float = 0
    """The mean number of zeros in which integers end, up to two each."""
    quantiles: list[int] = []
    """Of the absolute values, as bins on a log scale."""
    is_partial: bool = False
    """Whether rare values are left out, which in a quantity are the large ones."""


class Profile(BaseModel, frozen=True):
    """Each field's shares in the validation rows, and each column's profile by its name."""

    rows: int
    unknown: list[float]
    missing: list[float]
    columns: dict[str, ColumnProfile] = {}

    @classmethod
    def of(cls, rows: int, chunks: Iterable[Sequence[NDArray[np.int32]]]) -> "Profile":
        """Count chunks of so many rows in all, each of which has every field's ids."""
        values, unknown, missing = np.sum([list(map(count_ids, chunk)) for chunk in chunks], 0).T
        return cls(
            rows=rows, unknown=(unknown / values).tolist(), missing=(missing / values).tolist()
        )

    @classmethod
    def of_training(cls, schema: Schema) -> "Profile":
        """Estimate a profile from the training counts, for an encoder that stores none.

        A value that training saw once would have been new to it, had its row been held out.
        """
        unknown, missing = [], []
        for field in schema.fields:
            total, special = summary_of(field.counts).total, field.counts[:FIRST_VALUE]
            unknown.append((special[UNKNOWN] + values_seen_once(field.counts)) / max(1, total))
            missing.append(special[MISSING] / max(1, total))
        return cls(rows=schema.rows, unknown=unknown, missing=missing)


def count_ids(ids: NDArray[np.int32]) -> tuple[int, int, int]:
    """Count a field's ids, those that are out of vocabulary, and those that are missing."""
    return len(ids), int(np.count_nonzero(ids == UNKNOWN)), int(np.count_nonzero(ids == MISSING))
