"""The task's columns that no source reads, as inputs of its probe.

A blend gives little weight to an own model that few labels have trained. Without these inputs, it
would give as little to a new column, however plain its effect.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from prectr.modules.fields.number import NumberField
from prectr.modules.probe import Probe, Views
from prectr.modules.schema import FIRST_VALUE, Schema
from prectr.modules.side_inputs.key_index import State
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.id_map import IdMap

_MOST, _MOST_OF_A_FIELD = 256, 32
_FEWEST_ROWS = 10
_STEP = 0.25
"""A number is a staircase of indicators, each of which has this share of a value's prior effect."""


def choose_indicators(rows: Dataset, fields: Collection[int]) -> tuple[State, Tensor]:
    """Return the indicators of these fields' commonest values and steps, and the scale of each."""
    schema, stored, found = rows.schema, rows.read(rows.groups[0]), []
    chosen = [pair for pair in enumerate(schema.single_valued) if pair[1] in fields]
    most = max(1, min(_MOST_OF_A_FIELD, _MOST // max(1, len(chosen))))
    for column, number in chosen[:_MOST]:
        field, ids = schema.fields[number], stored.column(number).to_numpy()
        if isinstance(field, NumberField):
            last, step = FIRST_VALUE + field.buckets - 1, -(-field.buckets // most)
            found += [
                (column, low, last, _STEP) for low in range(FIRST_VALUE + step, last + 1, step)
            ]
            ids = ids[(ids < FIRST_VALUE) | (ids > last)]
        values, counts = np.unique(ids, return_counts=True)
        for place in np.argsort(-counts, stable=True)[:most]:
            if _FEWEST_ROWS <= counts[place] < len(stored):
                found.append((column, values[place], values[place], 1.0))
    table = torch.tensor(found, dtype=torch.float64).reshape(-1, 4).T
    return {"indicators": table[:3].long().contiguous()} if found else {}, table[3].float()


def remapped(state: State, maps: Sequence[IdMap], schema: Schema) -> State:
    """Follow the values into a changed vocabulary. A number's buckets keep their ids."""
    indicators = state["indicators"].clone()
    for column, number in enumerate(schema.single_valued):
        single = (indicators[0] == column) & (indicators[1] == indicators[2]) & (indicators[1] >= 0)
        if single.any():
            indicators[1:, single] = torch.from_numpy(
                maps[number].new_ids(indicators[1, single].numpy())
            )
    return state | {"indicators": indicators}


def read_own(rows: Dataset, probe: Probe, reduce: Callable[[Views], Tensor]) -> Tensor:
    """Do as `FrozenSource.read`, for the probe that reads nothing but the own model's ids."""
    parts = []
    for stored in rows.read_ahead(rows.read, rows.groups):
        ids = np.array([stored.column(number) for number in rows.schema.single_valued], np.int64)
        parts.append(reduce(probe.of_ids(torch.from_numpy(ids))))
    return torch.cat(parts)
