"""This module reads Parquet files."""

from collections.abc import Mapping

from prectr.pipeline.data.features.cells import same_name, sql_text
from prectr.pipeline.data.sql import Database, Source, file_literal, identifier, literal


def read_parquet(database: Database, local: str, folders: Mapping[str, str]) -> Source:
    rows = f"read_parquet({file_literal(local)}, hive_partitioning = false)"
    kinds = {row[0]: row[1] for row in database.execute(f"DESCRIBE FROM {rows}").fetchall()}
    cells = {name: sql_text(identifier(name), kind) for name, kind in kinds.items()}
    for name, value in folders.items():
        if same_name(name) not in map(same_name, cells):
            cells[name] = literal(value)
    return Source(list(cells), list(cells.values()), rows, kinds)
