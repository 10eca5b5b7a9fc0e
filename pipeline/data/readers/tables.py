"""Table formats, whose folders hold old files beside the live ones."""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from prectr.pipeline.data.readers.foreign import refusal
from prectr.pipeline.data.values.text import text_of
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage

_EXPORT = "Export its rows to Parquet"
_HUDI_MARKERS = (".hoodie", ".hoodie_partition_metadata")
_ICEBERG_VERSION = re.compile(r"(v[0-9]+|[0-9]{5,}-[-0-9a-f]+)(\.gz)?\.metadata\.json")
_HARMLESS_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint"),
    *("vacuumProtocolCheck", "variantType"),
}
"""Delta features that change no row of a data file, or whose use is checked apart."""


class TableFiles(NamedTuple):
    folder: str
    columns: Sequence[str]
    files: dict[str, dict[str, str]]
    """The partition values of each live file, by its path below the folder."""


def table_in(folder: str) -> TableFiles | None:
    """Read a Delta table's log, or refuse another table format. A plain folder gives None."""
    if storage.is_folder(storage.join(folder, "_delta_log")):
        return _delta(folder)
    if any(storage.exists(storage.join(folder, name)) for name in _HUDI_MARKERS):
        raise refusal(folder, "a Hudi table", _EXPORT)
    root = folder.removesuffix("/data")
    if any(map(_ICEBERG_VERSION.match, storage.names_in(storage.join(root, "metadata")))):
        raise refusal(root, "an Iceberg table", _EXPORT)
    return None


def _delta(folder: str) -> TableFiles:
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError as error:
        raise UserError(
            f"{folder} is a Delta table. To read it, run: pip install 'prectr[delta]'"
        ) from error
    try:
        # An endpoint on plain HTTP is one that the user has named, as boto3 accepts it too.
        table = DeltaTable(folder, storage_options={"allow_http": "true"})
        _check_features(folder, table)
        actions = pa.table(table.get_add_actions(flatten=True))
    except (DeltaError, OSError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"{folder}: its Delta log cannot be read: {cause}.") from error
    keys = table.metadata().partition_columns
    files = {
        unquote(row["path"]): {key: text_of(row[f"partition.{key}"]) or "" for key in keys}
        for row in actions.select(["path", *(f"partition.{key}" for key in keys)]).to_pylist()
    }
    if any(os.path.isabs(name) or ":/" in name for name in files):
        raise refusal(folder, "a shallow clone of a Delta table", _EXPORT)
    return TableFiles(folder, [field.name for field in table.schema().fields], files)


def _check_features(folder: str, table: Any) -> None:
    features = set(table.protocol().reader_features or ())
    if unknown := sorted(features - _HARMLESS_FEATURES):
        raise refusal(folder, f"a Delta table with the feature {unknown[0]}", _EXPORT)
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise refusal(folder, "a Delta table with column mapping", _EXPORT)
    if "deletionVectors" in features and any(b.num_rows for b in table.deletion_vectors()):
        way_out = "Apply them with REORG TABLE ... APPLY (PURGE), or export its rows to Parquet"
        raise refusal(folder, "a Delta table with deletion vectors", way_out)
