"""Reading a tensor of the Open Inference Protocol, in JSON or in binary, as a column."""

import math
import struct
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field, NonNegativeInt

from prectr.modules.schema import FIRST_VALUE
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.data.readers.dataframes import Values
from prectr.pipeline.data.values.cells import MAX_CELL_BYTES
from prectr.pipeline.errors import quoted
from prectr.pipeline.serving.server.limits import Refusal, bad_value

Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "FP32", "FP64", "BYTES",
]  # fmt: skip
_LENGTH = struct.Struct("<I")
_BLANKS = frozenset(["None", "nan", "NaN", "<NA>", "NaT"])
"""tritonclient sends `str` of each object in a BYTES tensor, so gaps arrive as these words."""
_WIDEST = MAX_CELL_BYTES // 2
"""A list's text takes at least two bytes for each item."""


def blanks_of(column: Column, vocabularies: Sequence[Vocabulary]) -> frozenset[str]:
    """Return the words for a gap, but for those that the model knows as values of the column."""
    if column.role not in ("category", "bag") or column.hash_size:
        return _BLANKS
    return frozenset(w for w in _BLANKS if vocabularies[0].id_of(column.category(w)) < FIRST_VALUE)


class _Parameters(BaseModel, strict=True):
    binary_data_size: NonNegativeInt | None = None


class InputTensor(BaseModel, strict=True):
    """An input has the shape [rows] or [rows, 1] for single values, and [rows, L] for lists."""

    name: str
    shape: list[NonNegativeInt] = Field(min_length=1, max_length=2)
    datatype: Datatype
    parameters: _Parameters | None = None
    data: Any = None

    @property
    def binary_size(self) -> int | None:
        return self.parameters.binary_data_size if self.parameters else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def column(self, binary: bytes | None, blanks: frozenset[str]) -> Values:
        """Return a value for each row, from the tensor's bytes or else from its JSON."""
        if max(self.shape[1:], default=0) > _WIDEST:
            raise self._refusal(f"has rows of {self.shape[1]:,} values. The limit is {_WIDEST:,}")
        if self.datatype == "BYTES":
            texts = self._listed() if binary is None else self._texts(binary)
            return self._in_rows([None if text in blanks else text for text in texts])
        if binary is None:
            return self._in_rows(self._listed())
        dtype = np.dtype(self.datatype.lower().replace("fp", "float"))
        if len(binary) != self.size * dtype.itemsize:
            raise self._misfit(f"{len(binary):,} bytes")
        numbers = np.frombuffer(binary, dtype)
        array = pa.array(numbers.view(np.uint8) > 0 if self.datatype == "BOOL" else numbers)
        if self.shape[1:] in ([], [1]):
            return array
        return pa.LargeListArray.from_arrays(np.arange(self.shape[0] + 1) * self.shape[1], array)

    def _listed(self) -> list[Any]:
        """Return the JSON's elements, which may be flat or nested as the shape is.

        Comprehensions let other threads run, where `map` would hold Python's lock to its end.
        """
        if type(data := self.data) is not list:
            raise self._refusal('needs a list as its "data", or a binary_data_size')
        if len(self.shape) == 2 and {type(row) for row in data} == {list}:
            if {len(row) for row in data} != {self.shape[1]}:
                raise self._misfit("rows of another length")
            data = [value for row in data for value in row]
        if len(data) != self.size:
            raise self._misfit(f"{len(data):,} elements")
        allowed = {"BY": (str,), "BO": (bool, int), "FP": (float, int)}.get(
            self.datatype[:2], (int,)
        )
        if wrong := {type(value) for value in data}.difference(allowed, [type(None)]):
            place = next(i for i, value in enumerate(data) if type(value) in wrong)
            raise self._bad_element(place, f"is not of the datatype {self.datatype}")
        if self.datatype == "BOOL":
            return [value if value is None else bool(value) for value in data]
        return list(data)

    def _texts(self, binary: bytes) -> list[Any]:
        """Return the texts of a BYTES tensor, each of which follows its length."""
        texts, start = list[str](), 0
        while start + _LENGTH.size <= len(binary) and len(texts) < self.size:
            first = start + _LENGTH.size
            start = first + _LENGTH.unpack_from(binary, start)[0]
            try:
                texts.append(binary[first:start].decode())
            except UnicodeError:
                raise self._bad_element(len(texts), "is not text in UTF-8") from None
        if start != len(binary) or len(texts) != self.size:
            raise self._misfit(f"{len(binary):,} bytes")
        return texts

    def _in_rows(self, elements: list[Any]) -> list[Any]:
        """Cut the elements into rows. Empty texts at the end of a list only pad it."""
        if self.shape[1:] in ([], [1]):
            return elements
        count, width = self.shape
        rows = [elements[row * width : (row + 1) * width] for row in range(count)]
        for row in rows:
            while row and row[-1] == "":
                row.pop()
        return rows

    def _bad_element(self, place: int, cause: str) -> Refusal:
        row = place // math.prod(self.shape[1:])
        return bad_value(row, self.name, f"a value of column {quoted(self.name)} {cause}.")

    def _misfit(self, found: str) -> Refusal:
        return self._refusal(f"has {found}, which do not fit {self.datatype} of shape {self.shape}")

    def _refusal(self, cause: str) -> Refusal:
        return Refusal(422, f"Input {quoted(self.name)} {cause}.", column=self.name)
