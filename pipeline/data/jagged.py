"""Columns of ids are cut into one KeyedJaggedTensor for each step."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from prectr.modules.schema import Schema
from prectr.modules.seats import Lists, Seats


class IdColumns:
    """Columns that leave Arrow once for many steps, since each call into it is slow."""

    def __init__(self, schema: Schema, columns: Sequence[pa.Array]) -> None:
        """A bag's column holds lists, and any other holds one id a row."""
        self._keys = schema.keys
        self._values = []
        self._offsets: dict[int, NDArray[np.int64]] = {}
        for index, (field, column) in enumerate(zip(schema.fields, columns, strict=True)):
            self._values.append((column.values if field.is_jagged else column).to_numpy())
            if field.is_jagged:
                self._offsets[index] = column.offsets.to_numpy()
        self._histories: dict[int, list[int]] = {}
        for index, sequence in schema.sequences.items():
            if index not in schema.events:
                self._histories.setdefault(sequence.history, []).append(index)

    def seats(self, start: int, stop: int) -> dict[int, Seats]:
        """Return the seats of each history in which many of these rows have equal lists."""
        found = {
            number: Seats.of_equal([self._lists(index, start, stop) for index in fields])
            for number, fields in self._histories.items()
        }
        return {number: seats for number, seats in found.items() if seats}

    def _lists(self, index: int, start: int, stop: int) -> Lists:
        offsets = self._offsets[index][start : stop + 1]
        return self._values[index][offsets[0] : offsets[-1]], offsets[1:] - offsets[:-1]

    def features(self, start: int, stop: int) -> KeyedJaggedTensor:
        """Return the features of the rows from `start` up to `stop`."""
        values = [column[start:stop] for column in self._values]
        lengths = np.ones((len(values), stop - start), np.int32)
        for index in self._offsets:
            values[index], lengths[index] = self._lists(index, start, stop)
        return KeyedJaggedTensor(
            keys=self._keys,
            values=torch.from_numpy(np.concatenate(values, dtype=np.int64)),
            lengths=torch.from_numpy(lengths.ravel()),
            stride=stop - start,
            length_per_key=list(map(len, values)),
        )
