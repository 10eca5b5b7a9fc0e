"""What a model needs to know about its data."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MISSING = 0
"""The id of an empty cell, in every field."""
UNKNOWN = 1
"""The out-of-vocabulary id of every field, for values that training rows held rarely or never."""
FIRST_VALUE = 2

Counts = NDArray[np.int32] | NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Field:
    """A field is one categorical input, with how often each id occurs in the training rows."""

    name: str
    counts: Counts
    is_bag: bool = False
    """Whether the field is multi-hot: a row may hold several ids, whose embeddings are averaged."""

    @property
    def size(self) -> int:
        return len(self.counts)


@dataclass(frozen=True, eq=False)
class Schema:
    """A schema lists the fields in order, with a fingerprint of what their ids mean."""

    fields: tuple[Field, ...]
    fingerprint: str
    rows: int
    """The training rows that were counted, or after updates the most that one run counted."""

    @property
    def keys(self) -> list[str]:
        """Return each field's name as a feature and a table, as a column's name may be any text."""
        return [f"f{index}" for index in range(len(self.fields))]

    @property
    def sizes(self) -> list[int]:
        return [field.size for field in self.fields]

    @property
    def features(self) -> int:
        return sum(self.sizes)

    @property
    def offsets(self) -> NDArray[np.int64]:
        """Return where each field starts when all M features are numbered in one sequence."""
        return np.cumsum([0, *self.sizes[:-1]], dtype=np.int64)
