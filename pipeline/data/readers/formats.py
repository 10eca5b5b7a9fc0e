"""Opening a user's file with the reader of its format."""

import codecs
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa

from prectr.pipeline.data.compression import compression_of
from prectr.pipeline.data.readers import foreign, libfm, movielens
from prectr.pipeline.data.readers.diagnosis import NoRows, reading
from prectr.pipeline.data.readers.files import MAX_COLUMNS, RawFile
from prectr.pipeline.data.readers.json_lines import is_json, read_json_lines
from prectr.pipeline.data.readers.lines import Text
from prectr.pipeline.data.readers.listing import implied_columns
from prectr.pipeline.data.readers.parquet import open_parquet
from prectr.pipeline.data.readers.text import HEADER_WITHIN_LINES, find_dialect
from prectr.pipeline.data.readers.text_files import DelimitedFile, TextFile
from prectr.pipeline.data.sql import Database
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage

_SIGNATURE_BYTES = 1 << 14
_PREVIEW_BYTES = 1 << 18

Layouts = Sequence[Sequence[str]]


def open_file(
    database: Database,
    path: str,
    expected: Sequence[str],
    layouts: Layouts = (),
    encoding: str | None = None,
) -> RawFile:
    """Learn a file's format and columns from its content. A file without rows raises `NoRows`.

    The header is the line that holds the `expected` names. A file with no such line takes its
    names from the one of `layouts` that has as many columns.
    """
    local = storage.absolute(storage.local(path))
    with open(local, "rb") as stream:
        compression = compression_of(stream.read(_SIGNATURE_BYTES), path)
    with reading(path, encoding):
        with pa.input_stream(local, compression=compression) as stream:
            start = stream.read(_SIGNATURE_BYTES)
        if start.startswith(b"PAR1"):
            file = _open_parquet(database, Text(path, local, compression))
        else:
            foreign.check_bytes(path, start)
            text = Text.of(database, path, local, compression, encoding)
            file = _open_text(database, text, expected, layouts)
    if len(file.stored) > MAX_COLUMNS:
        raise UserError(f"{path} has {len(file.stored):,} columns. The limit is {MAX_COLUMNS:,}.")
    return file.with_constants(implied_columns(path))


def preview(
    database: Database, path: str, expected: Sequence[str], layouts: Layouts, encoding: str | None
) -> RawFile:
    """Open a remote file for its columns alone, by its footer or its first lines if they tell."""
    # A program's own iopath handler may give only whole files.
    with (
        suppress(UserError, NotImplementedError),
        reading(path),
        storage.open_binary(path) as remote,
    ):
        start = remote.read(_SIGNATURE_BYTES)
        if start.startswith(b"PAR1"):
            return open_parquet(path, remote).with_constants(implied_columns(path))
        remote.seek(0)
        start = pa.input_stream(remote, compression_of(start, path)).read(_PREVIEW_BYTES)
        foreign.check_bytes(path, start)
        lines = codecs.getincrementaldecoder(encoding or "utf-8")().decode(start)
        # Any line of JSON may bring a new key.
        if not is_json(lines.lstrip("\ufeff")):
            head = Text(path, Text(path, path, None).beside(database, "head"), None)
            Path(head.local).write_bytes(lines[: lines.rfind("\n") + 1].encode())
            file = _open_text(database, head, expected, layouts)
            os.truncate(head.local, 0)
            return file.with_constants(implied_columns(path))
    with storage.borrowed(path):
        return open_file(database, path, expected, layouts, encoding)


def _open_parquet(database: Database, stored: Text) -> RawFile:
    path, local, compression = stored
    if compression and not os.path.exists(local := stored.beside(database, "parquet")):
        with pa.input_stream(stored.local, compression) as source, open(local, "wb") as target:
            shutil.copyfileobj(source, target)
    return open_parquet(path, local)


def _is_json_below_remarks(text: Text, first: str) -> bool:
    """Tell JSON Lines under a comment or a code fence, whose reader then names that line."""
    marks = ("#", "//", "```")
    if not first.startswith(marks):
        return False
    lines = (line.strip() for line in islice(text.lines(), HEADER_WITHIN_LINES))
    row = next((line for line in lines if line and not line.startswith(marks)), "")
    return is_json(row) and row.endswith("}")


def _open_text(
    database: Database, text: Text, expected: Sequence[str], layouts: Layouts
) -> RawFile:
    path, first = text.path, text.start()
    if not first:
        raise NoRows(f"{path} is empty.")
    if "\0" in first:
        raise UnicodeError  # This is how UTF-16 without a BOM reads as UTF-8.
    foreign.check_line(path, first)
    if is_json(first) or _is_json_below_remarks(text, first):
        return read_json_lines(database, text)
    if libfm.is_libfm(first):
        read = partial(libfm.read_libfm, layouts=layouts)
        return TextFile(path, read(text).names, text, read)
    if movielens.is_ratings(first):
        return TextFile(path, movielens.read_ratings(text).names, text, movielens.read_ratings)
    dialect = find_dialect(text, expected, layouts)
    return DelimitedFile(path, dialect.names, text, dialect)
