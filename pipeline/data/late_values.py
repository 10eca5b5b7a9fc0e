"""The values that are in a vocabulary only because of the held-out rows that a refit will learn.

The model that is measured must meet them as it would tomorrow's new values. So it reads them as
out of vocabulary, and only the refit sees their ids.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prectr.modules.fields.counts import Counts, StoredCounts, spans
from prectr.modules.schema import UNKNOWN, Schema
from prectr.pipeline.io import storage
from prectr.pipeline.io.versioned_parquet import opened, stamps

FILE = "late-values.parquet"
VERSION = 1

Bits = NDArray[np.uint8]


@dataclass(frozen=True)
class LateValues:
    bits: Mapping[int, Bits]
    """A packed bit for each id of a table, by the number of the field that owns it."""

    def among(self, owner: int, ids: NDArray[np.integer]) -> NDArray[np.bool_]:
        if owner not in self.bits:
            return np.zeros(len(ids), np.bool_)
        return np.asarray(self.bits[owner][ids >> 3] >> (7 - (ids & 7)) & 1, np.bool_)

    def hidden(self, rows: pa.RecordBatch, schema: Schema) -> pa.RecordBatch:
        """Give the late values in stored rows the out-of-vocabulary id."""
        for field, owner in enumerate(schema.owners):
            if owner in self.bits:
                column, is_jagged = rows.column(field), schema.fields[field].is_jagged
                ids = (column.values if is_jagged else column).to_numpy()
                known = pa.array(np.where(self.among(owner, ids), UNKNOWN, ids))
                column = (
                    pa.LargeListArray.from_arrays(column.offsets, known) if is_jagged else known
                )
                rows = rows.set_column(field, rows.schema.field(field), column)
        return rows

    def uncounted(self, schema: Schema) -> Schema:
        """Return the schema with a count of 0 for each late value, so that none is drawn."""

        def counts(whole: Counts, owner: int) -> Counts:
            early = _EarlyCounts(whole, self, owner)
            return early if isinstance(whole, StoredCounts) else early[:].astype(whole.dtype)

        fields = (
            replace(field, counts=counts(field.counts, owner)) if owner in self.bits else field
            for field, owner in zip(schema.fields, schema.owners, strict=True)
        )
        return replace(schema, fields=tuple(fields))

    def save(self, folder: str) -> None:
        bits = pa.array((own.tobytes() for own in self.bits.values()), pa.large_binary())
        columns = {"field": pa.array(self.bits, pa.int32()), "bits": bits}
        with storage.writing(storage.join(folder, FILE)) as draft:
            table = pa.table(columns, metadata=stamps(VERSION))
            pq.write_table(table, draft, write_statistics=False, write_page_checksum=True)

    @classmethod
    def load(cls, folder: str) -> "LateValues":
        path = storage.join(folder, FILE)
        with opened(path, VERSION, "is damaged. Prepare the data again.") as file:
            rows = file.read().to_pylist()
            return cls({row["field"]: np.frombuffer(row["bits"], np.uint8) for row in rows})


@dataclass(frozen=True, eq=False)
class _EarlyCounts(StoredCounts):
    whole: Counts
    late: LateValues
    owner: int

    def __len__(self) -> int:
        return len(self.whole)

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        counts = np.array(self.whole[start:stop], np.int64)
        for span in spans(start, stop):
            ids = np.arange(span.start, span.stop)
            counts[ids[self.late.among(self.owner, ids)] - start] = 0
        return counts
