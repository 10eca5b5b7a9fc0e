"""The sample that a column's rules are fitted on."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.columns import BLANKS
from prectr.pipeline.data.values.arrays import TEXT, as_mask, matching, texts_of
from prectr.pipeline.errors import quoted

MOST = 0.9
"""A few broken cells must be reported, and not turn their column into a category."""
FEW_VALUES = 32
"""So few values are learnt best one by one, whatever they mean."""

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CODE_WORDS = {"id", "ids", "code", "key", "hash", "cat", "zip", "version"}
_ENTITY_WORDS = {
    *("ad", "advertiser", "app", "article", "author", "brand", "campaign", "category", "city"),
    *("creative", "customer", "device", "ip", "item", "movie", "product", "publisher", "session"),
    *("shop", "site", "sku", "tag", "uid", "user", "userid", "itemid", "video", "visitor", "field"),
}
_QUANTITY_WORDS = {
    *("age", "amount", "balance", "clicks", "cost", "count", "cnt", "days", "distance"),
    *("duration", "impressions", "income", "length", "minutes", "ms", "num", "price", "quantity"),
    *("revenue", "score", "seconds", "spend", "sum", "total", "views"),
    *("bid", "budget", "cents", "dwell", "fee", "latency", "qty", "salary"),
}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "day", "hour", "at", "epoch"}


def words_of(name: str) -> set[str]:
    """Return the words of a column's name, whether it is snake_case or camelCase."""
    return set(map(str.lower, _WORD.findall(name)))


@dataclass(frozen=True)
class Sample:
    """A column's distinct cells, and how many of the sampled rows hold each.

    Their order depends on the number of ranks, so nothing may be decided by it.
    """

    name: str
    cells: pa.Array
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, name: str, cells: Any, counts: Any = None) -> "Sample":
        """Count an Arrow array of cells, of which each may stand for `counts` rows."""
        encoded = texts_of(cells).dictionary_encode(null_encoding="encode")
        distinct = encoded.dictionary
        rows = np.bincount(encoded.indices.to_numpy(), counts, len(distinct)).astype(np.int64)
        blank = pc.is_in(pc.ascii_lower(distinct), pa.array([*BLANKS, None], TEXT))
        return cls(name, distinct, rows).where(~as_mask(blank))

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    def is_named(self, *words: str) -> bool:
        return not words_of(self.name).isdisjoint(words)

    @property
    def is_named_code(self) -> bool:
        return self.is_named(*_CODE_WORDS)

    @property
    def is_named_time(self) -> bool:
        return self.is_named(*_TIME_WORDS)

    @property
    def hint(self) -> Literal["code", "quantity"] | None:
        """What the name says that the column's integers are."""
        if self.is_named(*_QUANTITY_WORDS) and not self.is_named_code:
            return "quantity"
        is_entity = "".join(_WORD.findall(self.name)[-1:]).lower() in _ENTITY_WORDS
        return "code" if is_entity or self.is_named_code else None

    def where(self, chosen: NDArray[np.bool_]) -> "Sample":
        return replace(self, cells=self.cells.filter(chosen), counts=self.counts[chosen])

    def having(self, pattern: str) -> "Sample":
        """Keep the cells that hold a match of the pattern."""
        return self.where(matching(self.cells, pattern))

    def matches(self, pattern: str) -> NDArray[np.bool_]:
        """Return which cells match the pattern as a whole."""
        return matching(self.cells, f"^(?:{pattern})$")

    def like(self, pattern: str) -> "Sample":
        return self.where(self.matches(pattern))

    def are_stray(self, chosen: NDArray[np.bool_]) -> bool:
        """Tell whether these cells are so rare that they are mistakes, which decide no role."""
        rows = self.counts[chosen].sum()
        is_rare = rows <= max(self.rows >= 10, self.rows // 1000)
        return bool(is_rare and chosen.sum() <= max(3, len(self) // 100))

    def are_most(self, chosen: NDArray[np.bool_]) -> bool:
        return bool(chosen.any() and (chosen.sum() >= MOST * len(self) or self.are_stray(~chosen)))

    def mostly(self, pattern: str) -> bool:
        head = self.cells[: len(self) // 9]  # Most patterns fail on all cells, which this shows.
        misses = np.count_nonzero(~matching(head, f"^(?:{pattern})$"))
        return int(misses) <= max(3, len(self) // 10 + 1) and self.are_most(self.matches(pattern))

    def has_some(self, pattern: str) -> bool:
        """Tell whether more than stray cells hold a match of the pattern."""
        return not self.are_stray(matching(self.cells, pattern))

    def spread(self, size: int) -> pa.Array:
        """Return at most so many cells, from all over their sorted order."""
        return self.cells.take(pc.sort_indices(self.cells)[:: len(self) // size + 1])

    def example(self) -> str:
        return quoted(pc.min(self.cells).as_py() or "")

    def setting(self, role: str) -> str:
        """Return the setting that gives the column a role, as it is typed in a shell."""
        setting = f"data.columns.{self.name}={role}"
        return setting if re.fullmatch(r"[\w.=:,-]+", setting) else f"'{setting}'"
