"""The state of `TargetStatistics`: empty at first, and then with each run's rows added."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from prectr.modules.fields.counts import RARE_BELOW
from prectr.modules.schema import Schema
from prectr.modules.side_inputs.key_index import State, index_of
from prectr.modules.side_inputs.rare_bands import coarse_values
from prectr.modules.side_inputs.statistics import FOLDS
from prectr.modules.side_inputs.tally_table import ID_LIMIT, packed
from prectr.pipeline.data.encoding.id_map import IdMap
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.training.side_inputs.counting import Counter
from prectr.pipeline.training.side_inputs.crosses import Cross, hosts
from prectr.pipeline.training.side_inputs.folds import Folds
from prectr.pipeline.training.side_inputs.keys import Keys, Places, crosses_of, keyed_tallies
from prectr.pipeline.training.side_inputs.sample import RowSample, places_among
from prectr.pipeline.training.side_inputs.value_shards import BLOCK_ROWS, dealt, shard_state

EMBEDDED_FROM = RARE_BELOW - 0.5
"""A large field's value needs more rows than this for its embedding to be used."""

Tallies = NDArray[np.float32]


def uncounted(crosses: Sequence[Cross], schema: Schema, has_unlabelled: bool) -> State:
    labels = len(schema.labels) or 1
    nothing = np.empty((0, 2 + has_unlabelled, labels), np.float32)
    return _with_tallies({}, np.empty(0, np.int64), nothing) | {
        "crosses": torch.tensor(crosses),
        "slots": torch.from_numpy(hosts(crosses, schema)),
        "centres": torch.zeros(len(crosses), labels),
    }


def added(
    state: State, places: Places, folds: Folds, chunks: Iterable[RowSample], ranks: RankGroup
) -> State:
    """Add rows to the tallies, with their clicks measured against their own rate.

    Every rank must call this with its own chunks.
    """
    (old_keys, old), crosses = keyed_tallies(state), crosses_of(state)
    counter = Counter(places, folds, (old.shape[1], old.shape[2]), ranks)
    counter.count(crosses, chunks)
    rates = torch.from_numpy(counter.rates).float()
    rates = state["rates"].repeat(FOLDS + 1, 1) if "rates" in state else rates
    keys, views = np.concatenate(places.keys), counter.tallies(counter.keyed)
    found = places_among(old_keys, keys)
    views[found[found >= 0]] += old[found >= 0, None]
    is_seen = views[:, FOLDS].any((1, 2))
    keys, views = keys[is_seen], views[is_seen]
    sizes, values = np.zeros(state["centres"].shape), {}
    if places.layout.size:
        values = _with_values(state, places, counter, rates, sizes, ranks)
        ranks.add_up(sizes)
        is_large = np.isin(range(len(crosses)), places.layout[0])
        values["embedded_from"] = torch.from_numpy(is_large * EMBEDDED_FROM).float()
    np.add.at(sizes, keys // ID_LIMIT**2, _sizes(views[:, FOLDS]))
    # The weights were trained for the centres that a cross already has.
    fresh = torch.from_numpy(sizes / np.maximum(counter.weights, 1)).float()
    centres = state["centres"].where(state["centres"].any(1, keepdim=True), fresh)
    kept = {name: tensor for name, tensor in state.items() if name != "edges"}
    blocks = {} if folds.edges is None else {"edges": torch.from_numpy(folds.edges)}
    return _with_tallies(kept, keys, views[:, FOLDS]) | {
        **blocks,
        **values,
        "rates": rates[FOLDS].clone(),
        "centres": centres,
        "fold_tallies": torch.from_numpy(_after_unseen(views)),
        "fold_rates": rates,
    }


def _with_values(
    state: State,
    places: Places,
    counter: Counter,
    rates: torch.Tensor,
    sizes: NDArray[np.float64],
    ranks: RankGroup,
) -> State:
    """Return this rank's shard of the large fields' tallies, and add its `_sizes` by cross."""
    exact, (large, _, starts, _) = _earlier_values(state, places, counter.own, ranks), places.layout
    views = torch.empty(len(exact), FOLDS + 1, *exact.shape[1:])
    for first in range(0, len(exact), BLOCK_ROWS):
        span = slice(first, first + BLOCK_ROWS)
        block = counter.tallies(counter.values[:, span]) + exact[span, None]
        exact[span], views[span] = block[:, FOLDS], coarse_values(torch.from_numpy(block), rates)
        fields = starts.searchsorted(counter.own[span], "right") - 1
        np.add.at(sizes, large[fields], _sizes(exact[span]))
    return shard_state(torch.from_numpy(places.layout), torch.from_numpy(exact), views, ranks)


def _earlier_values(state: State, places: Places, own: range, ranks: RankGroup) -> Tallies:
    """Move the large fields' earlier tallies to their rows, also where a field was small before."""
    (keys, keyed), (large, _, starts, sizes) = keyed_tallies(state), places.layout
    exact = np.zeros((len(own), *keyed.shape[1:]), np.float32)
    width = keyed.shape[1] * keyed.shape[2]
    for number, start in zip(large, starts, strict=True):
        ids = keys[is_own := keys // ID_LIMIT**2 == number] % ID_LIMIT + start - own.start
        is_held = (ids >= 0) & (ids < len(own))
        exact[ids[is_held]] = keyed[is_own][is_held]
    if "values.tallies" in state:
        # Fields that have become large follow these, so the rows keep their places.
        old = state["values.tallies"].numpy().reshape(-1, width)
        rows = (seen := np.flatnonzero(old.any(1))) + int(state["values.first"])
        moved = dealt(rows, np.c_[rows, old[seen]], int(sizes.sum()), ranks)
        exact.reshape(-1, width)[moved[:, 0].astype(np.int64) - own.start] = moved[:, 1:]
    return exact


def _sizes(tallies: Tallies) -> NDArray[np.float64]:
    """Return each key's [labels] part of the sum, over the rows, of the input for the count."""
    rows = tallies[:, 0].astype(np.float64)
    return np.asarray(rows * np.log1p(rows + tallies[:, 2:].sum(1)) / 2)


def remapped(state: State, maps: Sequence[IdMap]) -> State:
    """Renumber the keys by the map of each field of one id. An evicted value loses its tallies."""
    keys, tallies = keyed_tallies(state)
    of_cross, sides = keys // ID_LIMIT**2, np.stack([keys // ID_LIMIT % ID_LIMIT, keys % ID_LIMIT])
    fields = state["crosses"].numpy()[of_cross].T
    for field in np.unique(fields):
        sides[fields == field] = maps[field].new_ids(sides[fields == field])
    kept = (sides >= 0).all(0)
    return _with_tallies(state, packed(of_cross, *sides)[kept], tallies[kept])


def emptied(state: State) -> State:
    keys, tallies = keyed_tallies(state)
    kept = {
        name: tensor
        for name, tensor in state.items()
        if not name.startswith(("values.", "embedded_from"))
    }
    return _with_tallies(kept, keys[:0], tallies[:0])


def _after_unseen(tallies: Tallies) -> Tallies:
    return np.concatenate([np.zeros((1, *tallies.shape[1:]), np.float32), tallies])


def _with_tallies(state: State, keys: Keys, tallies: Tallies) -> State:
    index = {f"index.{name}": tensor for name, tensor in index_of(keys).items()}
    return state | index | {"tallies": torch.from_numpy(_after_unseen(tallies))}
