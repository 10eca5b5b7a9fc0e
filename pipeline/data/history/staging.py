"""Every input is read once, into a copy of its rows and a table of its events."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prectr.pipeline.data.encoding.columns import VERSION, Column
from prectr.pipeline.data.encoding.tokens import spelt_all
from prectr.pipeline.data.readers.diagnosis import NoRows, reading
from prectr.pipeline.data.readers.files import RawFile
from prectr.pipeline.data.readers.lines import Text
from prectr.pipeline.data.sql import Database
from prectr.pipeline.data.values.text import LIST_MARK
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.io import storage

SUFFIX = "_history"
_PANDAS_INDEX = "__index_level_0__"
_COPY_ROWS = 1 << 16
_COPY_BYTES = 1 << 26
_CATEGORY = Column(name="", role="category", version=VERSION)


class Columns(NamedTuple):
    """These columns tell a row's user, its order, and the values that its history lists."""

    by: Sequence[str]
    order: str
    of: Sequence[str]

    @property
    def event_schema(self) -> pa.Schema:
        text = ["user", "moment", *(f"v{i}" for i in range(len(self.of)))]
        return pa.schema({"row": pa.int64()} | dict.fromkeys(text, pa.large_string()))

    def check(self, file: RawFile) -> None:
        for name in self.by:
            file.index(name, "--by column")
        file.index(self.order, "--order column")
        for name in self.of:
            if file.find(name + SUFFIX) is not None:
                raise UserError(
                    f"{file.path} already has a column {quoted(name + SUFFIX)}. Rename it, or leave"
                    f" {quoted(name)} out of --of."
                )


class StagedInput(NamedTuple):
    """A staged input is a file whose rows lie in the scratch folder, at `copy`."""

    path: str
    copy: str
    rows: range
    """These are the numbers of its rows among those of all files."""
    found: Mapping[str, tuple[str, str | None]]
    """For each column of `--of` that it has, these are its spelling and its SQL type, if any."""
    is_text: bool
    lists: frozenset[str]
    """These columns of text hold nothing but lists, as JSON may."""

    def batches(self) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(self.copy) as file:
            yield from pa.ipc.open_stream(file)

    def restored(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Give copied rows the types with which they are written."""
        if not self.is_text:
            return batch
        columns = [
            _split(cells.dictionary_decode()) if name in self.lists else cells.cast(pa.string())
            for name, cells in zip(batch.schema.names, batch.columns, strict=True)
        ]
        return pa.record_batch(columns, names=batch.schema.names)


def _split(text: pa.Array) -> pa.Array:
    """Turn the text of lists back into lists."""
    values = pc.utf8_slice_codeunits(text, 1).cast(pa.string())
    empty = pa.scalar([], pa.list_(pa.string()))
    return pc.if_else(pc.equal(values, ""), empty, pc.split_pattern(values, LIST_MARK))


def _typed_rows(database: Database, file: RawFile) -> Iterator[pa.RecordBatch]:
    """Yield the rows as Arrow reads them, since DuckDB would change some of their types."""
    local = storage.absolute(storage.local(file.path))
    # The reader has unpacked a Parquet file that was compressed as a whole.
    if os.path.exists(unpacked := Text(file.path, local, None).beside(database, "parquet")):
        local = unpacked
    try:
        # Spark's timestamps reach the year 9999, which nanoseconds do not.
        with pq.ParquetFile(
            local, buffer_size=1 << 16, pre_buffer=False, coerce_int96_timestamp_unit="us"
        ) as rows:
            groups = map(rows.metadata.row_group, range(rows.num_row_groups))
            row_bytes = max(group.total_byte_size // max(group.num_rows, 1) for group in groups)
            fitting = _COPY_BYTES // max(row_bytes, 8 * len(file.names))
            yield from rows.iter_batches(max(1, min(_COPY_ROWS, fitting)), use_threads=False)
    except pa.ArrowException as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"{file.path} cannot be copied: {cause}.") from error


class Staging:
    """Staging appends each file's events to `events`, and copies its rows to `folder`."""

    def __init__(
        self, database: Database, folder: str, columns: Columns, events: pq.ParquetWriter
    ) -> None:
        self._database, self._folder = database, folder
        self._columns, self._events = columns, events
        self._rows = 0

    def stage(self, file: RawFile) -> StagedInput:
        columns, first = self._columns, self._rows
        columns.check(file)
        spellings = {n: file.names[i] for n in columns.of if (i := file.find(n)) is not None}
        # SQL takes a duration for a bare count.
        kinds = {n: kind for n, kind in file.source.kinds.items() if n not in file.source.durations}
        found = {name: (spelt, kinds.get(spelt)) for name, spelt in spellings.items()}
        copy, lists, others = f"{self._folder}/rows-{first}", set(), set()
        is_text = not file.source.kinds
        batches = self._text_rows(file) if is_text else self._parquet_rows(file)
        with ExitStack() as stack:
            writer = None
            for batch in batches:
                if writer is None:
                    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
                    sink = stack.enter_context(pa.OSFile(copy, "wb"))
                    writer = stack.enter_context(
                        pa.ipc.new_stream(sink, batch.schema, options=options)
                    )
                writer.write_batch(batch)
                for name in batch.schema.names if is_text else ():
                    is_list = pc.starts_with(batch[name].dictionary, LIST_MARK)
                    lists.update([name] * bool(is_list.true_count))
                    others.update([name] * bool(is_list.false_count))
        if not (rows := range(first, self._rows)):
            raise NoRows(f"{file.path} has a header but no rows.")
        return StagedInput(file.path, copy, rows, found, is_text, frozenset(lists - others))

    def _parquet_rows(self, file: RawFile) -> Iterator[pa.RecordBatch]:
        """Add the events from the rows' text, and then yield the rows with their types."""
        wanted = (*self._columns.by, self._columns.order, *self._columns.of)
        names = list({file.names[i] for i in map(file.find, wanted) if i is not None})
        for cells in file.chunks(self._database, names):
            self._add_events(file, dict(zip(names, cells, strict=True)))
        with reading(file.path):
            yield from _typed_rows(self._database, file)

    def _text_rows(self, file: RawFile) -> Iterator[pa.RecordBatch]:
        """Yield the rows as text. Of columns without a name, only a data frame's index is kept."""
        names = list(filter(None, file.names))
        has_index = not file.names[0] and _PANDAS_INDEX not in names
        for cells in file.chunks(self._database, names, file.source.cells[:has_index]):
            columns = dict(zip(names, cells, strict=False))
            self._add_events(file, columns)
            index = {_PANDAS_INDEX: cells[-1].dictionary_encode()} if has_index else {}
            yield pa.record_batch(index | columns)

    def _add_events(self, file: RawFile, cells: Mapping[str, pa.DictionaryArray]) -> None:
        moments = cells[file.names[file.index(self._columns.order)]].dictionary_decode()

        def tokens(name: str) -> pa.Array:
            """Return the column's values as categories, in which 17, "17" and 17.0 are one."""
            if (index := file.find(name)) is None:
                return pa.nulls(len(moments), pa.large_string())
            column = cells[file.names[index]]
            text = spelt_all(_CATEGORY, column.dictionary)
            text = pc.replace_substring(pc.utf8_ltrim(text, LIST_MARK), LIST_MARK, "|")
            return text.take(column.indices)

        # No part holds the mark any more, so two users cannot be joined to one text.
        mark = pa.scalar(LIST_MARK, pa.large_string())
        user = pc.binary_join_element_wise(*map(tokens, self._columns.by), mark)
        rows = np.arange(self._rows, self._rows + len(moments))
        events = [rows, user, moments, *map(tokens, self._columns.of)]
        self._events.write_batch(pa.record_batch(events, schema=self._columns.event_schema))
        self._rows += len(moments)
