"""The cells of validation and test rows that metrics need, and that the rows' ids do not tell.

These are each category's out-of-vocabulary cells, and all cells of the columns that metrics group
or order the rows by. An empty cell is left out. A large log's further files lie in `FOLDER`.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.io import storage
from prectr.pipeline.io.versioned_parquet import opened, stamps

FILE, FOLDER = "held-out.parquet", "held-out"
VERSION = 1
_FAULT = "is damaged. Prepare the data again."
CELLS = pa.schema(
    {"column": pa.string(), "split": pa.string(), "number": pa.int64(), "text": pa.large_string()}
)
"""A row's `number` is its place in its split."""


@dataclass(frozen=True)
class HeldOut:
    """The files of one prepared folder, which may have none."""

    folder: str

    def _path(self, part: int = 0) -> str:
        return storage.join(self.folder, f"{FOLDER}/part-{part:05d}.parquet" if part else FILE)

    def write(
        self, tables: Iterable[pa.Table], whole: Sequence[str], part: int, parts: int
    ) -> None:
        """Write one part of the cells, among which are all those of the `whole` columns."""
        schema = CELLS.with_metadata(stamps(VERSION, whole=json.dumps(list(whole)), parts=parts))
        with (
            storage.writing(self._path(part)) as draft,
            pq.ParquetWriter(
                draft,
                schema,
                compression="zstd",
                use_dictionary=["column", "split", "text"],
                column_encoding={"number": "DELTA_BINARY_PACKED"},
                write_statistics=False,
            ) as writer,
        ):
            for table in tables:
                writer.write_table(table)

    def whole_column(self, name: str) -> str | None:
        """Return the column's name as it is stored, if all of its cells are kept."""
        whole: list[str] = json.loads(self._notes().get(b"whole", b"[]"))
        return next((kept for kept in whole if same_name(kept) == same_name(name)), None)

    def batches(self, column: str, split: str) -> Iterator[pa.RecordBatch]:
        """Yield the `number` and the `text` of one column's cells in one split."""
        for part in range(int(notes.get(b"parts", 1)) if (notes := self._notes()) else 0):
            with opened(self._path(part), VERSION, _FAULT) as file:
                for batch in file.iter_batches(use_threads=False):
                    is_own = pc.equal(batch["column"], column), pc.equal(batch["split"], split)
                    yield batch.select(["number", "text"]).filter(pc.and_(*is_own))

    def _notes(self) -> dict[bytes, bytes]:
        if not storage.exists(self._path()):
            return {}
        with opened(self._path(), VERSION, _FAULT) as file:
            return dict(file.schema_arrow.metadata)

    def texts(self, column: str, split: str, numbers: NDArray[np.int64]) -> pa.Array:
        """Return the cells of the rows with these numbers, with null for those that have none."""
        wanted = pa.array(numbers)
        found = pa.Table.from_batches(
            (part.filter(pc.is_in(part["number"], wanted)) for part in self.batches(column, split)),
            pa.schema(map(CELLS.field, ("number", "text"))),
        )
        return found["text"].take(pc.index_in(wanted, found["number"])).combine_chunks()
