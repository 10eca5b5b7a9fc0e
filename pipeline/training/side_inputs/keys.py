"""Choosing where each cross's tallies are kept, and which pairs of values get any.

Every rank holds the keys of small fields and of pairs, whose number is bounded. A large field has
a row for each id, in a table that the ranks share out.
"""

import math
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


def layout_for(state: State, schema: Schema) -> NDArray[np.int64]:
    """Return the layout of `ValueTallies`. A field that was large stays so, in the same order."""
    sizes = np.array(schema.sizes, np.int64)[schema.single_valued]
    singles = {n: left for n, (left, right) in enumerate(crosses_of(state)) if left == right}
    large = state["values.layout"][0].tolist() if "values.layout" in state else []
    others = sorted((n for n in singles if n not in large), key=lambda n: sizes[singles[n]])
    room = MAX_TALLIES // state["tallies"].shape[2] * SMALL_FIELDS_SHARE
    large += others[int((sizes[[singles[n] for n in others]].cumsum() <= room).sum()) :]
    fields = np.array([singles[number] for number in large], np.int64)
    rows = sizes[fields]
    return np.stack([np.array(large, np.int64), fields, rows.cumsum() - rows, rows])


def choose_places(state: State, schema: Schema, samples: Sequence[RowSample]) -> Places:
    """Choose by what the state has counted, and by samples of the rows that it will count."""
    crosses, (old_keys, old_tallies) = crosses_of(state), keyed_tallies(state)
    fields, layout = [schema.fields[n] for n in schema.single_valued], layout_for(state, schema)
    # An absent field would only repeat the tallies of the field that it is paired with.
    counted = [n for n, cross in enumerate(crosses) if not any(fields[f].is_absent for f in cross)]
    keys, pairs = [np.empty(0, np.int64)] * len(crosses), []
    for number in counted:
        left, right = crosses[number]
        if left != right:
            pairs.append(number)
        elif number not in layout[0]:
            ids = np.delete(np.arange(fields[left].size), UNKNOWN)
            keys[number] = packed(number, ids, ids)
    pairs.sort(key=lambda number: math.prod(fields[field].size for field in crosses[number]))
    room = MAX_TALLIES // old_tallies.shape[2] - sum(map(len, keys))
    for done, number in enumerate(pairs):
        is_old = old_keys // ID_LIMIT**2 == number
        new = np.concatenate([sample.keys(number, crosses[number])[0] for sample in samples])
        distinct, places = numbered(np.r_[old_keys[is_old], new])
        rows = np.bincount(places, np.r_[old_tallies[is_old, ::2].sum(1).max(1), np.ones(len(new))])
        # Among equally rare keys the new ones stay, as they are the likelier to come again.
        dropped = max(0, len(distinct) - room // (len(pairs) - done))
        keys[number] = distinct[np.argsort(rows, kind="stable")[dropped:]]
        room -= len(keys[number])
    return Places(keys, layout, counted)
