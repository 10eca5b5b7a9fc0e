"""Ranking the values of the fields that hold numbers, for the state of `Ranks`."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from prectr.modules.schema import FIRST_VALUE, Schema
from prectr.modules.side_inputs.key_index import State
from prectr.modules.side_inputs.ranks import LEVELS
from prectr.pipeline.data.encoding.encoder import load_values
from prectr.pipeline.data.encoding.id_map import IdMap

MAX_VALUES = 1 << 16
_NUMBER = r"^-?\d{1,18}(\.\d+)?$"
_FEWEST_NUMBERS = 3
_LARGEST_SHARE = 1 / 32
"""A frequent value takes no more of the scale than this, so that the rare ones stay apart."""

Levels = NDArray[np.int16]


def first_levels(folder: str, schema: Schema, first: int = 0, old: State | None = None) -> State:
    """Rank the small fields whose values are numbers, but for a few words.

    The fields before the `first` have the ranks of the `old` state, if any.
    """
    sizes, starts = schema.sizes, old["starts"].tolist() if old else []
    kept = {n: old["levels"].numpy()[at:][: sizes[n]] for n, at in enumerate(starts) if old and at}
    small = [n for n in schema.single_valued if n >= first and sizes[n] <= MAX_VALUES]
    numeric = {
        field: levels
        for field, levels in _ranked(folder, schema, small).items()
        if np.count_nonzero(levels)
        >= max(_FEWEST_NUMBERS, 0.75 * np.count_nonzero(schema.fields[field].counts[FIRST_VALUE:]))
    }
    return _state(kept | numeric, schema)


def ranked_again(state: State, folder: str, schema: Schema) -> State:
    """Rank the same fields in a vocabulary that has changed."""
    return _state(_ranked(folder, schema, state["starts"].nonzero()[:, 0].tolist()), schema)


def remapped(state: State, maps: Sequence[IdMap], schema: Schema) -> State:
    """Move the ranks to each field's new ids. A new value has none, as it had none before."""
    levels, starts = state["levels"].numpy(), state["starts"].tolist()
    moved = {
        field: maps[field].remapped(levels[start:][: maps[field].old_size])
        for field, start in enumerate(starts)
        if start
    }
    return _state(moved, schema)


def _ranked(folder: str, schema: Schema, fields: Sequence[int]) -> dict[int, Levels]:
    return {
        field: _levels(values, schema.fields[field].counts[:])
        for field, values in load_values(folder, fields).items()
    }


def _levels(values: pa.Array, counts: NDArray[np.integer]) -> Levels:
    is_number = pc.match_substring_regex(values, _NUMBER)
    order = values.filter(is_number).cast(pa.float64()).to_numpy().argsort(kind="stable")
    ids = FIRST_VALUE + np.flatnonzero(is_number.to_numpy(zero_copy_only=False))[order]
    ids = ids[counts[ids] > 0]  # A value that only held-out rows bring is measured as unknown.
    levels = np.zeros(len(counts), np.int16)
    if len(ids):
        shares = counts[ids] / max(1, counts[ids].sum())
        widths = np.minimum(shares, _LARGEST_SHARE) + 0.25 / len(ids)
        middles = widths.cumsum() - widths / 2
        levels[ids] = np.interp(middles, middles[[0, -1]], (1, LEVELS)).round()
    return levels


def _state(levels: Mapping[int, Levels], schema: Schema) -> State:
    if not levels:
        return {}
    starts, columns = torch.zeros(2, len(schema.fields), dtype=torch.int64)
    start, single = 1, schema.single_valued
    for field, of_field in levels.items():
        starts[field], columns[field] = start, single.index(field)
        start += len(of_field)
    joined = torch.from_numpy(np.concatenate([np.zeros(1, np.int16), *levels.values()]))
    return {"levels": joined, "starts": starts.clone(), "columns": columns.clone()}
