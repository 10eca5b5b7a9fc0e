"""Choosing where each cross's tallies are kept, and which pairs of values get any.

Every rank holds the keys of small fields and of pairs, whose number is bounded. A large field has
a row for each id, in a table that the ranks share out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prectr.modules.schema import UNKNOWN, Schema
from prectr.modules.side_inputs.key_index import State
from prectr.modules.side_inputs.tally_table import ID_LIMIT, packed
from prectr.pipeline.training.side_inputs.crosses import Cross
from prectr.pipeline.training.side_inputs.sample import RowSample, numbered

MAX_TALLIES = 1 << 20
"""Past this many keys times labels, the largest pairs lose their rarest keys."""
SMALL_FIELDS_SHARE = 1 / 4
"""The smallest fields are keyed while their ids take no more than this share of those keys."""

Keys = NDArray[np.int64]


class Places(NamedTuple):
    keys: list[Keys]
    """Each cross's keys, of which a large field has none."""
    layout: NDArray[np.int64]
    """That of `ValueTallies`."""
    counted: list[int]
    """The crosses that get tallies."""


def crosses_of(state: State) -> list[Cross]:
    return [(left, right) for left, right in state["crosses"].tolist()]


def keyed_tallies(state: State) -> tuple[Keys, NDArray[np.float32]]:
    return state["index.keys"].numpy()[1:], state["tallies"].numpy()[1:]


def layout_for(crosses: Sequence[Cross], large: Sequence[int], schema: Schema) -> NDArray[np.int64]:
    """Return the layout of `ValueTallies` for the crosses with these numbers."""
    fields = np.array([crosses[number][0] for number in large], np.int64)
    sizes = np.array(schema.sizes, np.int64)[schema.single_valued][fields]
    return np.stack([np.array(large, np.int64), fields, sizes.cumsum() - sizes, sizes])


def choose_places(state: State, schema: Schema, samples: Sequence[RowSample]) -> Places:
    """Choose by what the state has counted, and by samples of the rows that it will count."""
    crosses, (old_keys, old_tallies) = crosses_of(state), keyed_tallies(state)
    fields = [schema.fields[field] for field in schema.single_valued]
    sizes = [float(np.prod([fields[f].size for f in {*cross}], dtype=float)) for cross in crosses]
    # An absent field would only repeat the tallies of the field that it is paired with.
    counted = [n for n, cross in enumerate(crosses) if not any(fields[f].is_absent for f in cross)]
    smallest_first = sorted(counted, key=sizes.__getitem__)
    pairs = [number for number in smallest_first if crosses[number][0] != crosses[number][1]]
    large = state["values.layout"][0].tolist() if "values.layout" in state else []
    room = most = MAX_TALLIES // old_tallies.shape[2]
    keys = [np.empty(0, np.int64)] * len(crosses)
    for number in (n for n in smallest_first if n not in (*pairs, *large)):
        if most - room + sizes[number] > most * SMALL_FIELDS_SHARE:
            large.append(number)
        else:
            ids = np.delete(np.arange(int(sizes[number])), UNKNOWN)
            keys[number], room = packed(number, ids, ids), room - len(ids)
    for done, number in enumerate(pairs):
        is_old = old_keys // ID_LIMIT**2 == number
        new = np.concatenate([sample.keys(number, crosses[number])[0] for sample in samples])
        distinct, places = numbered(np.r_[old_keys[is_old], new])
        rows = np.bincount(places, np.r_[old_tallies[is_old, ::2].sum(1).max(1), np.ones(len(new))])
        # Among equally rare keys the new ones stay, as they are the likelier to come again.
        dropped = max(0, len(distinct) - room // (len(pairs) - done))
        keys[number] = distinct[np.argsort(rows, kind="stable")[dropped:]]
        room -= len(keys[number])
    return Places(keys, layout_for(crosses, large, schema), counted)
