"""DuckDB, set up the one way that this package uses it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

Database = duckdb.DuckDBPyConnection


@contextmanager
def scratch_database() -> Iterator[Database]:
    """A database in the temporary folder, to which it spills what does not fit in memory."""
    config: dict[str, str | bool | int | float | list[str]] = {
        "autoinstall_known_extensions": False,
        "memory_limit": f"{max(2, (os.cpu_count() or 1) // 2)}GB",
    }
    with (
        tempfile.TemporaryDirectory(prefix="prectr-") as folder,
        duckdb.connect(os.path.join(folder, "scratch.db"), config=config) as database,
    ):
        database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        yield database


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
