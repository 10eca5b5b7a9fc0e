"""What an update must know of earlier data beyond the vocabulary. Scoring does not need it.

A value's age is the number of updates since training rows last held it. For each table, the file
lists the values that are still too rare to join, with their counts and ages. It also lists the
vocabulary's values whose age is above 0, with a count of 0, since the vocabulary has their counts.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from prectr.pipeline.errors import Damaged
from prectr.pipeline.io import storage
from prectr.pipeline.io.versioned_parquet import opened, stamps

FILE = "encoder/carryover.parquet"
EVENTS_FILE = "encoder/events.parquet"
"""A run with `--by` also carries its users' newest events, which `events/carried.py` writes."""
VERSION = 1
CARRIED = pa.schema({"value": pa.large_string(), "count": pa.int64(), "age": pa.int32()})
_STORED = CARRIED.insert(0, pa.field("field", pa.int32()))
_FAULT = (
    "is damaged, or belongs to other data. Without that file, an update starts the counts of rare"
    " values again."
)


@dataclass(frozen=True)
class Carryover:
    """The file of one run or prepared folder, which may have none."""

    folder: str

    @property
    def _path(self) -> str:
        return storage.join(self.folder, FILE)

    @property
    def has_events(self) -> bool:
        return storage.exists(storage.join(self.folder, EVENTS_FILE))

    def digest(self, name: str = FILE) -> str | None:
        path = storage.join(self.folder, name)
        return storage.digest(path) if storage.exists(path) else None

    def read(self, field: int, fingerprint: str) -> Iterator[pa.RecordBatch]:
        """Yield the rows of one field's table, which must belong to this vocabulary."""
        if not storage.exists(self._path):
            return
        with opened(self._path, VERSION, _FAULT) as file:
            if file.schema_arrow.metadata[b"fingerprint"] != fingerprint.encode():
                raise Damaged(f"{self._path} {_FAULT}")
            for number in range(file.num_row_groups):
                if file.metadata.row_group(number).column(0).statistics.min == field:
                    rows = file.read_row_group(number, CARRIED.names, use_threads=False)
                    yield from rows.to_batches()

    def write(self, batches: Iterable[tuple[int, pa.RecordBatch]], fingerprint: str) -> None:
        """Write batches with their fields' numbers. A row group holds one field's rows."""
        with (
            storage.writing(self._path) as draft,
            pq.ParquetWriter(
                draft,
                _STORED.with_metadata(stamps(VERSION, fingerprint=fingerprint)),
                compression="zstd",
                use_dictionary=["field", "count", "age"],
                write_statistics=["field"],
                write_page_checksum=True,
            ) as writer,
        ):
            for field, batch in batches:
                if len(batch):
                    fields = pa.repeat(pa.scalar(field, pa.int32()), len(batch))
                    writer.write_batch(pa.record_batch([fields, *batch.columns], schema=_STORED))

    def copy_to(self, folder: str) -> None:
        for name in (FILE, EVENTS_FILE):
            source, target = (storage.join(parent, name) for parent in (self.folder, folder))
            if storage.exists(source):
                storage.copy(source, target)
            else:
                storage.remove(target)
