"""The ids and floats of some encoded rows, as scoring and a prepared folder take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.modules.schema import Schema


class Bags(NamedTuple):
    """A multi-hot field's ids of all rows in turn, and each row's count of them.

    After a model's fields, one more holds as floats the times by which events precede the newest.
    """

    ids: NDArray[Any]
    lengths: NDArray[np.integer]

    @property
    def wide_type(self) -> type[np.number]:
        """The type in which a model takes the values."""
        return np.float32 if self.ids.dtype == np.float32 else np.int64

    def padded(self) -> NDArray[Any]:
        """Return the ids as [rows, longest bag], filled up with -1."""
        padded = np.full((len(self.lengths), self.lengths.max()), -1, self.wide_type)
        padded[np.arange(padded.shape[1]) < self.lengths[:, None]] = self.ids
        return padded


class Ids(NamedTuple):
    """The ids of some rows, with fields of each kind in the schema's order."""

    single: NDArray[np.int32]
    """The ids of the fields that have one value in a row, as [fields, rows]."""
    bags: list[Bags]
    dense: NDArray[np.float32] | None = None
    """The floats of the fields that have any, as [rows, floats]."""
    sources: tuple["Ids", ...] = ()
    """The same rows in each of the schema's `sources`."""

    @property
    def rows(self) -> int:
        return int(self.single.shape[1])

    @classmethod
    def from_columns(cls, columns: Sequence[pa.Array]) -> "Ids":
        """Take the fields' columns of a prepared folder."""
        dense = None
        if pa.types.is_fixed_size_list(columns[-1].type):
            *columns, floats = columns
            dense = floats.flatten().to_numpy().reshape(len(floats), -1)
        single = [column.to_numpy() for column in columns if not pa.types.is_nested(column.type)]
        bags = [
            Bags(column.flatten().to_numpy(), column.value_lengths().to_numpy())
            for column in columns
            if pa.types.is_nested(column.type)
        ]
        return cls(np.array(single, np.int32).reshape(len(single), len(columns[0])), bags, dense)

    def by_field(self, schema: Schema) -> list[NDArray[np.int32]]:
        """Return all the ids of each field, whether or not it is multi-hot."""
        single, bags = iter(self.single), iter(self.bags)
        return [next(bags).ids if field.is_jagged else next(single) for field in schema.fields]

    def to_columns(self, schema: Schema) -> list[pa.Array]:
        """Return the fields' columns for a prepared folder."""
        single, bags = map(pa.array, self.single), map(as_lists, self.bags)
        columns = [next(bags if field.is_jagged else single) for field in schema.fields]
        if self.dense is not None:
            columns.append(
                pa.FixedSizeListArray.from_arrays(self.dense.ravel(), schema.dense_width)
            )
        return columns


def as_lists(bags: Bags) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.r_[0, bags.lengths.cumsum()], bags.ids)
