"""Reading every input once, into a copy of its rows and a table of its events."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.sequences import SUFFIX
from prectr.pipeline.data.encoding.tokens import spelt_all
from prectr.pipeline.data.history.lists import missing_as_null, split_marked
from prectr.pipeline.data.readers.diagnosis import NoRows
from prectr.pipeline.data.readers.files import PANDAS_INDEX, RawFile, in_chunks
from prectr.pipeline.data.readers.parquet import ParquetFile
from prectr.pipeline.data.sql import Database
from prectr.pipeline.data.values.arrays import TEXT, as_mask, matching
from prectr.pipeline.data.values.text import LIST_MARK
from prectr.pipeline.errors import UserError, quoted

_CATEGORY = Column(name="", role="category")
_NOBODY = (
    r"(?i:#?n/a|<na>|\(?null\)?|none|nil|undefined|unknown|anonymous|guest)|NaN|nan|NaT|-|-1"
    r"|0{8}-?0{4}-?0{4}-?0{4}-?0{12}"
)
"""What logs hold in place of a user. The last is the advertising id of a device that opted out."""


class Columns(NamedTuple):
    """The columns that tell a row's user, its order, and the values that its history lists."""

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
    """A file whose rows lie in the scratch folder, at `copy`."""

    path: str
    copy: str
    rows: range
    """The numbers of its rows among those of all files."""
    found: Mapping[str, tuple[str, pa.DataType | None]]
    """The spelling and any type of each column of `--of` that it has."""
    constants: Mapping[str, str | None]
    order: str
    """Its spelling of the `--order` column."""
    is_text: bool
    lists: frozenset[str]
    """The columns of text that hold nothing but lists, as JSON may."""

    def batches(self) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(self.copy) as file:
            yield from pa.ipc.open_stream(file)

    def restored(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Give copied rows the types with which they are written."""
        if not self.is_text:
            return batch
        columns = [
            (split_marked if name in self.lists else _plain)(cells.dictionary).take(cells.indices)
            for name, cells in zip(batch.schema.names, batch.columns, strict=True)
        ]
        return pa.record_batch(columns, names=batch.schema.names)


def _plain(texts: pa.Array) -> pa.Array:
    """Write any lists among single values as JSON."""
    is_list = as_mask(pc.starts_with(texts, LIST_MARK))
    lists = split_marked(texts.filter(is_list)).to_pylist()
    written = pa.array([json.dumps(items, ensure_ascii=False) for items in lists], TEXT)
    return missing_as_null(pc.replace_with_mask(texts, is_list, written)).cast(pa.string())


class EventStaging:
    """Appends each file's events to `events`, and copies its rows to `folder`."""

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
        found = {name: (spelt, file.types.get(spelt)) for name, spelt in spellings.items()}
        copy, lists, others = f"{self._folder}/rows-{first}", set(), set()
        is_text = not isinstance(file, ParquetFile)
        batches = self._typed_rows(file) if isinstance(file, ParquetFile) else self._text_rows(file)
        with ExitStack() as stack:
            writer = None
            for batch in batches:
                if writer is None:
                    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
                    sink = stack.enter_context(pa.OSFile(copy, "wb"))
                    stream = pa.ipc.new_stream(sink, batch.schema, options=options)
                    writer = stack.enter_context(stream)
                writer.write_batch(batch)
                for name in batch.schema.names if is_text else ():
                    is_list = pc.starts_with(batch[name].dictionary, LIST_MARK)
                    lists.update([name] * bool(is_list.true_count))
                    others.update([name] * bool(is_list.false_count))
        if not (rows := range(first, self._rows)):
            raise NoRows(f"{file.path} has a header but no rows.")
        order, listed = file.names[file.index(columns.order)], frozenset(lists - others)
        return StagedInput(file.path, copy, rows, found, file.constants, order, is_text, listed)

    def _event_names(self, file: RawFile) -> list[str]:
        wanted = (*self._columns.by, self._columns.order, *self._columns.of)
        return list({file.names[i] for i in map(file.find, wanted) if i is not None})

    def _typed_rows(self, file: ParquetFile) -> Iterator[pa.RecordBatch]:
        """Add the events from the rows' text, and then yield the rows with their types."""
        names = self._event_names(file)
        for cells in file.chunks(self._database, names):
            self._add_events(file, dict(zip(names, cells, strict=True)))
        for batches in file.row_groups(file.stored):
            for table in in_chunks(batches):
                yield from table.combine_chunks().to_batches()

    def _text_rows(self, file: RawFile) -> Iterator[pa.RecordBatch]:
        """Yield the rows as text. Of columns without a name, only a data frame's index is kept."""
        stored = list(filter(None, file.stored))
        names = list(dict.fromkeys([*stored, *self._event_names(file)]))
        has_index = not file.names[0] and PANDAS_INDEX not in names
        for cells in file.chunks(self._database, names, [0] * has_index):
            columns = dict(zip(names, cells, strict=False))
            self._add_events(file, columns)
            index = {PANDAS_INDEX: cells[-1].dictionary_encode()} if has_index else {}
            yield pa.record_batch(index | {name: columns[name] for name in stored})

    def _add_events(self, file: RawFile, cells: Mapping[str, pa.DictionaryArray]) -> None:
        columns = self._columns
        moments = cells[file.names[file.index(columns.order)]].dictionary_decode()
        # Beside another column, NA may well be a country or a region.
        nobody = f"^(?:{_NOBODY}{'' if columns.by[1:] else '|NA'})$"

        def tokens(name: str, is_user: bool = False) -> pa.Array:
            """Return the column's values as categories, in which 17, "17" and 17.0 are one."""
            if (index := file.find(name)) is None:
                return pa.nulls(len(moments), TEXT)
            column = cells[file.names[index]]
            text = spelt_all(_CATEGORY, missing_as_null(column.dictionary))
            if is_user:
                text = pc.if_else(matching(text, nobody), None, text)
                text = pc.replace_substring(pc.utf8_ltrim(text, LIST_MARK), LIST_MARK, "|")
            return text.take(column.indices)

        # No part holds the mark any more, so two users cannot be joined to one text.
        parts = [tokens(name, is_user=True) for name in columns.by]
        user = pc.binary_join_element_wise(*parts, pa.scalar(LIST_MARK, TEXT))
        rows = np.arange(self._rows, self._rows + len(moments))
        # An anonymous row is in no history, so its order does not matter.
        events = [rows, user, pc.if_else(user.is_null(), None, moments), *map(tokens, columns.of)]
        self._events.write_batch(pa.record_batch(events, schema=columns.event_schema))
        self._rows += len(moments)
