"""The rows of one request by column, whichever protocol brought them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from operator import length_hint
from typing import NamedTuple

import numpy as np

from prectr.pipeline.data.readers.dataframes import Values
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import quoted
from prectr.pipeline.serving.server.limits import Refusal

_BLOCK_SIZE = 1 << 17
"""In items of lists and characters of text."""


class Candidates(NamedTuple):
    """Raw values, by the place of their column in the encoder's `names`."""

    rows: int
    per_row: dict[int, Values]
    shared: dict[int, Values]
    """Each of these columns has one value, which stands for all rows."""
    first: int = 0
    """The number of the first row, in a block of a request."""

    def of(self, places: list[int]) -> "Candidates":
        """Keep the columns at these places, in this order."""
        per_row, shared = (
            {new: given[old] for new, old in enumerate(places) if old in given}
            for given in (self.per_row, self.shared)
        )
        return self._replace(per_row=per_row, shared=shared)

    def columns(self) -> list[Values]:
        return [values for _, values in sorted((self.shared | self.per_row).items())]

    def blocks(self) -> Iterator["Candidates"]:
        """Cut the rows into blocks, none of which takes long or much memory to encode."""
        sizes = np.ones(self.rows, np.int64)
        for values in self.per_row.values():
            if isinstance(values, list):
                sizes += 1 + np.fromiter(map(length_hint, values), np.int64, self.rows)
            else:
                sizes += values.value_lengths().to_numpy() if values.type.num_fields else 1
        cuts = np.flatnonzero(np.diff(sizes.cumsum() // _BLOCK_SIZE)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), self.rows]):
            part = {number: values[start:stop] for number, values in self.per_row.items()}
            yield Candidates(stop - start, part, self.shared, start)


class ColumnNames:
    """Finds a model's columns by name, ignoring case and outer spaces as files do."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._exact = {name: number for number, name in enumerate(names)}
        self._folded = {same_name(name): number for number, name in enumerate(names)}

    def number(self, name: str) -> int | None:
        """Return the column's number, or None if the model does not read it."""
        number = self._exact.get(name)
        return self._folded.get(same_name(name)) if number is None else number

    def require_all(self, given: Iterable[int]) -> None:
        """Refuse a request that leaves a column out, which is more often a slip than a gap."""
        if lacking := set(range(len(self.names))).difference(given):
            name = self.names[min(lacking)]
            raise Refusal(
                422,
                f"Row 0 has no column {quoted(name)}, nor has any other. Send a missing value as"
                f" null. The model reads {', '.join(map(quoted, self.names))}.",
                row=0,
                column=name,
            )
