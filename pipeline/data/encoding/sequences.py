"""The rules of a sequence column: an ordered list of another column's past values."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.modules.fields.base import Field
from prectr.modules.fields.counts import Counts
from prectr.modules.fields.sequence import SequenceField
from prectr.pipeline.data.encoding.columns import AROUND_ITEMS, BLANKS, Column, Token
from prectr.pipeline.data.encoding.tokens import Tokens, tokenise
from prectr.pipeline.data.values.arrays import (
    TEXT,
    are_float_lists,
    as_mask,
    distinct,
    lengths_of,
    replaced,
    texts_of,
)
from prectr.pipeline.data.values.text import LIST_MARK
from prectr.pipeline.errors import quoted

DEFAULT_LENGTH = 100
SUFFIX = "_history"


class SequenceColumn(Column, frozen=True):
    """A sequence keeps its newest items, in order. A missing item, or NA, keeps its place."""

    role: Literal["sequence"]
    item: Column
    """The rules of the target, by which each item is read."""
    of_label: bool
    """Whether the target is a label, which has no table to share."""
    length: int
    history: int = 0
    """Columns with the same number here have lists of equal length in every row."""

    def rules(self) -> dict[str, Any]:
        return super().rules() | {"item": self.item.rules()}

    def describe(self) -> str:
        return f"sequence of {self.item.name}, newest {self.length}, history {self.history + 1}"

    def field(self, name: str, counts: Counts, numbers: Mapping[str, int]) -> Field:
        target = None if self.of_label else numbers[self.item.name]
        return SequenceField(name, counts, self.length, self.history, target)

    def all_items(self, cell: str | None) -> list[str]:
        """Split a cell into the texts of its items, however many they are."""
        text = self._marked(cell) if cell else LIST_MARK
        return text[1:].split(LIST_MARK) if text != LIST_MARK else []

    def _marked(self, cell: str) -> str:
        """Write a cell as the text of a list, in which a mark stands before each item."""
        if cell[0] == LIST_MARK:
            return cell
        items = self.items(cell)
        return LIST_MARK + LIST_MARK.join(filter(None, items) if self.separator == " " else items)

    def newest(self, items: list[str]) -> list[Token]:
        """Return the tokens of the items that are kept. An empty list holds one missing value."""
        texts = (item.strip(AROUND_ITEMS) or None for item in items[-self.length :])
        return [*map(self._token, texts)] or [None]

    def _token(self, text: str | None) -> Token:
        if self.item.is_parsed:
            return self.item.parsed_tokens(text, self.item.parse(text))[0]
        return None if text and text.lower() in BLANKS else self.item.category(text)

    def split(self, cells: pa.Array) -> tuple[pa.Array, NDArray[np.int64]]:
        """Return `all_items` of each cell in turn, and each cell's count of them."""
        if are_float_lists(cells.type):
            return cells.flatten(), lengths_of(cells)
        cells = texts_of(cells).fill_null(LIST_MARK)
        as_is = as_mask(pc.starts_with(cells, LIST_MARK))
        if self.separator != " ":
            plain = ~as_is & ~as_mask(pc.starts_with(cells, "["))
            if plain.any():
                split = pc.replace_substring(cells, self.separator, LIST_MARK)
                cells = pc.if_else(plain, pc.utf8_replace_slice(split, 0, 0, LIST_MARK), cells)
                as_is = as_is | plain
        cells = replaced(cells, ~as_is, self._marked)
        filled = as_mask(pc.not_equal(cells, LIST_MARK))
        lists = pc.split_pattern(pc.utf8_slice_codeunits(cells.filter(filled), 1), LIST_MARK)
        counts = np.zeros(len(cells), np.int64)
        counts[filled] = lists.value_lengths().to_numpy()
        return lists.flatten(), counts

    def tokens(self, cells: pa.Array) -> Tokens:
        """Return `newest` of each cell."""
        items, counts = self.split(cells)
        indices, values = distinct(items)
        if values.type == TEXT:
            values = pc.utf8_trim(values, AROUND_ITEMS)
            blank = pc.is_in(pc.ascii_lower(values), pa.array(["", *BLANKS], TEXT))
            values = pc.if_else(blank, None, values)
        found = tokenise(self.item, pa.concat_arrays([values, pa.nulls(1, values.type)]))
        lengths = counts.clip(1, self.length)
        places = np.arange(lengths.sum()) + (counts.cumsum() - lengths.cumsum()).repeat(lengths)
        places[(counts == 0).repeat(lengths)] = -1
        indices = np.append(indices.to_numpy(), len(values))[places]
        return Tokens(found.fields, found.places[indices], lengths, counts=counts)


_PLAIN = SequenceColumn(
    name="", role="sequence", item=Column(name="", role="category"), of_label=True, length=1
)


def split_lists(cells: pa.Array) -> tuple[pa.Array, NDArray[np.int64]]:
    """Split lists, or text with | between its items, into the items' texts and their counts."""
    return _PLAIN.split(texts_of(cells))


def first_unequal(
    columns: Sequence[Column], counts: Mapping[int, Sequence[int] | NDArray[np.int64]]
) -> tuple[int, str] | None:
    """Find a row in which the lists of one history differ in length, and say how they do."""
    firsts: dict[int, int] = {}
    for index, lengths in counts.items():
        column = columns[index]
        assert isinstance(column, SequenceColumn)
        if column.is_absent:
            continue
        first = firsts.setdefault(column.history, index)
        if first != index and len(rows := np.flatnonzero(np.not_equal(lengths, counts[first]))):
            row = int(rows[0])
            return row, (
                f"columns {quoted(columns[first].name)} and {quoted(column.name)} form one history,"
                f" but have {counts[first][row]:,} and {lengths[row]:,} items. Give them equal"
                " lengths, with a null for a missing item."
            )
    return None
