"""The rules of a vector column: floats of a fixed length, which are standardised."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.modules.fields.base import Field
from prectr.modules.fields.counts import Counts
from prectr.modules.fields.vector import VectorField
from prectr.pipeline.data.encoding.columns import BLANKS, UNREADABLE, Column
from prectr.pipeline.data.encoding.tokens import Tokens, parse_all, split_all
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.data.values.arrays import (
    TEXT,
    are_float_lists,
    as_mask,
    lengths_of,
    texts_of,
    with_nulls,
)
from prectr.pipeline.data.values.cells import SPACES, Cells, cells_of
from prectr.pipeline.data.values.numbers import Numbers, read_plain
from prectr.pipeline.data.values.text import LIST_MARK, NULL_MARK
from prectr.pipeline.errors import quoted

PRESENT = "present"
MAX_VECTOR = 4096
_LARGEST = np.finfo(np.float32).max
_MISSING = pa.array([*BLANKS, NULL_MARK], TEXT)
_FARTHEST = 100
"""Standardised values are cut off here, so that one outlier cannot overflow a layer."""


class VectorColumn(Column, frozen=True):
    """A vector's one token tells that it is present. An empty list is a missing vector."""

    role: Literal["vector"]
    means: tuple[float, ...]
    deviations: tuple[float, ...]

    def describe(self) -> str:
        return f"vector of {len(self.means)}"

    def field(self, name: str, counts: Counts, numbers: Mapping[str, int]) -> Field:
        return VectorField(name, counts, len(self.means))

    @property
    def fixed_tokens(self) -> list[str]:
        return [PRESENT]

    def cells_of(self, values: Any, vocabulary: Vocabulary, place: str) -> Cells:
        return cells_of(values, self.name, place, few_rows=0)

    def complaint(self, text: str) -> str:
        return (
            f"column {quoted(self.name)} has a cell that is not {len(self.means):,} finite numbers"
        )

    def read(self, cells: pa.Array) -> tuple[Tokens, NDArray[np.float32]]:
        """Return the cells' tokens and standardised floats. A missing float is the mean."""
        floats, counts, broken = read_floats(self, cells)
        length = len(self.means)
        fits = (counts == length) & ~broken
        vectors = np.zeros((len(cells), length), np.float32)
        kept = floats[fits.repeat(counts)].reshape(-1, length)
        standardised = np.nan_to_num((kept - self.means) / self.deviations)
        vectors[fits] = standardised.clip(-_FARTHEST, _FARTHEST)
        places = np.where(fits, 0, np.where(counts == 0, 1, 2))
        tokens = pa.array([PRESENT, None, UNREADABLE], TEXT)
        return Tokens([tokens], places, has_unreadable=bool((places == 2).any())), vectors


def read_floats(
    column: Column, cells: pa.Array
) -> tuple[Numbers, NDArray[np.int64], NDArray[np.bool_]]:
    """Return the floats of each cell in turn, their count, and whether any is no finite number."""
    if are_float_lists(cells.type):
        counts, floats = lengths_of(cells), read_plain(cells.flatten())
        bad = np.abs(floats) > _LARGEST
    else:
        lists = split_all(column, with_nulls(texts_of(cells)))
        items = pc.utf8_trim(lists.flatten(), SPACES + LIST_MARK)
        filled = as_mask(pc.not_equal(items, ""))
        counts = np.bincount(pc.list_parent_indices(lists).to_numpy()[filled], minlength=len(cells))
        items = items.filter(filled)
        floats = parse_all(Column(name=column.name, role="number"), items)
        bad = ~(np.abs(floats) <= _LARGEST)
        bad[bad] = ~as_mask(pc.is_in(pc.ascii_lower(items.filter(bad)), _MISSING))
    floats[bad] = np.nan
    broken = np.zeros(len(cells), bool)
    broken[counts.cumsum().searchsorted(np.flatnonzero(bad), "right")] = True
    return floats, counts, broken
