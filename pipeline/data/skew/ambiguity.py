"""Cells that have an id, but probably not the one that was meant."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prectr.modules.schema import UNKNOWN
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.encoder import Encoded, Encoder
from prectr.pipeline.data.values import spellings
from prectr.pipeline.data.values.arrays import texts_of
from prectr.pipeline.data.values.cells import Cells
from prectr.pipeline.errors import UserError, quoted

_FEWEST_TO_REFUSE = 10
_PROBED = 16
_MOST_FLAG_VALUES = 3
_KEEP_TEXT = "Read the column as text, in pandas with dtype=str."


class Unreadable(NamedTuple):
    """Cells of a chunk that are not the numbers or times that their column should hold."""

    column: Column
    row: int
    """The first such cell's row in the chunk."""
    complaint: str
    are_most: bool
    """Whether most cells are unreadable, in which case it is the spelling that differs."""

    @classmethod
    def of(
        cls, column: Column, cells: Cells, bad: NDArray[np.bool_], repeats: int = 1
    ) -> "Unreadable":
        """Describe the `bad` cells. Each cell stands for `repeats` rows."""
        row, count = int(bad.argmax()), int(bad.sum())
        if isinstance(cells, list):
            text, filled = cells[row], len(cells) - cells.count(None)
        else:
            text = texts_of(cells[row : row + 1])[0].as_py()
            filled = cells.dictionary.is_valid().take(cells.indices).true_count
        are_most = count * repeats >= _FEWEST_TO_REFUSE and 2 * count > filled
        return cls(column, row, column.complaint(quoted(text or "")), are_most)

    @property
    def is_refused(self) -> bool:
        """Every way of scoring takes a few such cells for unknown, as training does."""
        return self.are_most or self.column.role == "vector"

    @property
    def warning(self) -> str:
        return f"{self.complaint}, and counts as unknown."

    @property
    def cause(self) -> str:
        if self.column.role == "vector":
            return f"{self.complaint}. Give every vector that length."
        way = "as in training, or in ISO form" if self.column.role == "time" else "as plain digits"
        return f"{self.complaint}, nor are most others. Write them {way}."

    def refusal(self, place: str) -> UserError:
        return UserError(f"{place}: {self.cause}")


class AmbiguityCheck:
    """Finds values that a model knows, but in a spelling that its rules do not join."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._widths = {
            index: vocabularies[0].padded_widths()
            for index, (column, vocabularies) in enumerate(
                zip(encoder.columns, encoder.by_column, strict=True)
            )
            if column.role in ("category", "bag") and not column.width
        }
        self.padded = [index for index, widths in self._widths.items() if widths]
        """The columns that have values with leading zeros, which cannot be restored once lost."""

    def of_chunk(self, encoded: Encoded, cells: Sequence[Cells]) -> dict[int, str]:
        """Say, to follow its name, how each such column is spelt otherwise than in training."""
        found = {}
        for index, column in enumerate(self._encoder.columns):
            cause = column.misreading(cells[index])
            for token in encoded.unknown.get(index, ()):
                cause = cause or self._cause(index, token)
            if cause:
                found[index] = cause
        return found

    def of_numbers(self, index: int, cells: Cells) -> Iterator[str]:
        """Yield a sentence if a `padded` column came as numbers, and one may have lost zeros."""
        for cell in _first(cells):
            if self._has_lost_zeros(index, cell):
                yield f"column {quoted(self._encoder.columns[index].name)} {_LOST_ZEROS}"
                return

    def _has_lost_zeros(self, index: int, token: str) -> bool:
        known = self._encoder.by_column[index][0]
        widths = (width for width in self._widths.get(index, ()) if width > len(token))
        return token.isdigit() and any(known.id_of(token.zfill(w)) != UNKNOWN for w in widths)

    def _cause(self, index: int, token: str) -> str | None:
        known = self._encoder.by_column[index][0]
        if self._has_lost_zeros(index, token):
            return _LOST_ZEROS
        twins: list[str] = []
        if not token.isascii():
            twins = [unicodedata.normalize("NFC", token), unicodedata.normalize("NFD", token)]
            cause = "composes its accents otherwise than in training. Use the same Unicode form."
        elif "." in token and token.replace(".", "", 1).isdigit():
            twins = [token + "0", token + "00"]
            cause = f"seems to have lost the trailing zeros that it had in training. {_KEEP_TEXT}"
        elif known.known <= _MOST_FLAG_VALUES and token.lower() in spellings.FLAGS:
            state = spellings.FLAGS[token.lower()]
            twins = [v for v in known.values.to_pylist() if spellings.FLAGS.get(v.lower()) == state]
            if not all(value.lower() in spellings.FLAGS for value in known.values.to_pylist()):
                twins = [twin for twin in twins if len(twin) > 1 or twin.isdigit()]  # M and F
            cause = f"is a flag that training spelt as {quoted(''.join(twins[:1]))}. Spell it so."
        return cause if any(known.id_of(twin) != UNKNOWN for twin in twins) else None


_LOST_ZEROS = f"seems to have lost the leading zeros that it had in training. {_KEEP_TEXT}"


def _first(cells: Cells) -> list[str]:
    first = cells if isinstance(cells, list) else texts_of(cells.dictionary[:_PROBED]).to_pylist()
    return [text for text in first[:_PROBED] if text]
