"""Each user's newest events as text, which a run hands on to its update. No export has them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prectr.pipeline.data.events.log import EventLog
from prectr.pipeline.data.history.windows import SORTED_BATCH_ROWS
from prectr.pipeline.data.prepare.carryover import EVENTS_FILE
from prectr.pipeline.data.values.text import LIST_MARK
from prectr.pipeline.io import storage
from prectr.pipeline.io.versioned_parquet import opened, stamps

VERSION = 1


def write_carried(log: EventLog, folder: str) -> None:
    """Keep the events that are among their user's last. Those of rows' own lists have no user."""
    *values, moments, users = log.windows.values
    names = ["user", "moment", *(f"v{number}" for number in range(len(values)))]
    schema = pa.schema(dict.fromkeys(names, pa.string()), stamps(VERSION))
    total, step = log.windows.events, 8 * SORTED_BATCH_ROWS
    with (
        storage.writing(storage.join(folder, EVENTS_FILE)) as draft,
        pq.ParquetWriter(
            draft, schema, compression="zstd", write_statistics=False, write_page_checksum=True
        ) as writer,
    ):
        for start in range(0, total, step):
            places = np.arange(start, min(start + step, total))
            own, later = users.take(places), users.take(np.minimum(places + log.last, total - 1))
            is_recent = np.asarray(pc.not_equal(own, later)) | (places + log.last >= total)
            kept = places[is_recent & ~np.asarray(pc.starts_with(own, LIST_MARK))]
            columns = [column.take(kept) for column in (users, moments, *values)]
            writer.write_batch(pa.record_batch(columns, schema=schema))


def read_carried(folder: str) -> Iterator[pa.RecordBatch]:
    fault = "is damaged, so an update would lack its users' earlier events."
    with opened(storage.join(folder, EVENTS_FILE), VERSION, fault) as file:
        yield from file.iter_batches(SORTED_BATCH_ROWS, use_threads=False)
