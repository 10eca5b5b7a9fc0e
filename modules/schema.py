"""What a model needs to know about its data."""

from collections.abc import Mapping
from dataclasses import dataclass
from dataclasses import field as attribute
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from prectr.modules.fields.base import Field
from prectr.modules.fields.counts import Counts, summary_of
from prectr.modules.fields.events import EventField
from prectr.modules.fields.sequence import SequenceField

MISSING = 0
"""The id of an empty cell, in every field."""
UNKNOWN = 1
"""The out-of-vocabulary id of every field, for values that training rows held rarely or never."""
FIRST_VALUE = 2


def values_seen_once(counts: Counts) -> int:
    """Count the values of a vocabulary that occur once. Missing and unknown are no values."""
    return summary_of(counts).once - int(np.count_nonzero(counts[:FIRST_VALUE] == 1))


@dataclass(frozen=True, eq=False)
class Schema:
    """The fields in order, with a fingerprint of what their ids mean."""

    fields: tuple[Field, ...]
    fingerprint: str
    rows: int
    """The training rows that were counted, or after updates the most that one run counted."""
    labels: tuple[str, ...] = ()
    """The labels' names, if there are several."""
    lacking: tuple[tuple[int, ...], ...] = ()
    """The fields that each kind of file lacks, if the rows are read with those masked."""
    sources: Mapping[int, "Schema"] = attribute(default_factory=dict)
    """In scoring, the schemas of a blend's sources that have vocabularies of their own."""

    @property
    def keys(self) -> list[str]:
        """Return each field's name as a feature and a table, as a column's name may be any text."""
        return [f"f{index}" for index in range(len(self.fields))]

    @property
    def sizes(self) -> list[int]:
        return [field.size for field in self.fields]

    @property
    def single_valued(self) -> list[int]:
        """Return the numbers of the fields that have one id in each row."""
        return [index for index, field in enumerate(self.fields) if not field.is_jagged]

    @property
    def owners(self) -> list[int]:
        """Return, for each field, the number of the field whose table it uses."""
        shared = (field.shared_table for field in self.fields)
        return [index if owner is None else owner for index, owner in enumerate(shared)]

    @property
    def tables(self) -> dict[str, int]:
        """Return the rows of each table, by the key of the field that it belongs to."""
        keys, sizes = self.keys, self.sizes
        return {keys[owner]: sizes[owner] for owner in sorted(set(self.owners))}

    @property
    def features(self) -> int:
        """Return M, the rows of all tables."""
        return sum(self.tables.values())

    @property
    def offsets(self) -> NDArray[np.int64]:
        """Return where each field's ids start when all M features are numbered in one sequence."""
        owners = np.array(self.owners)
        rows = np.where(owners == np.arange(len(owners)), self.sizes, 0).astype(np.int64)
        starts: NDArray[np.int64] = (rows.cumsum() - rows)[owners]
        return starts

    @property
    def dense_width(self) -> int:
        """Return the floats in a row, which are those of each field in turn."""
        return sum(field.dense_width for field in self.fields)

    @property
    def dense_spans(self) -> list[slice]:
        """Return the place of each field's floats among a row's."""
        ends = accumulate((field.dense_width for field in self.fields), initial=0)
        return [slice(*bounds) for bounds in pairwise(ends)]

    @property
    def events(self) -> dict[int, EventField]:
        """Return those of the `sequences` whose items are events."""
        return {i: field for i, field in enumerate(self.fields) if isinstance(field, EventField)}

    @property
    def sequences(self) -> dict[int, SequenceField]:
        """Return the sequence fields by their numbers."""
        numbered = enumerate(self.fields)
        return {index: field for index, field in numbered if isinstance(field, SequenceField)}
