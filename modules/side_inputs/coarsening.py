"""Coarse tallies, from which nobody can read the rows and clicks of a rare value."""

import torch
from torch import Tensor

from prectr.modules.fields.counts import RARE_BELOW
from prectr.modules.schema import UNKNOWN
from prectr.modules.side_inputs.key_index import State, index_of
from prectr.modules.side_inputs.statistics import COARSE
from prectr.modules.side_inputs.tally_table import ALIAS_SLOTS, alias_state, packed, unpacked

_SHARING = 4
"""The fewest rare values that share an alias."""
_ROW_EDGES, _ROWS = (1e-4, 4.5, 9.5), (0.0, 1.9, 6.6, 13.8)
_SHARE_EDGES, _SHARES = (0.22, 0.51, 0.78), (0.13, 0.38, 0.65, 0.87)
"""Whichever bands of rows and of clicked shares a rare tally falls into, so do other tallies."""
ROW_BANDS = dict(zip(_ROWS[1:], (range(1, 5), range(5, 10), range(10, RARE_BELOW)), strict=True))
"""The counts of rows that each rounded count stands for."""


def with_coarse(statistics: State) -> State:
    """Give the state of `TargetStatistics` a fresh coarse copy of its tallies."""
    stale = ("fold_tallies", f"{COARSE}.")
    kept = {name: tensor for name, tensor in statistics.items() if not name.startswith(stale)}
    return kept | {f"{COARSE}.{name}": tensor for name, tensor in coarsened(statistics).items()}


def coarsened(exact: State) -> State:
    """Return the state of a `TallyTable` for the state of exact tallies.

    The pairs that a rare value is in would list its rows one by one. So there, rare values go by
    an alias that several of them share. Rows without a label count towards being frequent.
    """
    crosses, keys, tallies = exact["crosses"], exact["index.keys"][1:], exact["tallies"][1:]
    of_cross, ids = unpacked(keys)
    is_pair = crosses[:, 0] != crosses[:, 1]
    fields = torch.where(is_pair[:, None], crosses, -1)[of_cross].T
    paired, aliases = crosses[is_pair].unique(), []
    rows = tallies[:, ::2].sum(1).amax(1)
    sides = (2 * of_cross + torch.arange(2)[:, None], rows.expand(2, -1))
    for field in paired:
        found = fields == field
        slots = ids[found] % ALIAS_SLOTS
        aliases.append(_aliases(slots, *(part[found] for part in sides)))
        ids[found] = aliases[-1][slots]
    # The order of the keys would tell of their counts.
    kept = (ids != UNKNOWN).all(0)
    keys, places = packed(of_cross, *ids)[kept].unique(return_inverse=True)
    state = {f"index.{name}": tensor for name, tensor in index_of(keys.numpy()).items()}
    for name, rates in (("tallies", "rates"), ("fold_tallies", "fold_rates")):
        if name in exact:
            sums = exact[name].new_zeros(1 + len(keys), *exact[name].shape[1:])
            state[name] = coarse_tallies(
                sums.index_add_(0, places + 1, exact[name][1:][kept]), exact[rates]
            )
    crosses = torch.where(
        is_pair[:, None], torch.searchsorted(paired, crosses), crosses + len(paired)
    )
    return state | {"crosses": crosses} | alias_state(paired.tolist(), aliases)


def _aliases(slots: Tensor, sides: Tensor, rows: Tensor) -> Tensor:
    """Map a field's slots, and one more, to aliases. Each key has a slot, a side and its rows."""
    seen, places = slots.unique(return_inverse=True)
    most = rows.new_zeros(len(seen))
    for side in sides.unique():
        most = most.maximum(torch.zeros_like(most).index_add_(0, places, rows * (sides == side)))
    aliases = torch.full((int(seen[-1]) + 2 if len(seen) else 1,), UNKNOWN)
    rare = seen[_is_rare(most) & (seen != UNKNOWN)]
    aliases[seen], groups = seen, len(rare) // _SHARING
    aliases[rare] = rare[torch.arange(len(rare)) % groups] if groups else UNKNOWN
    return aliases


def coarse_tallies(tallies: Tensor, rates: Tensor) -> Tensor:
    """Round [keys, ..., sums, labels] tallies, whose excess is over [..., labels] click rates."""
    rows, excess, *unlabelled = tallies.unbind(-2)
    clicks, half_a_row = excess + rows * rates, rows.clamp(max=1) / 2
    share = _banded(clicks / rows, _SHARE_EDGES, _SHARES)
    share = share.masked_fill(clicks < half_a_row, 0).masked_fill(rows - clicks < half_a_row, 1)
    rounded = _rounded(rows)
    # Exact tallies of the frequent values would tell, by their sum, that of a lone rare one.
    of_frequent = (4 * excess * rounded / rows).round() / 4
    excess = torch.where(_is_rare(rows), (share - rates) * rounded, of_frequent)
    # Adding 0 turns -0 into 0, whose sign would tell of a tally that is left out.
    return torch.stack([rounded, excess + 0.0, *map(_rounded, unlabelled)], -2)


def _is_rare(rows: Tensor) -> Tensor:
    return rows < RARE_BELOW - 0.5


def _rounded(rows: Tensor) -> Tensor:
    return torch.where(_is_rare(rows), _banded(rows, _ROW_EDGES, _ROWS), (rows / 4).round() * 4)


def _banded(values: Tensor, edges: tuple[float, ...], middles: tuple[float, ...]) -> Tensor:
    buckets = torch.bucketize(values.contiguous(), values.new_tensor(edges))
    return values.new_tensor(middles)[buckets]
