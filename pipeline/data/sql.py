"""DuckDB is set up here, in the one way that this package uses it."""

import glob
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import NamedTuple

import duckdb
import pyarrow as pa

from prectr.pipeline.distributed.hardware import usable_cores
from prectr.pipeline.errors import UserError

Database = duckdb.DuckDBPyConnection

FEW_VALUES = 64
LIST_MARK = "chr(31)"
"""In the text of a cell that was a Parquet list, this stands before each value."""


class Source(NamedTuple):
    """A source says how SQL reads a file's columns as text."""

    names: list[str]
    cells: list[str]
    """This is the SQL for each column's text."""
    rows: str
    """This is the SQL for what follows FROM."""
    kinds: Mapping[str, str] = MappingProxyType({})
    """These are the SQL types of the columns that the file stores with one."""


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


class Rule(NamedTuple):
    """A rule is SQL expressions of the text `v`, and of `x`, which is worked out from it once."""

    results: tuple[str, ...]
    x: str = "NULL"


def evaluate(database: Database, rule: Rule, text: pa.Array) -> list[pa.Array]:
    """Evaluate the rule for each value of `text`."""
    named = ", ".join(f"{expression} AS e{i}" for i, expression in enumerate(rule.results))
    with own_connection(database) as connection:
        rows = connection.from_arrow(pa.table({"v": text})).project(f"v, {rule.x} AS x")
        table = rows.project(named).to_arrow_table()
    return [column.combine_chunks() for column in table.columns]


Evaluator = Callable[[Rule, pa.Array], list[pa.Array]]


class PlannedRules:
    """This `Evaluator` keeps its plans, since on a few values planning takes most of the time."""

    def __init__(self, database: Database) -> None:
        self._database, self._connection = database, own_connection(database)
        self._lock = threading.Lock()
        self._planned: dict[Rule, tuple[int, list[pa.DataType]]] = {}

    def __call__(self, rule: Rule, text: pa.Array) -> list[pa.Array]:
        if len(text) > FEW_VALUES:
            return evaluate(self._database, rule, text)
        # EXECUTE takes no parameters, and in hexadecimal no text can be taken for SQL.
        values = ("NULL" if v is None else f"'{v.encode().hex()}'" for v in text.to_pylist())
        with self._lock:
            if rule not in self._planned:
                self._plan(rule, text)
            number, kinds = self._planned[rule]
            rows = self._connection.execute(f"EXECUTE r{number}([{','.join(values)}])").fetchall()
        return list(map(pa.array, zip(*rows, strict=True), kinds))

    def _plan(self, rule: Rule, text: pa.Array) -> None:
        values, number = "SELECT decode(from_hex(unnest($1::VARCHAR[]))) AS v", len(self._planned)
        query = f"SELECT {', '.join(rule.results)} FROM (SELECT v, {rule.x} AS x FROM ({values}))"
        self._connection.execute(f"PREPARE r{number} AS {query}")
        self._planned[rule] = number, [array.type for array in evaluate(self._database, rule, text)]


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def file_literal(path: str) -> str:
    """DuckDB would take the * or [ in a file's name for a pattern."""
    return literal(glob.escape(path))


def identifier(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
