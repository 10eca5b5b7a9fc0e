"""Each row's history is a window of the log, once that is sorted by user and then by order.

So only a window's bounds are sorted back into the order of the rows, and never the lists. No step
holds a whole user or a whole tie in memory, and none takes longer for a long one.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prectr.pipeline.data.history.disk_array import DiskArray
from prectr.pipeline.data.history.staging import CARRIED, EVENT, LISTED
from prectr.pipeline.data.sql import Database, folder_of, parquet_rows
from prectr.pipeline.data.values.arrays import TEXT
from prectr.pipeline.data.values.text import LIST_MARK
from prectr.pipeline.io import storage

SORTED_BATCH_ROWS = 1 << 16
LIST_BYTES = 1 << 25
"""The lists that are built at once take about this much memory."""

_IS_NEW = f"kind & {CARRIED} = 0"
"""Carried events come first, and are the only ones that sorting may leave out."""
_BOUNDS = pa.schema(dict.fromkeys(("row", "start", "stop"), pa.int64()))


class Windows:
    """The histories of all staged rows, by their numbers.

    `events` is SQL for the columns `row`, `kind`, `user`, `coarse` and `fine`, of which the last
    two give the order. `values` is that of the columns whose histories are wanted. Events that tie
    are in the order of `row`, and the users in one that the `seed` shuffles.
    """

    def __init__(
        self, database: Database, events: str, values: Sequence[str], last: int, seed: int
    ) -> None:
        folder = folder_of(database)
        listed = ", ".join(f"{value} AS value{number}" for number, value in enumerate(values))
        # An anonymous row is a user by itself. A row that brought its events comes after them all.
        query = (
            f'SELECT "row", kind & {EVENT} > 0 AND "user" IS NOT NULL,'
            f""" coalesce("user", '{LIST_MARK}' || "row") AS who, coarse, fine,"""
            f" kind & {LISTED} AS after, {listed} FROM {events}"
            f' ORDER BY hash(who || {seed}), who, coarse, fine, after, "row"'
        )
        batches = database.sql(query).to_arrow_reader(SORTED_BATCH_ROWS)
        kinds = batches.schema.types[6:]
        self.values = [DiskArray(f"{folder}/values-{i}", kind) for i, kind in enumerate(kinds)]
        """The sorted events, of which there are `events`."""
        self.events, users, moments = 0, _Runs(), _Runs()
        self._path = path = f"{folder}/bounds.parquet"
        with storage.naming(path), pq.ParquetWriter(path, _BOUNDS, use_dictionary=False) as file:
            for batch in batches:
                row, is_event, user, *order = batch.columns[:6]
                ends = self.events + np.cumsum(is_event.to_numpy(False))
                before, self.events = ends - is_event.to_numpy(False), int(ends[-1])
                stops = moments.starts([user, *order], before)
                starts = np.maximum(users.starts([user], before), stops - last)
                file.write_batch(pa.record_batch([row, starts, stops], schema=_BOUNDS))
                for stored, column in zip(self.values, batch.columns[6:], strict=True):
                    stored.append(column.filter(is_event))
        self._starts = DiskArray(f"{folder}/starts", pa.int64())
        self._stops = DiskArray(f"{folder}/stops", pa.int64())
        self._moments = DiskArray(f"{folder}/moments", TEXT)
        (self._first,) = database.sql(f'SELECT min("row") FROM events WHERE {_IS_NEW}').fetchall()[
            0
        ]
        query = f'FROM {parquet_rows(path)} WHERE "row" >= {self._first} ORDER BY 1'
        for batch in database.sql(query).to_arrow_reader(SORTED_BATCH_ROWS):
            self._starts.append(batch["start"])
            self._stops.append(batch["stop"])
        query = f"SELECT moment FROM events WHERE {_IS_NEW}"
        for batch in database.sql(query).to_arrow_reader(SORTED_BATCH_ROWS):
            self._moments.append(batch["moment"])

    def bounds(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, pa.Array]:
        """Return where these rows' histories start and stop, and the text of their own moments."""
        places = pa.array(rows - self._first)
        starts, stops = (ends.take(places).to_numpy() for ends in (self._starts, self._stops))
        return starts, stops, self._moments.take(places)

    def sorted_rows(self) -> Iterator[np.ndarray]:
        """Yield the numbers of all that was staged, by user and then by order."""
        with pq.ParquetFile(self._path) as file:
            for batch in file.iter_batches(SORTED_BATCH_ROWS, columns=["row"], use_threads=False):
                yield batch["row"].to_numpy()

    def lists(self, rows: range) -> Iterator[list[pa.ListArray]]:
        """Yield the rows' histories, for as many rows at a time as fit in `LIST_BYTES`."""
        numbers = pa.array(np.arange(rows.start, rows.stop) - self._first)
        starts, stops = self._starts.take(numbers), self._stops.take(numbers)
        sizes = 8 * pc.subtract(stops, starts).to_numpy()
        for values in self.values:
            sizes += values.bytes_between(starts, stops).to_numpy()
        cuts = np.flatnonzero(np.diff(sizes.cumsum() // LIST_BYTES)) + 1
        for first, end in pairwise([0, *cuts.tolist(), len(rows)]):
            yield self._gathered(starts[first:end].to_numpy(), stops[first:end].to_numpy())

    def _gathered(self, starts: np.ndarray, stops: np.ndarray) -> list[pa.ListArray]:
        offsets = np.concatenate([[0], (stops - starts).cumsum()])
        positions = np.repeat(starts - offsets[:-1], stops - starts)
        positions += np.arange(len(positions))
        return [
            pa.ListArray.from_arrays(offsets.astype(np.int32), values.take(pa.array(positions)))
            for values in self.values
        ]


class _Runs:
    """Follows the runs of equal keys through the batches of a sorted table."""

    def __init__(self) -> None:
        self._last_keys: Sequence[pa.Array] = ()
        self._start = 0

    def starts(self, keys: Sequence[pa.Array], positions: np.ndarray) -> np.ndarray:
        """Return, for each row of the next batch, the position of its run's first row."""
        count = len(keys[0])
        is_first = np.zeros(count, bool)
        for key, before in zip(keys, self._last_keys or [key[:1] for key in keys], strict=True):
            previous = pa.concat_arrays([before, key[:-1]])
            is_first |= pc.not_equal(key, previous).fill_null(False).to_numpy(False)
        starts: np.ndarray = np.maximum.accumulate(np.where(is_first, positions, self._start))
        self._last_keys = [key[-1:] for key in keys]
        self._start = int(starts[-1])
        return starts
