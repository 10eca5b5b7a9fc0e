"""This module reads Parquet files."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.parquet as pq

from prectr.pipeline.data.features.cells import same_name
from prectr.pipeline.data.sql import Database, Source, file_literal, identifier, literal

_NOT_IN_ARROW = ("INTERVAL", "TIME WITH TIME ZONE", "VARIANT", "GEOMETRY")
"""Values of these types cannot reach Arrow whole, so SQL writes their text."""


def read_parquet(database: Database, local: str, folders: Mapping[str, str]) -> Source:
    """Return the file's columns, and one for each of the partition `folders` that it lacks."""
    rows = f"read_parquet({file_literal(local)}, hive_partitioning = false)"
    kinds = {row[0]: row[1] for row in database.execute(f"DESCRIBE FROM {rows}").fetchall()}
    cells = {
        name: identifier(name) + "::VARCHAR" * (kind.partition("(")[0] in _NOT_IN_ARROW)
        for name, kind in kinds.items()
    }
    for name, value in folders.items():
        if same_name(name) not in map(same_name, cells):
            cells[name] = literal(value)
    try:
        stored = zip(kinds, pq.read_schema(local).types, strict=True)
        durations = {name: kind for name, kind in stored if "duration[" in str(kind)}
    except (pa.ArrowException, OSError):  # Only Arrow's writers store durations.
        durations = {}
    return Source(list(cells), list(cells.values()), rows, kinds, durations)
