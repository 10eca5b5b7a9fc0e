"""How a field's ids change in an update, whose vocabulary gains some values and loses others."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from prectr.modules.schema import FIRST_VALUE, UNKNOWN
from prectr.pipeline.data.encoding.vocabulary import Vocabulary

T = TypeVar("T", bound=np.generic)


@dataclass(frozen=True, eq=False)
class IdMap:
    """The old and the new id of each value that both vocabularies have.

    Those values are in the same order in both, so a bit for each id says it all. The map is thus
    small enough to send to every rank.
    """

    old_size: int
    new_size: int
    _kept: NDArray[np.uint8]
    _known: NDArray[np.uint8]

    @classmethod
    def between(cls, old: Vocabulary, new: Vocabulary) -> "IdMap":
        # Missing, out of vocabulary and a hashed field's buckets have no value, and do not move.
        kept, known = np.ones(len(old.counts), np.bool_), np.ones(len(new.counts), np.bool_)
        kept[FIRST_VALUE:][: old.known], done = False, FIRST_VALUE
        for values, _ in new.blocks():
            old_ids = old.ids_of(values)
            known[done : (done := done + len(values))] = old_ids != UNKNOWN
            kept[old_ids] = True
        return cls(len(kept), len(known), np.packbits(kept), np.packbits(known))

    @classmethod
    def of_new_field(cls, size: int) -> "IdMap":
        return cls(0, size, np.zeros(0, np.uint8), np.packbits(np.zeros(size, np.bool_)))

    @property
    def kept(self) -> NDArray[np.bool_]:
        """Tell for each old id whether its value is still in the vocabulary."""
        return np.unpackbits(self._kept, count=self.old_size).view(np.bool_)

    @property
    def known(self) -> NDArray[np.bool_]:
        """Tell for each new id whether its value was in the old vocabulary."""
        return np.unpackbits(self._known, count=self.new_size).view(np.bool_)

    def remapped(self, rows: NDArray[T], fill: NDArray[T] | float = 0) -> NDArray[T]:
        """Turn an array with a row for each old id into one with a row for each new id."""
        moved = np.full((self.new_size, *rows.shape[1:]), fill, rows.dtype)
        moved[self.known] = rows[self.kept]
        return moved

    def new_ids(self, old_ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the new id of each old one, or -1 where its value was evicted."""
        moved = np.full(self.old_size, -1, np.int32)
        moved[self.kept] = np.flatnonzero(self.known)
        return moved[old_ids].astype(np.int64)

    def blocks(
        self, low: int, high: int, size: int
    ) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
        """Yield the old and the new ids of the known values whose new ids are in `low:high`.

        This serves rows that do not fit in memory: a block's old ids span `size` at most.
        """
        kept, known = self.kept, self.known
        new_ids = low + np.flatnonzero(known[low:high])
        first = -np.count_nonzero(known[:low])
        for start in range(0, self.old_size, size):
            old_ids = start + np.flatnonzero(kept[start : start + size])
            places = np.arange(first, first + len(old_ids))
            if (wanted := (places >= 0) & (places < len(new_ids))).any():
                yield old_ids[wanted], new_ids[places[wanted]]
            first += len(old_ids)
