"""The ids of one column of a request, from the encoder that training used."""

from itertools import chain
from struct import Struct
from typing import Any

import numpy as np
import pyarrow as pa

from prectr.pipeline.data.encoding.encoder import Encoded, Encoder
from prectr.pipeline.data.readers.dataframes import PLACE, Values
from prectr.pipeline.data.skew.ambiguity import Unreadable
from prectr.pipeline.data.values.cells import FEW_ROWS, Cells
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.serving.server.limits import MAX_NESTING

_PLAIN = frozenset([str, int, float, type(None)])
"""Equal values of these types have one text. A bool is equal to a number, and has another."""
_EXACT_IN_PYTHON = frozenset([pa.int32(), pa.int64(), pa.uint32(), pa.uint64(), pa.float64()])
_CACHED_VALUES = 1 << 18
"""The columns of a model share this many places for the values that they met last."""
_LONGEST_CACHED = 100
_LARGEST_CACHED = 1e29
"""From 1e30, a float and the integer that it equals are written differently."""


class ColumnEncoder:
    """Gives each value a record: its fields' int32 ids, and then its float32 floats.

    The same candidates come in many requests, so it keeps the records of recent values. Threads
    may share one, as each step on that dictionary is atomic.
    """

    def __init__(self, encoder: Encoder, number: int, width: int) -> None:
        self._column, self.width = encoder.columns[number], width
        self.name = self._column.name
        self._encoder, self._number = encoder, number
        self._recent: dict[Any, bytes] = {}
        self._room = 0 if self._column.role == "vector" else _CACHED_VALUES // len(encoder.columns)

    def records(self, values: Values, repeats: int) -> tuple[bytes, Unreadable | None]:
        """Return each value's record in turn, `repeats` times. A list of ids needs `encode`."""
        if not isinstance(values, list) and values.type in _EXACT_IN_PYTHON:
            values = values.to_pylist()
        if isinstance(values, list) and self._room and _PLAIN.issuperset(map(type, values)):
            found: list[Any] = list(map(self._recent.get, values))
            if all(found):
                return b"".join(found) * repeats, None
            pairs = zip(values, found, strict=True)
            if learnt := self._learn(list({value: None for value, record in pairs if not record})):
                return b"".join(map(learnt.get, values, found)) * repeats, None
        records, unreadable = self._fresh(values, repeats)
        return b"".join(records) * repeats, unreadable

    def _learn(self, values: list[Any]) -> dict[Any, bytes]:
        """Return the records of new values, or none if any is unreadable."""
        records, unreadable = self._fresh(values)
        learnt = {} if unreadable else dict(zip(values, records, strict=True))
        if len(self._recent) + len(learnt) > self._room:
            self._recent = {}
        if len(learnt) <= self._room:
            self._recent.update({value: learnt[value] for value in filter(_is_cached, learnt)})
        return learnt

    def _fresh(self, values: Values, repeats: int = 1) -> tuple[list[bytes], Unreadable | None]:
        cells, found, unreadable = self.cells(values), Encoded.empty(), None
        single, floats = self._encoder.encode_column(self._number, cells, PLACE, found)
        for bad in found.unreadable.values():
            unreadable = Unreadable.of(self._column, cells, bad, repeats)
        if len(values) <= FEW_ROWS and self._column.role != "vector":
            pack = Struct(f"{len(single)}i{len(floats)}f").pack
            return list(map(pack, *single, *floats)), unreadable
        records = np.empty((len(values), self.width), np.int32)
        records.T[: len(single)] = single
        if floats:
            records.view(np.float32).T[len(single) :] = floats
        return list(records.view(f"V{4 * self.width}").ravel().tolist()), unreadable

    def encode(self, values: Values) -> Encoded:
        found = Encoded.empty()
        self._encoder.encode_column(self._number, self.cells(values), PLACE, found)
        return found

    def first_bad(self, values: Values, first: int = 0) -> tuple[int, str] | None:
        """Find the first row that can have no id and the cause, by halving."""
        try:
            self.encode(values)
        except UserError as error:
            if not (half := len(values) // 2):
                return first, str(error).removeprefix(f"{PLACE}: ")
            early = self.first_bad(values[:half], first)
            return early or self.first_bad(values[half:], first + half)
        return None

    def cells(self, values: Values) -> Cells:
        if isinstance(values, list):
            kinds = set(map(type, values))
            if (list in kinds or dict in kinds) and _is_too_deep(values):
                raise UserError(
                    f"column {quoted(self.name)} nests lists and objects too deeply. The limit"
                    f" is {MAX_NESTING} levels."
                )
        return self._encoder.cells_of(self._number, values, PLACE)


def _is_cached(value: Any) -> bool:
    """Leave out what is long, and NaN, which equals no later value."""
    if type(value) is str:
        return len(value) <= _LONGEST_CACHED
    return value is None or abs(value) < _LARGEST_CACHED


def _is_too_deep(values: list[Any]) -> bool:
    for _ in range(MAX_NESTING + 1):
        if {list, dict}.isdisjoint(map(type, values)):
            return False
        nested = (v.values() if type(v) is dict else v for v in values if type(v) in (list, dict))
        values = list(chain.from_iterable(nested))
    return True
