"""From the ranges that rows point at to their counts, and to the events that the encoder reads."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.modules.fields.events import CountsField
from prectr.modules.schema import UNKNOWN, Schema
from prectr.pipeline.data.events.counts import Places, Ranges, counts_of

TIME, EVENTS = "time", "events"
EVENTS_AT_ONCE = 1 << 20

Source = Callable[[Places], pa.RecordBatch]
"""Returns the encoded events at these places, which ascend."""


def key_name(field: int) -> str:
    return f"key{field}"


def outcome_name(field: int) -> str:
    return f"outcome{field}"


class Pointers(NamedTuple):
    """Each row's history: so many events before a place, of which the newest is `waits` old."""

    stops: Places
    counts: Places
    waits: NDArray[np.float32]


class Merged(NamedTuple):
    """The events of some ranges in turn, where a range leaves out what the one before it has."""

    added: Places
    """The number of events that each range brings."""
    ends: Places
    """Where each range ends among the events."""
    is_first: NDArray[np.bool_]
    """Whether a range shares nothing with the one before it."""

    @classmethod
    def of(cls, stops: Places, counts: Places) -> "Merged":
        starts, added = stops - counts, counts.astype(np.int64)
        goes_on = np.zeros(len(stops), np.bool_)
        goes_on[1:] = (starts[1:] >= starts[:-1]) & (starts[1:] < stops[:-1])
        goes_on[1:] &= stops[1:] >= stops[:-1]
        added[goes_on] = np.diff(stops)[goes_on[1:]]
        return cls(added, added.cumsum(), ~goes_on)

    def places(self, stops: Places) -> Places:
        """Return where each event came from."""
        return np.asarray(np.arange(self.ends[-1]) + (stops - self.ends).repeat(self.added))


def with_histories(
    schema: Schema,
    source: Source,
    pointers: Pointers,
    keys: Mapping[int, NDArray[np.int32]],
    dense: NDArray[np.float32],
) -> pa.LargeListViewArray:
    """Fill in the counts among the rows' floats, and return the events that the encoder reads.

    `keys` has the rows' own, by the list's field. The result's lists overlap, and hold each
    event's time and ids. An empty history is the first event, which has missing values.
    """
    stops, counts, _ = pointers
    length = max(field.length for field in schema.events.values())
    order = np.flatnonzero(counts)
    order = order[np.lexsort((-counts[order], stops[order]))]
    names = [TIME, *map(key_name, schema.events)]
    parts = [pa.record_batch([[0.0], *[np.zeros(1, np.int32)] * len(names[1:])], names=names)]
    sizes, ends, done = counts.clip(1, length), np.ones(len(stops), np.int64), 1
    needed = Merged.of(stops[order], counts[order]).ends // EVENTS_AT_ONCE
    for low, high in pairwise([0, *(np.flatnonzero(np.diff(needed)) + 1), len(order)]):
        if not len(rows := order[low:high]):
            continue
        merged = Merged.of(stops[rows], counts[rows])
        events, waits = source(merged.places(stops[rows])), pointers.waits[rows]
        ranges = Ranges(events[TIME].to_numpy(), merged.ends - counts[rows], merged.ends, waits)
        own = {number: of_rows[rows] for number, of_rows in keys.items()}
        for field, span in zip(schema.fields, schema.dense_spans, strict=True):
            if isinstance(field, CountsField):
                dense[rows, span] = _counts(field, ranges, events, own)
        read = Merged.of(merged.ends, sizes[rows])
        parts.append(events.select(names).take(read.places(merged.ends)))
        ends[rows], done = read.ends + done, done + len(parts[-1])
    times, *lists = (column.to_numpy() for column in pa.concat_batches(parts).columns)
    ids = (np.where(of_list < 0, np.int32(UNKNOWN), of_list) for of_list in lists)
    return as_views(ends - sizes, sizes, [times, *ids], names)


def as_views(
    starts: Places, sizes: Places, columns: Sequence[NDArray[np.generic]], names: Sequence[str]
) -> pa.LargeListViewArray:
    events = pa.StructArray.from_arrays(list(map(pa.array, columns)), names=names)
    return pa.LargeListViewArray.from_arrays(starts, sizes, events)


def _counts(
    field: CountsField, ranges: Ranges, events: pa.RecordBatch, own: Mapping[int, NDArray[np.int32]]
) -> NDArray[np.float32]:
    listed, outcome = field.listed, field.outcome
    outcomes = None if outcome is None else events[outcome_name(outcome)].to_numpy()
    keys = None if listed is None else (events[key_name(listed)].to_numpy(), own[listed])
    return counts_of(ranges, field.unit, outcomes, keys)


def row_keys(
    schema: Schema, hashes: Mapping[int, NDArray[np.int32]], ids: Mapping[int, NDArray[np.int32]]
) -> dict[int, NDArray[np.int32]]:
    """Join the hashes of the rows' unknown values with the `ids` of each field."""
    targets = {n: field.target for n, field in schema.events.items() if field.target is not None}
    return {n: np.where(hashes[n] < 0, hashes[n], ids[target]) for n, target in targets.items()}
