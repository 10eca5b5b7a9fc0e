"""Columns that a model has fields for, but that no row is asked for. Their cells are all empty."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.values.arrays import TEXT


def present(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if not column.is_absent]


def with_absent(
    columns: Sequence[Column], given: Sequence[Any], as_cells: bool = True
) -> list[Any]:
    """Put empty cells, or else raw values, among those of the present columns."""
    if len(given) == len(columns):
        return list(given)
    empty, remaining = pa.nulls(len(given[0]), TEXT), iter(given)
    if as_cells:
        empty = empty.dictionary_encode(null_encoding="encode")
    return [empty if column.is_absent else next(remaining) for column in columns]
