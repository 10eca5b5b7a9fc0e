"""DuckDB is set up here, in the one way that this package uses it."""

import glob
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import NamedTuple

import duckdb
import pyarrow as pa

from prectr.pipeline.distributed.hardware import usable_cores
from prectr.pipeline.errors import UserError

Database = duckdb.DuckDBPyConnection


class Source(NamedTuple):
    """A source says how SQL reads a file's columns."""

    names: list[str]
    cells: list[str]
    """This is the SQL for each column's values, which are text unless it has one of the `kinds`."""
    rows: str
    """This is the SQL for what follows FROM."""
    kinds: Mapping[str, str] = MappingProxyType({})
    """These are the SQL types of the columns that the file stores with one."""
    durations: Mapping[str, pa.DataType] = MappingProxyType({})
    """These columns hold durations, which SQL reads as bare counts, and have these Arrow types."""


def connect(threads: int, folder: str = "") -> Database:
    config: dict[str, str | bool | int | float | list[str]] = {
        "autoinstall_known_extensions": False,
        "arrow_large_buffer_size": True,
        "memory_limit": f"{max(2, threads // 2)}GB",
        "threads": threads,
        "temp_directory": folder,
    }
    database = duckdb.connect(config=config)
    return database.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")


@contextmanager
def scratch_database(ranks_on_host: int = 1) -> Iterator[Database]:
    """Open a database that spills to the temporary folder what does not fit in memory."""
    threads = max(1, usable_cores() // ranks_on_host)
    with (
        tempfile.TemporaryDirectory(prefix="prectr-") as folder,
        connect(threads, folder) as database,
    ):
        try:
            yield database
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"{cause}. Make room in {folder}, or set TMPDIR.") from error


def threads_of(database: Database) -> int:
    with own_connection(database) as connection:
        return int(connection.execute("SELECT current_setting('threads')").fetchall()[0][0])


def folder_of(database: Database) -> str:
    with own_connection(database) as connection:
        return str(connection.execute("SELECT current_setting('temp_directory')").fetchall()[0][0])


def own_connection(database: Database) -> Database:
    """Open a connection for a thread, or for a query that must stay open while others run."""
    connection = database.cursor()
    connection.execute("SET enable_progress_bar = false")
    return connection


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def file_literal(path: str) -> str:
    """DuckDB would take the * or [ in a file's name for a pattern."""
    return literal(glob.escape(path))


def identifier(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
