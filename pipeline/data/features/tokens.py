"""The columns' rules are applied to a chunk's distinct values."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prectr.pipeline.data.features.columns import BOOLEANS, UNREADABLE, Column
from prectr.pipeline.data.sql import Evaluator
from prectr.pipeline.errors import UserError, quoted

MAX_BAG = 4096
_FEW = 8
"""Up to so many values, Python is quicker than a call to Arrow."""
_BOOLEANS = pa.array(BOOLEANS, pa.large_string())


class Tokens(NamedTuple):
    """These are the tokens of each of a column's distinct values."""

    unreadable: pa.BooleanArray | None
    """This is None if all values can be read."""
    fields: list[pa.Array]


def _is_verbatim(column: Column, values: pa.Array) -> bool:
    if column.role != "category" or column.hash_size:
        return False
    if len(values) <= _FEW:
        return not any(v and (v.endswith(".0") or v in BOOLEANS) for v in values.to_pylist())
    return not pc.ends_with(values, ".0").true_count and not pc.is_in(values, _BOOLEANS).true_count


def tokenise(
    evaluate: Evaluator, columns: Sequence[Column], cells: Sequence[pa.DictionaryArray]
) -> list[Tokens]:
    """A query costs a millisecond however short, so columns of one rule share one."""
    found, by_rule = {}, defaultdict(list)
    for index, (column, array) in enumerate(zip(columns, cells, strict=True)):
        if _is_verbatim(column, array.dictionary):
            found[index] = Tokens(None, [array.dictionary])
        else:
            by_rule[column.rule].append(index)
    for rule, indices in by_rule.items():
        values = [cells[index].dictionary for index in indices]
        results, start = evaluate(rule, pa.concat_arrays(values)), 0
        for index, array in zip(indices, values, strict=True):
            unreadable, *fields = (result.slice(start, len(array)) for result in results)
            found[index], start = _finished(columns[index], unreadable, fields), start + len(array)
    return [found[index] for index in range(len(columns))]


def _finished(column: Column, unreadable: pa.BooleanArray, fields: list[pa.Array]) -> Tokens:
    if column.role == "bag" and (most := pc.max(fields[0].value_lengths()).as_py()) > MAX_BAG:
        raise UserError(
            f"Column {quoted(column.name)} has a cell of {most:,} values. The limit is {MAX_BAG:,}."
        )
    if column.role == "number":
        numbers = fields[0].to_numpy(zero_copy_only=False)
        buckets = np.searchsorted(column.edges, numbers, "right")
        fields = [pa.array(buckets, mask=np.isnan(numbers)).cast(pa.large_string())]
    if not unreadable.true_count:
        return Tokens(None, fields)
    return Tokens(unreadable, [pc.if_else(unreadable, UNREADABLE, array) for array in fields])
