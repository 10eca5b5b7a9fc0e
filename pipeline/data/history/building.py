"""The steps from a log's files to the same files with histories."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, filterfalse

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.sequences import SUFFIX
from prectr.pipeline.data.history import placeholders
from prectr.pipeline.data.history.lists import bag_of, flattened
from prectr.pipeline.data.history.order import order_column, sort_keys
from prectr.pipeline.data.history.staging import Columns, EventStaging, StagedInput
from prectr.pipeline.data.history.windows import SORTED_BATCH_ROWS, Windows
from prectr.pipeline.data.prepare.header import Reader
from prectr.pipeline.data.readers.diagnosis import NoRows, warn_of_empty
from prectr.pipeline.data.readers.files import RawFile
from prectr.pipeline.data.readers.formats import open_file
from prectr.pipeline.data.readers.listing import partitions, shared_partitions
from prectr.pipeline.data.readers.parquet import ORDER_KEY
from prectr.pipeline.data.sql import Database, folder_of, parquet_rows, scratch_database, threads_of
from prectr.pipeline.data.values.arrays import as_mask
from prectr.pipeline.data.values.cells import lacks, same_name
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.io import storage

logger = logging.getLogger(__name__)

_SORT_MEMORY = "640MB"
_MAX_THREADS = 4
"""Each of DuckDB's threads needs a part of the memory for sorting."""
_KEPT_TYPES = ("int", "uint", "float", "double", "decimal128", "bool", "date32", "timestamp")


def write_histories(
    inputs: Mapping[str, str], columns: Columns, last: int, settings: DataSettings
) -> dict[str, int]:
    """Write each input to the path that is its key, and return the row count of each output.

    Nothing is written until all inputs have been read and checked.
    """
    with scratch_database() as database:
        threads = min(threads_of(database), _MAX_THREADS)
        database.execute(f"SET threads = {threads}; SET memory_limit = '{_SORT_MEMORY}'")
        folder = folder_of(database)
        with storage.naming(folder):
            staged = _stage(database, folder, inputs, columns, settings)
            files = list(staged.values())
            names = _history_names(files, columns)
            roles = {same_name(name): role for name, role in settings.columns.items()}
            values, bags = _values(database, files, columns, roles)
            keys, rows = _order(database, files, columns.order, roles.get(same_name(columns.order)))
            events = f'SELECT "row", "user", {keys}, {", ".join(values)} FROM {rows}'
            windows = Windows(database, folder, events, last)
            _count_anonymous(database)
        # Training leaves out a folder such as seed=1 that holds all the files.
        enclosing = shared_partitions(file.path for file in files)
        for path, file in staged.items():
            implied = {name for name, _ in enclosing.union(partitions(path).items())}
            batches = _with_histories(file, implied, windows, dict(zip(names, bags, strict=True)))
            first = next(batches)
            schema = first.schema.with_metadata(
                {**(first.schema.metadata or {}), ORDER_KEY: file.order}
            )
            with storage.writing(path) as draft, pq.ParquetWriter(draft, schema) as writer:
                for batch in chain([first], batches):
                    writer.write_batch(batch)
    return {path: len(file.rows) for path, file in staged.items()}


def _stage(
    database: Database,
    folder: str,
    inputs: Mapping[str, str],
    columns: Columns,
    settings: DataSettings,
) -> dict[str, StagedInput]:
    """Stage the inputs that have rows, and make the view `events` of them."""
    layouts = Reader(database, settings, None).layouts
    expected = [*columns.of, *columns.by, columns.order]

    def opened(path: str) -> RawFile:
        return open_file(database, path, expected, layouts, settings.encoding)

    # Headers are checked before hours of reading. A remote one is once it has been fetched.
    headers: list[Sequence[str]] = []
    for path in filterfalse(storage.is_remote, inputs.values()):
        with suppress(NoRows):
            columns.check(file := opened(path))
            headers.append(file.names)
    if headers and not any(map(storage.is_remote, inputs.values())):
        _check_listed(columns, headers, list(inputs.values()))
    staged, empty, events = {}, [], f"{folder}/events.parquet"
    with pq.ParquetWriter(events, columns.event_schema) as writer:
        staging = EventStaging(database, folder, columns, writer)
        for output, path in inputs.items():
            with storage.borrowed(path):
                try:
                    staged[output] = staging.stage(file := opened(path))
                    headers.append(file.names)
                except NoRows as error:
                    empty.append(str(error))
    if not staged:
        raise UserError(empty[0])
    _check_listed(columns, headers, list(inputs.values()))
    warn_of_empty(empty)
    database.execute(f"CREATE VIEW events AS FROM {parquet_rows(events)}")
    return staged


def _check_listed(columns: Columns, headers: Sequence[Sequence[str]], paths: Sequence[str]) -> None:
    """Refuse a column of `--of` that no input has."""
    names = list(dict.fromkeys(chain.from_iterable(headers)))
    for name in columns.of:
        if same_name(name) not in map(same_name, names):
            raise lacks(names, name, "The log" if paths[1:] else paths[0], "--of column")


def _history_names(files: Sequence[StagedInput], columns: Columns) -> list[str]:
    """Name the lists as the log spells their columns, and say which files lack a column."""
    names = []
    for name in columns.of:
        names.append(next(file.found[name][0] for file in files if name in file.found) + SUFFIX)
        if lacking := [file.path for file in files if name not in file.found]:
            others = f" (nor have {len(lacking) - 1:,} more files)" if lacking[1:] else ""
            logger.info(
                f"{lacking[0]} has no column {quoted(name)}{others}, so its rows stand as nulls in"
                f" {quoted(names[-1])}."
            )
    return names


def _values(
    database: Database, files: Sequence[StagedInput], columns: Columns, roles: Mapping[str, str]
) -> tuple[list[str], list[Column | None]]:
    """Return the SQL for each column of `--of`, and the rules of those that hold bags."""
    values, bags = [], list[Column | None]()
    for number, name in enumerate(columns.of):
        cell = f"v{number}"
        kind, *others = {file.found[name][1] for file in files if name in file.found}
        if not others and str(kind).startswith(_KEPT_TYPES):
            (sql_type,) = database.from_arrow(pa.table({cell: pa.array([], kind)})).types
            values.append(f"{cell}::{sql_type} AS {cell}")
            bags.append(None)
        else:
            values.append(cell)
            bags.append(bag_of(database, cell, name, roles.get(same_name(name))))
    return values, bags


def _order(
    database: Database, files: Sequence[StagedInput], name: str, role: str | None
) -> tuple[str, str]:
    """Return the SQL for the keys by which events sort, and for their rows, if all have a place."""
    scales = [] if role else placeholders.scales_of(database)
    units = placeholders.epoch_units(scales)
    plain = f" If the column holds plain numbers, set data.columns.{name}=number."

    def refuse(event: placeholders.Event | None) -> None:
        if event:
            raise UserError(
                f"{_place(files, event[0])}: {quoted(event[1])} in column {quoted(name)} is no time"
                " like the others, so --order cannot place the row. Give its true time, or remove"
                f" the row.{plain * (len(units) < 2)}"
            )

    refuse(placeholders.off_scale(database, scales))
    is_epoch = bool(units) and all(scale.clock for scale in scales)
    order = order_column(database, name, role, is_epoch and len(units) > 1)
    rows = _with_keys(database, files, order) if order else "events"
    if order and order.role == "time":
        refuse(placeholders.placeholder(database, rows, "coarse"))
    elif is_epoch:
        refuse(
            placeholders.placeholder(database, rows, f"try_cast(moment AS DOUBLE) / {min(units)}")
        )
    return "coarse, fine" if order else "moment::BIGINT AS coarse, 0 AS fine", rows


def _count_anonymous(database: Database) -> None:
    ((count,),) = database.sql('SELECT count(*) FROM events WHERE "user" IS NULL').fetchall()
    if count:
        logger.info(f"{count:,} rows name no user, and so have no history.")


def _with_keys(database: Database, files: Sequence[StagedInput], order: Column) -> str:
    """Copy the events with the keys by which they sort, and return the SQL that reads them."""
    path = f"{folder_of(database)}/keyed.parquet"
    batches = database.sql("FROM events").to_arrow_reader(SORTED_BATCH_ROWS)
    schema = pa.schema([*batches.schema, ("coarse", pa.float64()), ("fine", pa.float64())])
    with pq.ParquetWriter(path, schema) as writer:
        for batch in batches:
            coarse, fine = sort_keys(order, batch["moment"])
            if len(bad := np.flatnonzero(np.isnan(coarse) & as_mask(batch["user"].is_valid()))):
                (event,) = batch.slice(bad[0], 1).to_pylist()
                raise _unordered(files, event["row"], event["moment"], order.name)
            writer.write_batch(pa.record_batch([*batch.columns, coarse, fine], schema=schema))
    return parquet_rows(path)


def _place(files: Sequence[StagedInput], row: int) -> str:
    file = next(file for file in files if row in file.rows)
    return f"{file.path}, row {file.rows.index(row) + 1}"


def _unordered(files: Sequence[StagedInput], row: int, cell: str | None, name: str) -> UserError:
    place = _place(files, row)
    if cell is None:
        return UserError(
            f"{place}: column {quoted(name)} is empty, so --order cannot place the row. Fill it in,"
            " or remove the row."
        )
    return UserError(
        f"{place}: {quoted(cell)} in column {quoted(name)} cannot be ordered, since --order needs"
        f" all numbers or all times. Mend it, or name its format, as in"
        f" data.columns.{name}=time:%d.%m.%Y."
    )


def _with_histories(
    file: StagedInput, implied: Collection[str], windows: Windows, bags: Mapping[str, Column | None]
) -> Iterator[pa.RecordBatch]:
    """Yield a file's rows with their lists, and with a column for each partition not `implied`."""
    done = file.rows.start
    for batch in map(file.restored, file.batches()):
        start = done
        for lists in windows.lists(range(start, start + len(batch))):
            part = batch.slice(done - start, len(lists[0]))
            for name, value in file.constants.items():
                if name not in implied:
                    cell = pa.scalar(value, pa.string())
                    part = part.append_column(name, pa.repeat(cell, len(part)))
            for (name, bag), column in zip(bags.items(), lists, strict=True):
                part = part.append_column(name, flattened(column, bag) if bag else column)
            done += len(part)
            yield part
