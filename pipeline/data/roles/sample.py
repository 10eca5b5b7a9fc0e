"""A sample is what a column's rules are fitted on."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.columns import BLANKS
from prectr.pipeline.data.values.arrays import TEXT, as_mask, matching
from prectr.pipeline.errors import quoted

MOST = 0.9
"""A few broken cells must be reported, and not turn their column into a category."""


def words_of(name: str) -> set[str]:
    """Return the words of a column's name, whether it is snake_case or camelCase."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def role_setting(name: str, role: str) -> str:
    """Return the setting that gives a column a role, as it is typed in a shell."""
    setting = f"data.columns.{name}={role}"
    return setting if re.fullmatch(r"[\w.=:,-]+", setting) else f"'{setting}'"


@dataclass(frozen=True)
class Sample:
    """A sample holds a column's distinct cells, and how many of the sampled rows hold each.

    Their order depends on the number of ranks, so nothing may be decided by it.
    """

    name: str
    cells: pa.Array
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, name: str, cells: Any, counts: Any = None) -> "Sample":
        """Count an Arrow array of cells, of which each may stand for `counts` rows."""
        cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
        encoded = cells.dictionary_encode(null_encoding="encode")
        distinct = encoded.dictionary.cast(TEXT)
        rows = np.bincount(encoded.indices.to_numpy(), counts, len(distinct)).astype(np.int64)
        blank = pc.is_in(pc.ascii_lower(distinct), pa.array([*BLANKS, None], TEXT))
        return cls(name, distinct, rows).where(~as_mask(blank))

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def name_words(self) -> set[str]:
        return words_of(self.name)

    def where(self, chosen: NDArray[np.bool_]) -> "Sample":
        return replace(self, cells=self.cells.filter(chosen), counts=self.counts[chosen])

    def having(self, pattern: str) -> "Sample":
        """Keep the cells that hold a match of the pattern."""
        return self.where(matching(self.cells, pattern))

    def like(self, pattern: str) -> "Sample":
        """Keep the cells that match the pattern as a whole."""
        return self.having(f"^(?:{pattern})$")

    def mostly(self, pattern: str) -> bool:
        return len(self.like(pattern)) >= MOST * len(self) > 0

    def spread(self, size: int) -> pa.Array:
        """Return at most so many cells, from all over their sorted order."""
        return self.cells.take(pc.sort_indices(self.cells)[:: len(self) // size + 1])

    def example(self) -> str:
        return quoted(pc.min(self.cells).as_py() or "")

    def setting(self, role: str) -> str:
        return role_setting(self.name, role)
