"""The values that have ids, and that training must still embed as out of vocabulary.

A late value is in a vocabulary only because of the held-out rows that a refit will learn. The model
that is measured must meet it as it would tomorrow's new values, so only the refit sees its id. A
rare value occurs once, so an embedding of its own would only memorise that row's label.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prectr.modules.fields.base import Field
from prectr.modules.fields.counts import Counts, StoredCounts, spans, summary_of
from prectr.modules.schema import FIRST_VALUE, UNKNOWN, Schema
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

    def with_rare(self, schema: Schema) -> "LateValues":
        """Add the values that occur once, of the fields that have ids for those."""
        bits = dict(self.bits)
        for number, field in enumerate(schema.fields):
            if field.has_rare:
                blocks = (np.packbits(field.counts[span] == 1) for span in spans(0, field.size))
                rare = np.concatenate(list(blocks))
                rare[0] &= 0xFF >> FIRST_VALUE
                bits[number] = rare | bits.get(number, 0)
        return LateValues(bits)

    def hidden(self, rows: pa.RecordBatch, schema: Schema, marks: bool = False) -> pa.RecordBatch:
        """Give these values the out-of-vocabulary id, or negate those that `marks` let count."""
        for field, owner in enumerate(schema.owners):
            if owner in self.bits:
                column, is_jagged = rows.column(field), schema.fields[field].is_jagged
                ids = (column.values if is_jagged else column).to_numpy()
                other = -ids if marks and schema.fields[field].has_rare else UNKNOWN
                known = pa.array(np.where(self.among(owner, ids), other, ids))
                column = (
                    pa.LargeListArray.from_arrays(column.offsets, known) if is_jagged else known
                )
                rows = rows.set_column(field, rows.schema.field(field), column)
        return rows

    def uncounted(self, schema: Schema) -> Schema:
        """Return the schema with a count of 0 for each late value, so that none is drawn."""

        def counts(field: Field, owner: int) -> Counts:
            whole = field.counts
            early = _EarlyCounts(whole, self, owner, field.has_rare and summary_of(whole).once)
            return early if isinstance(whole, StoredCounts) else early[:].astype(whole.dtype)

        fields = (
            replace(field, counts=counts(field, owner)) if owner in self.bits else field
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
    rare: int
    """So many more rows count as out of vocabulary."""

    def __len__(self) -> int:
        return len(self.whole)

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        counts = np.array(self.whole[start:stop], np.int64)
        for span in spans(start, stop):
            ids = np.arange(span.start, span.stop)
            counts[ids[self.late.among(self.owner, ids)] - start] = 0
        if start <= UNKNOWN < stop:
            counts[UNKNOWN - start] += self.rare
        return counts
