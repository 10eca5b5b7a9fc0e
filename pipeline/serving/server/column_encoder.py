"""One column of a request gets its ids here, from the encoder that training used."""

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

_NONE = type(None)
_PLAIN = frozenset([str, int, float, _NONE])
"""Equal values of these types have one text. A bool is equal to a number, and has another."""
_CACHED_VALUES = 1 << 18
"""The columns of a model share this many places for the values that they met last."""
_LONGEST_CACHED = 100
_LARGEST_CACHED = 1e29
"""From 1e30, a float and the integer that it equals are written differently."""


class ColumnEncoder:
    """This encoder gives each value a record: its fields' int32 ids, and then its float32 floats.

    The same candidates come in many requests, so it keeps the records of recent values. Threads
    may share one, as each step on that dictionary is atomic.
    """

    def __init__(self, encoder: Encoder, number: int, width: int) -> None:
        self.column, self.width = encoder.columns[number], width
        self._encoder, self._number = encoder, number
        self._recent: dict[Any, bytes] = {}
        self._room = _CACHED_VALUES // len(encoder.columns)

    def records(self, values: Values) -> bytes:
        """Return each value's record in turn. A bag or a sequence has none, and needs `encode`."""
        if self.column.role == "vector":
            return b"".join(self._fresh(values))
        if not isinstance(values, list):
            if not (pa.types.is_integer(values.type) or values.type == pa.float64()):
                return b"".join(self._fresh(values))
            values = values.to_pylist()
        if not _PLAIN.issuperset(map(type, values)):
            return b"".join(self._fresh(values))
        found: list[Any] = list(map(self._recent.get, values))
        if not all(found):
            pairs = zip(values, found, strict=True)
            learnt = self._learn(list({value: None for value, record in pairs if not record}))
            found = list(map(learnt.get, values, found))
        return b"".join(found)

    def _learn(self, values: list[Any]) -> dict[Any, bytes]:
        learnt = dict(zip(values, self._fresh(values), strict=True))
        if len(self._recent) + len(learnt) > self._room:
            self._recent = {}
        if len(learnt) <= self._room:
            self._recent.update({value: learnt[value] for value in filter(_is_cached, values)})
        return learnt

    def _fresh(self, values: Values) -> list[bytes]:
        single, floats, _ = self.encode(values)
        if len(values) <= FEW_ROWS and self.column.role != "vector":
            return list(map(Struct(f"{len(single)}i{len(floats)}f").pack, *single, *floats))
        records = np.empty((len(values), self.width), np.int32)
        records.T[: len(single)] = single
        if floats:
            records.view(np.float32).T[len(single) :] = floats
        return list(records.view(f"V{4 * self.width}").ravel().tolist())

    def encode(self, values: Values) -> tuple[list[Any], list[Any], Encoded]:
        """Do as `Encoder.encode_column`, but raise `UserError` if any value cannot be read."""
        cells, found = self._cells(values), Encoded.empty()
        single, floats = self._encoder.encode_column(self._number, cells, PLACE, found)
        for bad in found.unreadable.values():
            raise UserError(f"{Unreadable.of(self.column, cells, bad).complaint}.")
        return single, floats, found

    def first_bad(self, values: Values, first: int = 0) -> tuple[int, str] | None:
        """Find the first row that cannot be read and the cause, by halving."""
        try:
            self.encode(values)
        except UserError as error:
            if not (half := len(values) // 2):
                return first, str(error).removeprefix(f"{PLACE}: ")
            early = self.first_bad(values[:half], first)
            return early or self.first_bad(values[half:], first + half)
        return None

    def _cells(self, values: Values) -> Cells:
        column = self.column
        if isinstance(values, list):
            kinds = set(map(type, values))
            if (list in kinds or dict in kinds) and _is_too_deep(values):
                raise UserError(
                    f"column {quoted(column.name)} nests lists and objects too deeply. The limit"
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
