"""Giving rows that are to be scored their histories, from their own lists or from a log."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from prectr.pipeline.data.encoding.columns import BadCell
from prectr.pipeline.data.encoding.derived import TimesColumn, times_column
from prectr.pipeline.data.encoding.encoder import Encoder, bad_cell
from prectr.pipeline.data.encoding.ids import Bags, Ids
from prectr.pipeline.data.encoding.sequences import split_lists
from prectr.pipeline.data.events.counts import Places
from prectr.pipeline.data.events.encoding import (
    encoded_events,
    history_columns,
    own_keys,
    times_of,
)
from prectr.pipeline.data.events.histories import (
    Merged,
    Pointers,
    Source,
    row_keys,
    with_histories,
)
from prectr.pipeline.data.values.arrays import TEXT
from prectr.pipeline.data.values.cells import Cells, same_name
from prectr.pipeline.data.values.numbers import Numbers
from prectr.pipeline.errors import quoted

_ROUNDING = 1e-15
"""Two spellings of one time may differ by this share of it."""


class BadHistory(Exception):
    """A row's lists do not fit each other or the row. The message is a sentence."""

    def __init__(self, row: int, column: str, message: str) -> None:
        super().__init__(message)
        self.row, self.column = int(row), column


def read_columns(encoder: Encoder) -> list[int]:
    """Return the numbers of the columns whose cells `with_lists` reads."""
    items = (getattr(column, "item", column) for column in encoder.columns if column.is_derived)
    names = {same_name(item.name) for item in items}
    return [n for n, c in enumerate(encoder.columns) if c.is_derived or same_name(c.name) in names]


def with_history(
    encoder: Encoder, ids: Ids, cells: Sequence[Cells], source: Source, pointers: Pointers
) -> Ids:
    """Replace the placeholders among some rows' ids. A history that all share is given once."""
    schema, by_field = encoder.schema, dict(enumerate(ids.by_field(encoder.schema)))
    assert ids.dense is not None
    dense, keys = ids.dense.copy(), row_keys(schema, own_keys(encoder, cells, by_field), by_field)
    views = with_histories(schema, source, pointers, keys, dense)
    sizes = views.sizes.to_numpy()
    stops = views.offsets.to_numpy() + sizes
    if (stops == stops[0]).all() and (sizes == sizes[0]).all():
        stops, sizes = stops[:1], sizes[:1]
    places = Merged(sizes, sizes.cumsum(), sizes > 0).places(stops)
    times, *lists = (column.to_numpy() for column in views.values.flatten())
    of_events = dict(zip(schema.events, lists, strict=True))
    jagged = (number for number, field in enumerate(schema.fields) if field.is_jagged)
    bags = [
        Bags(of_events[number][places], sizes) if number in of_events else bag
        for number, bag in zip(jagged, ids.bags, strict=True)
    ]
    gaps = (times[stops - 1].repeat(sizes) - times[places]).clip(0).astype(np.float32)
    return Ids(ids.single, [*bags, Bags(gaps, sizes)], dense)


def with_lists(encoder: Encoder, ids: Ids, cells: Sequence[Cells], place: str) -> Ids:
    """Read the histories that rows carry, each distinct one once. One cell may stand for all."""
    if (clock := times_column(encoder.columns)) is None:
        return ids
    lists = {n: c for n, c in history_columns(encoder.columns).items() if not c.is_absent}
    by_name = {
        same_name(column.name): own for column, own in zip(encoder.columns, cells, strict=True)
    }
    names = list(dict.fromkeys([clock.name, *(column.name for column in lists.values())]))
    dictionaries = [_dictionary(by_name[same_name(name)]) for name in names]
    indices = np.array([np.broadcast_to(own.indices, ids.rows) for own in dictionaries])
    chosen, firsts, of_rows = np.unique(indices, axis=1, return_index=True, return_inverse=True)
    values, lengths = dict[str, pa.Array](), np.empty(0, np.int64)
    for name, own, picked in zip(names, dictionaries, chosen, strict=True):
        items, counts = split_lists(own.dictionary.take(picked))
        if values and len(odd := np.flatnonzero(counts != lengths)):
            raise BadHistory(
                firsts[odd[0]],
                name,
                f"columns {quoted(clock.name)} and {quoted(name)} form one history, but have"
                f" {lengths[odd[0]]:,} and {counts[odd[0]]:,} items. Give them equal lengths, with"
                " a null for a missing item.",
            )
        values[name], lengths = items, counts
    try:
        times = times_of(clock.item, values[clock.name])
        now = _own_times(clock, by_name[same_name(clock.item.name)], ids.rows)
        events = encoded_events(
            encoder, {n: values[c.name] for n, c in lists.items()}, times, place
        )
    except BadCell as error:
        raise bad_cell(place, clock.name, error) from None
    _check_order(clock, times, lengths, firsts)
    stops, counts = lengths.cumsum()[of_rows], lengths[of_rows]
    waits = np.where(counts > 0, now - np.r_[0, times][stops], 0)
    if len(bad := np.flatnonzero(~(waits >= -_ROUNDING * np.abs(now)) & (counts > 0))):
        raise BadHistory(
            bad[0],
            clock.item.name,
            f"column {quoted(clock.item.name)} must hold a time after those in"
            f" {quoted(clock.name)}, since a history holds only earlier events.",
        )
    pointers = Pointers(stops, counts.clip(max=clock.last), waits.clip(0).astype(np.float32))
    return with_history(encoder, ids, cells, events.take, pointers)


def _dictionary(cells: Cells) -> pa.DictionaryArray:
    if isinstance(cells, list):
        return pa.array(cells, TEXT).dictionary_encode(null_encoding="encode")
    return cells


def _own_times(clock: TimesColumn, cells: Cells, rows: int) -> Numbers:
    if isinstance(cells, list):
        return np.broadcast_to(np.array(list(map(clock.item.parse, cells)), np.float64), rows)
    return np.broadcast_to(times_of(clock.item, cells.dictionary)[cells.indices.to_numpy()], rows)


def _check_order(clock: TimesColumn, times: Numbers, lengths: Places, rows: Places) -> None:
    owners = rows.repeat(lengths)
    is_bad = np.isnan(times)
    is_bad[1:] |= (np.diff(times) < -_ROUNDING * np.abs(times[1:])) & (owners[1:] == owners[:-1])
    if is_bad.any():
        raise BadHistory(
            owners[is_bad].min(),
            clock.name,
            f"column {quoted(clock.name)} must list each event's {quoted(clock.item.name)}, written"
            " as in training, with the oldest first.",
        )
