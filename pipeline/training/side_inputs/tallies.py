"""Counting the state of `TargetStatistics`, and carrying it over to an update."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from prectr.modules.schema import Schema
from prectr.modules.side_inputs.key_index import State, index_of
from prectr.modules.side_inputs.statistics import FOLDS
from prectr.modules.side_inputs.tally_table import ID_LIMIT, packed
from prectr.pipeline.data.encoding.id_map import IdMap
from prectr.pipeline.training.side_inputs.crosses import Cross, hosts
from prectr.pipeline.training.side_inputs.sample import RowSample, numbered, rate_of

MAX_TALLIES = 1 << 20
"""Past this many keys times labels, the largest crosses lose their rarest keys."""
_MANY_UNLABELLED = 20
"""Unlabelled rows may be those to score, and each would then count itself. So a key's count only
has them where they are so many that one makes no difference."""

Keys = NDArray[np.int64]
Sums = NDArray[np.float32]


class _Dealt(NamedTuple):
    """The labelled rows and then any others, with each row's fold."""

    rows: RowSample
    folds: NDArray[np.intp]
    labelled: int
    may_be_scored: NDArray[np.bool_]

    @classmethod
    def of(cls, samples: Sequence[RowSample], edges: NDArray[np.float64] | None) -> "_Dealt":
        ids, clicks, weights, *_ = zip(*samples, strict=True)
        rows = RowSample(np.hstack(ids), np.hstack(clicks), np.hstack(weights))
        folds, sizes = [part.folds(edges) for part in samples], [own.shape[1] for own in ids]
        may_be_scored = np.repeat([part.may_be_scored for part in samples], sizes)
        return cls(rows, np.concatenate(folds), sizes[0], may_be_scored)


def first_tallies(
    crosses: Sequence[Cross],
    schema: Schema,
    samples: Sequence[RowSample],
    edges: NDArray[np.float64] | None = None,
) -> State:
    """Count the labelled rows, which are the first sample, and any others."""
    sample, *unlabelled = samples
    labels = len(sample.weights)
    rates = _fold_rates(sample, sample.folds(edges))
    shape = (0, 3 if unlabelled else 2, labels)
    empty = _with_tallies({}, np.empty(0, np.int64), np.empty(shape, np.float32))
    chosen = {"crosses": torch.tensor(crosses), "slots": torch.from_numpy(hosts(crosses, schema))}
    chosen["rates"] = torch.from_numpy(rates[FOLDS]).float()
    state = _added(empty | chosen, samples, schema, edges)
    keys, tallies = _tallies_of(state)
    rows, of_cross = tallies[:, 0].astype(np.float64), keys // ID_LIMIT**2
    seen = rows + tallies[:, 2:].sum(1)
    sizes = (rows * np.log1p(seen) / 2).T / np.maximum(sample.weights.sum(1), 1)[:, None]
    centres = np.stack([np.bincount(of_cross, size, len(crosses)) for size in sizes], 1)
    return state | {
        "centres": torch.from_numpy(centres).float(),
        "fold_rates": torch.from_numpy(rates).float(),
    }


def added(
    state: State,
    schema: Schema,
    samples: Sequence[RowSample],
    edges: NDArray[np.float64] | None = None,
) -> State:
    """Add new rows to the tallies. Their clicks are measured against their own rate."""
    return _added(state, samples if state["tallies"].shape[1] > 2 else samples[:1], schema, edges)


def _added(
    state: State, samples: Sequence[RowSample], schema: Schema, edges: NDArray[np.float64] | None
) -> State:
    crosses, dealt, sample = crosses_of(state), _Dealt.of(samples, edges), samples[0]
    sizes = np.array(schema.sizes, np.float64)[schema.single_valued]
    is_absent = np.array([field.is_absent for field in schema.fields])[schema.single_valued]
    smallest_first = np.argsort([sizes[list({*cross})].prod() for cross in crosses], kind="stable")
    (old_keys, old_tallies), rates = _tallies_of(state), _fold_rates(sample, sample.folds(edges))
    of_cross, room, parts = old_keys // ID_LIMIT**2, MAX_TALLIES // len(sample.weights), []
    for done, number in enumerate(smallest_first.tolist()):
        old = old_keys[of_cross == number], old_tallies[of_cross == number]
        # An absent field would only repeat the tallies of the field that it is paired with.
        most = 0 if is_absent[list(crosses[number])].any() else room // (len(crosses) - done)
        parts.append(_counted(dealt, number, crosses[number], rates, old, most))
        room -= len(parts[-1][0])
    keys, by_fold = np.concatenate([keys for keys, _ in parts]), [sums for _, sums in parts]
    folds = np.concatenate([np.zeros((1, *by_fold[0].shape[1:]), np.float32), *by_fold])
    blocks = {} if edges is None else {"edges": torch.from_numpy(edges)}
    return _with_tallies(state, keys, folds[1:, FOLDS]) | {
        **blocks,
        "fold_tallies": torch.from_numpy(folds),
        "fold_rates": state["rates"].repeat(FOLDS + 1, 1),
        "counted": torch.tensor(sample.ids.shape[1]),
    }


def remapped(state: State, maps: Sequence[IdMap]) -> State:
    """Renumber the keys by the map of each field of one id. An evicted value loses its tallies."""
    keys, tallies = _tallies_of(state)
    of_cross, sides = keys // ID_LIMIT**2, np.stack([keys // ID_LIMIT % ID_LIMIT, keys % ID_LIMIT])
    fields = state["crosses"].numpy()[of_cross].T
    for field in np.unique(fields):
        sides[fields == field] = maps[field].new_ids(sides[fields == field])
    kept = (sides >= 0).all(0)
    return _with_tallies(state, packed(of_cross, *sides)[kept], tallies[kept])


def emptied(state: State) -> State:
    keys, tallies = _tallies_of(state)
    return _with_tallies(state, keys[:0], tallies[:0])


def _counted(
    dealt: _Dealt,
    number: int,
    cross: Cross,
    rates: NDArray[np.float64],
    old: tuple[Keys, Sums],
    most: int,
) -> tuple[Keys, Sums]:
    """Return a cross's `most` frequent keys, and their [keys, FOLDS + 1, sums, labels] tallies."""
    sample, folds, labelled, may_be_scored = dealt
    (old_keys, old_tallies), (new_keys, rows) = old, sample.keys(number, cross)
    keys, places = numbered(np.r_[old_keys, new_keys])
    sizes = np.bincount(places, np.r_[old_tallies[:, ::2].sum(1).max(1), np.ones(len(rows))])
    # Among equally rare keys the new ones stay, as they are the likelier to come again.
    kept = np.argsort(sizes, kind="stable")[max(0, len(keys) - most) :]
    renumbered = np.full(len(keys), len(kept))
    renumbered[kept] = np.arange(len(kept))
    old_places, places = np.split(renumbered[places], [len(old_keys)])
    tallies = np.zeros((len(kept) + 1, FOLDS + 1, *old_tallies.shape[1:]), np.float32)
    for label, rate in enumerate(rates.T):
        weights, clicks = (
            _outside_each_fold(places, folds[rows], values[label, rows], len(tallies))
            for values in (sample.weights, sample.clicks)
        )
        tallies[:, :, 0, label], tallies[:, :, 1, label] = weights, clicks - weights * rate
    if labelled < len(folds):
        are_few = np.bincount(places, may_be_scored[rows])[places] < _MANY_UNLABELLED
        others = ((rows >= labelled) & ~(may_be_scored[rows] & are_few)).astype(np.float64)
        tallies[:, :, 2] = _outside_each_fold(places, folds[rows], others, len(tallies))[..., None]
    tallies[old_places] += old_tallies[:, None]
    return keys[kept], tallies[:-1]


def _outside_each_fold(
    places: NDArray[np.intp], folds: NDArray[np.intp], values: NDArray[np.float64], size: int
) -> NDArray[np.float64]:
    """Return each place's [FOLDS + 1] sums of the values: without each fold, and then of all."""
    cells = places * (FOLDS + 1) + folds
    inside = np.bincount(cells, values, size * (FOLDS + 1)).reshape(size, -1)
    outside: NDArray[np.float64] = inside.sum(1, keepdims=True) - inside
    return outside


def _fold_rates(sample: RowSample, folds: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return the [FOLDS + 1, labels] click rates without each fold, and then of all rows."""
    clicks, weights = (
        np.stack([_outside_each_fold(0 * folds, folds, of_label, 1)[0] for of_label in values], 1)
        for values in (sample.clicks, sample.weights)
    )
    return rate_of(clicks, weights)


def crosses_of(state: State) -> list[Cross]:
    return [(left, right) for left, right in state["crosses"].tolist()]


def _tallies_of(state: State) -> tuple[Keys, Sums]:
    return state["index.keys"].numpy()[1:], state["tallies"].numpy()[1:]


def _with_tallies(state: State, keys: Keys, tallies: Sums) -> State:
    index = {f"index.{name}": tensor for name, tensor in index_of(keys).items()}
    unseen = np.zeros((1, *tallies.shape[1:]), np.float32)
    return state | index | {"tallies": torch.from_numpy(np.concatenate([unseen, tallies]))}
