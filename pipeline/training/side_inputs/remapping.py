"""Moving target statistics to a changed vocabulary, so that the rows score as they did."""

from collections.abc import Sequence

import numpy as np
import torch

from prectr.modules.schema import UNKNOWN
from prectr.modules.side_inputs.coarsening import with_coarse
from prectr.modules.side_inputs.key_index import State, within
from prectr.modules.side_inputs.statistics import COARSE
from prectr.modules.side_inputs.tally_table import ALIAS_SLOTS, alias_state
from prectr.pipeline.data.encoding.id_map import IdMap
from prectr.pipeline.training.side_inputs import tallies


def remapped_statistics(state: State, maps: Sequence[IdMap]) -> State:
    """Renumber the exact and any coarse tallies, by the map of each field of one id."""
    exact, coarse = tallies.remapped(state, maps), within(state, COARSE)
    if not coarse:
        return exact
    # Values keep their aliases, since dealing them anew after an eviction would change scores.
    paired, aliases = coarse["paired"].T.tolist() if "paired" in coarse else [], []
    for field, start, last in paired:
        if max(maps[field].old_size, maps[field].new_size) > ALIAS_SLOTS:
            return with_coarse(exact)  # Its ids share slots, and now other ones.
        old = np.full(maps[field].old_size, UNKNOWN, np.int32)
        old[:last] = coarse["aliases"][start : start + last]
        aliases.append(torch.from_numpy(np.r_[maps[field].remapped(old, UNKNOWN), UNKNOWN]))
    every = np.full(ALIAS_SLOTS // 8, 255, np.uint8)
    unchanged = [IdMap(ALIAS_SLOTS, ALIAS_SLOTS, every, every)] * len(paired)
    coarse = tallies.remapped(coarse, [*unchanged, *maps])
    coarse |= alias_state([field for field, *_ in paired], aliases)
    return exact | {f"{COARSE}.{name}": tensor for name, tensor in coarse.items()}
