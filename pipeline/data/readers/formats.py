"""This module opens a user's file with the reader of its format."""

from collections.abc import Sequence

from prectr.pipeline.data.readers.diagnosis import reading
from prectr.pipeline.data.readers.files import MAX_COLUMNS, RawFile
from prectr.pipeline.data.readers.listing import partitions
from prectr.pipeline.data.readers.parquet import read_parquet
from prectr.pipeline.data.readers.text import as_utf8, read_text
from prectr.pipeline.data.sql import Database
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage


def open_file(
    database: Database,
    path: str,
    expected: Sequence[str],
    layouts: Sequence[Sequence[str]] = (),
    encoding: str | None = None,
) -> RawFile:
    """Learn a file's columns.

    The header is the first line that holds an `expected` name. A file with no such line takes
    its names from the one of `layouts` that has as many columns.
    """
    local = storage.absolute(storage.local(path))
    with open(local, "rb") as stream:
        is_parquet = stream.read(4) == b"PAR1"
    with reading(path, encoding):
        if is_parquet:
            source = read_parquet(database, local, partitions(path))
        else:
            local = as_utf8(database, local, encoding) if encoding else local
            source = read_text(database, path, local, expected, layouts)
    file = RawFile(path, source)
    if len(file.names) > MAX_COLUMNS:
        raise UserError(f"{path} has {len(file.names):,} columns. The limit is {MAX_COLUMNS:,}.")
    return file
