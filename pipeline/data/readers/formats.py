"""This module opens a user's file with the reader of its format."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import pyarrow as pa

from prectr.pipeline.data.compression import compression_of
from prectr.pipeline.data.readers import foreign, libfm, movielens
from prectr.pipeline.data.readers.diagnosis import NoRows, Unsplit, reading
from prectr.pipeline.data.readers.files import MAX_COLUMNS, RawFile
from prectr.pipeline.data.readers.json_lines import is_json, read_json_lines
from prectr.pipeline.data.readers.lines import Text
from prectr.pipeline.data.readers.listing import partitions
from prectr.pipeline.data.readers.parquet import read_parquet
from prectr.pipeline.data.readers.text import HEADER_WITHIN_LINES, Dialect, find_dialect
from prectr.pipeline.data.sql import Database, Source, file_literal
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage

_SIGNATURE_BYTES = 1 << 14


@dataclass(frozen=True)
class TextFile(RawFile):
    """A text file is read where it lies, and from a tidied copy only once that has failed."""

    text: Text
    source_of: Callable[[Text], Source]
    dialect: Dialect | None = None

    def chunks(
        self,
        database: Database,
        names: Sequence[str],
        verbatim: Sequence[str] = (),
        turn: tuple[int, int] = (0, 1),
    ) -> Iterator[list[pa.Array]]:
        done, dialect = 0, self.dialect
        try:
            if not (dialect and dialect.has_odd_start):
                for chunk in super().chunks(database, names, verbatim, turn):
                    yield chunk
                    done += 1
                return
        except Unsplit:
            pass
        with reading(self.path):
            separator, skip = (dialect.separator, dialect.skip) if dialect else ("", 0)
            tidy = RawFile(self.path, self.source_of(self.text.tidied(database, separator, skip)))
        yield from islice(tidy.chunks(database, names, verbatim, turn), done, None)


def open_file(
    database: Database,
    path: str,
    expected: Sequence[str],
    layouts: Sequence[Sequence[str]] = (),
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
    if len(file.names) > MAX_COLUMNS:
        raise UserError(f"{path} has {len(file.names):,} columns. The limit is {MAX_COLUMNS:,}.")
    return file


def _open_parquet(database: Database, stored: Text) -> RawFile:
    path, local, compression = stored
    if compression and not os.path.exists(local := stored.beside(database, "parquet")):
        with pa.input_stream(stored.local, compression) as source, open(local, "wb") as target:
            shutil.copyfileobj(source, target)
    count = f"SELECT num_rows FROM parquet_file_metadata({file_literal(local)})"
    if not database.execute(count).fetchall()[0][0]:
        raise NoRows(f"{path} has a header but no rows.")
    return RawFile(path, read_parquet(database, local, partitions(path)))


def _is_json_below_remarks(text: Text, first: str) -> bool:
    """Tell JSON Lines under a comment or a code fence, whose reader then names that line."""
    marks = ("#", "//", "```")
    if not first.startswith(marks):
        return False
    lines = (line.strip() for line in islice(text.lines(), HEADER_WITHIN_LINES))
    row = next((line for line in lines if line and not line.startswith(marks)), "")
    return is_json(row) and row.endswith("}")


def _open_text(
    database: Database, text: Text, expected: Sequence[str], layouts: Sequence[Sequence[str]]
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
        return TextFile(path, read(text), text, read)
    if movielens.is_ratings(first):
        return TextFile(path, movielens.read_ratings(text), text, movielens.read_ratings)
    dialect = find_dialect(text, expected, layouts)
    return TextFile(path, dialect.source(text), text, dialect.source, dialect)
