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
from prectr.pipeline.data.sql import Database, parquet_rows
from prectr.pipeline.io import storage

SORTED_BATCH_ROWS = 1 << 16
LIST_BYTES = 1 << 25
"""The lists that are built at once take about this much memory."""

_BOUNDS = pa.schema(dict.fromkeys(("row", "start", "stop"), pa.int64()))


class Windows:
    """The histories of all rows, which are numbered through all files.

    `events` is SQL for the columns `row`, `user`, `coarse` and `fine`, which together give the
    order, and then those whose histories are wanted. Rows that tie are in the order of `row`.
    """

    def __init__(self, database: Database, folder: str, events: str, last: int) -> None:
        query = f'FROM ({events}) ORDER BY "user", coarse, fine, "row"'
        batches = database.sql(query).to_arrow_reader(SORTED_BATCH_ROWS)
        kinds = batches.schema.types[4:]
        self._values = [DiskArray(f"{folder}/values-{i}", kind) for i, kind in enumerate(kinds)]
        users, moments = _Runs(), _Runs()
        path = f"{folder}/bounds.parquet"
        with storage.naming(path), pq.ParquetWriter(path, _BOUNDS, use_dictionary=False) as file:
            for batch in batches:
                row, user, coarse, fine, *values = batch.columns
                stops = moments.starts([user, coarse, fine])
                starts = np.maximum(users.starts([user]), stops - last)
                starts = np.where(user.is_null().to_numpy(False), stops, starts)
                file.write_batch(pa.record_batch([row, starts, stops], schema=_BOUNDS))
                for stored, column in zip(self._values, values, strict=True):
                    stored.append(column)
        self._starts = DiskArray(f"{folder}/starts", pa.int64())
        self._stops = DiskArray(f"{folder}/stops", pa.int64())
        query = f"FROM {parquet_rows(path)} ORDER BY 1"
        for batch in database.sql(query).to_arrow_reader(SORTED_BATCH_ROWS):
            self._starts.append(batch["start"])
            self._stops.append(batch["stop"])

    def lists(self, rows: range) -> Iterator[list[pa.ListArray]]:
        """Yield the rows' histories, for as many rows at a time as fit in `LIST_BYTES`."""
        numbers = pa.array(np.arange(rows.start, rows.stop))
        starts, stops = self._starts.take(numbers), self._stops.take(numbers)
        sizes = 8 * pc.subtract(stops, starts).to_numpy()
        for values in self._values:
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
            for values in self._values
        ]


class _Runs:
    """Follows the runs of equal keys through the batches of a sorted table."""

    def __init__(self) -> None:
        self._last_keys: Sequence[pa.Array] = ()
        self._start = self._rows = 0

    def starts(self, keys: Sequence[pa.Array]) -> np.ndarray:
        """Return, for each row of the next batch, the position of its run's first row."""
        count = len(keys[0])
        is_first = np.zeros(count, bool)
        for key, before in zip(keys, self._last_keys or [key[:1] for key in keys], strict=True):
            previous = pa.concat_arrays([before, key[:-1]])
            is_first |= pc.not_equal(key, previous).fill_null(False).to_numpy(False)
        positions = np.where(is_first, np.arange(count) + self._rows, self._start)
        starts: np.ndarray = np.maximum.accumulate(positions)
        self._last_keys = [key[-1:] for key in keys]
        self._start, self._rows = int(starts[-1]), self._rows + count
        return starts
