"""Columns of ids are joined into a KeyedJaggedTensor."""

from collections.abc import Sequence

import pyarrow as pa
import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from prectr.modules.bags import from_columns
from prectr.modules.schema import Schema


def to_features(schema: Schema, columns: Sequence[pa.Array]) -> KeyedJaggedTensor:
    """A bag's column holds lists, and any other holds one id a row."""
    values, lengths = [], []
    for field, column in zip(schema.fields, columns, strict=True):
        values.append(_tensor(column.flatten() if field.is_jagged else column))
        lengths.append(_tensor(column.value_lengths()) if field.is_jagged else None)
    return from_columns(schema.keys, values, lengths)


def _tensor(array: pa.Array) -> torch.Tensor:
    return torch.from_numpy(array.to_numpy(zero_copy_only=False, writable=True))
