"""Columns that a model has fields for, but that no row is asked for. Their cells are all empty."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.values.arrays import TEXT


def present(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if not column.is_absent]


def staged(columns: Sequence[Column]) -> list[Column]:
    """Return the columns that a log's files have. It derives the others from its events."""
    return [column for column in present(columns) if not column.is_derived]


def with_absent(
    columns: Sequence[Column], given: Sequence[Any], as_cells: bool = True
) -> list[Any]:
    """Put empty cells, or else raw values, among those of the present or the staged columns."""
    if len(given) == len(columns):
        return list(given)
    empty, remaining = pa.nulls(len(given[0]), TEXT), iter(given)
    if as_cells:
        empty = empty.dictionary_encode(null_encoding="encode")
    has_derived = len(given) == len(present(columns))
    lacks = (column.is_absent or (column.is_derived and not has_derived) for column in columns)
    return [empty if is_lacking else next(remaining) for is_lacking in lacks]
