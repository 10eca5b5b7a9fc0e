"""Giving side inputs to the fields that an update adds.

Only those fields host them, so they reach no score before the first step.
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from prectr.modules.schema import Schema
from prectr.modules.side_inputs.key_index import State
from prectr.modules.side_inputs.statistics import COARSE
from prectr.pipeline.training.side_inputs.crosses import Cross, hosts


def widened_statistics(state: State, crosses: Sequence[Cross], schema: Schema) -> State:
    """Append crosses that have no tallies yet."""
    old, count = state["slots"], len(state["crosses"])
    if not crosses:
        return state | {"slots": pad(old, (0, 0, 0, len(schema.fields) - len(old)), value=count)}
    new = torch.from_numpy(hosts(crosses, schema, len(old))[len(old) :]) + count
    unused, most = count + len(crosses), max(old.shape[1], new.shape[1])
    parts = old.masked_fill(old == count, unused), new
    grown = {"crosses": torch.cat([state["crosses"], fresh := torch.tensor(crosses)])}
    grown["centres"] = pad(state["centres"], (0, 0, 0, len(crosses)))
    if "embedded_from" in state:
        grown["embedded_from"] = pad(state["embedded_from"], (0, len(crosses)))
    grown["slots"] = torch.cat([pad(p, (0, most - p.shape[1]), value=unused) for p in parts])
    if (coarse := f"{COARSE}.crosses") in state:
        aliased = len(state.get(f"{COARSE}.paired", [[]])[0])
        grown[coarse] = torch.cat([state[coarse], fresh + aliased])
    return state | grown
