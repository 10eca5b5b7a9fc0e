"""The lines of a text file, as Python reads them and as DuckDB is told to read them."""

import hashlib
import io
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from prectr.pipeline.data.sql import Database, file_literal, folder_of
from prectr.pipeline.errors import UserError

MAX_LINE_BYTES = 2_000_000
TOO_LONG = "the line is longer than the limit of 2 MB"
_QUOTED = ' ?"(?:[^"]++|"")*+'
"""A quoted cell, up to its closing quote."""


class Text(NamedTuple):
    """UTF-8 text in a local file, which stands for the user's file at `path`."""

    path: str
    local: str
    compression: str | None

    @classmethod
    def of(
        cls,
        database: Database,
        path: str,
        local: str,
        compression: str | None,
        encoding: str | None,
    ) -> "Text":
        """Copy a file only if DuckDB cannot read it, which knows few encodings and compressions."""
        text = cls(path, local, compression)
        if not encoding and compression in (None, "gzip"):
            return text
        if not encoding and compression == "zstd":
            text._check_end(database)
            return text
        copy = text._copy(database, "utf-8")
        if not os.path.exists(copy.local):
            with text._reader(encoding or "utf-8") as source, copy._writer() as target:
                shutil.copyfileobj(source, target)
        return copy

    @property
    def sql(self) -> str:
        """The first arguments of one of DuckDB's reading functions."""
        compression = self.compression or "uncompressed"
        return (
            f"{file_literal(self.local)}, compression = '{compression}', hive_partitioning = false"
        )

    def lines(self) -> Iterator[str]:
        """Yield the lines with their endings, whichever they have."""
        with self._reader("utf-8-sig") as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 2), ""), 1):
                if len(line) > MAX_LINE_BYTES // 4 and len(line.encode()) > MAX_LINE_BYTES:
                    raise UserError(f"{self.path}, line {number}: {TOO_LONG}.")
                yield line

    def start(self) -> str:
        """Return the start of the first line that is not blank, however long that line is."""
        with self._reader("utf-8-sig") as stream:
            return next(filter(str.strip, iter(lambda: stream.readline(1 << 18), "")), "")

    def tidied(
        self, database: Database, separator: str = "", width: int = 0, skip: int = 0
    ) -> "Text":
        """Make a copy with one kind of line ending, in which blank lines are empty.

        Every line keeps its number, and quoted cells stay as they are. The first `skip` lines lose
        their text, since a stray quote in a title would swallow the rows below it.
        """
        copy = self._copy(database, f"tidy {separator} {skip}")
        if not os.path.exists(copy.local):
            lines = islice(self.lines(), skip, None)
            with copy._writer() as target:
                target.write("-\n" * skip)
                for record in records(lines, separator) if separator else lines:
                    # DOS ended a file with Ctrl-Z.
                    is_blank = not record.strip().strip("\x1a")
                    is_blank &= not (separator == "\t" and record.count("\t") == width - 1 > 0)
                    target.write("\n" if is_blank else record.rstrip("\r\n") + "\n")
        return copy

    def beside(self, database: Database, purpose: str) -> str:
        """Name a file that is made from this one, and lasts as long as the database."""
        name = hashlib.sha256(os.fsencode(f"{purpose} {self.local}")).hexdigest()
        return os.path.join(folder_of(database), name)

    def _check_end(self, database: Database) -> None:
        """Decompress all once, since DuckDB takes zstd that was cut short for a whole file."""
        if not (checked := Path(self.beside(database, "checked"))).exists():
            with pa.input_stream(self.local, compression=self.compression) as stream:
                while stream.read_buffer(1 << 20):
                    pass
            checked.touch()

    def _copy(self, database: Database, purpose: str) -> "Text":
        # What was compressed may not fit on the disk as it is.
        return Text(self.path, self.beside(database, purpose), self.compression and "zstd")

    def _reader(self, encoding: str) -> io.TextIOWrapper:
        stream = pa.input_stream(self.local, compression=self.compression)
        return io.TextIOWrapper(stream, encoding=encoding, newline="")

    def _writer(self) -> io.TextIOWrapper:
        stream = pa.output_stream(self.local, compression=self.compression)
        return io.TextIOWrapper(stream, encoding="utf-8", newline="")


def records(lines: Iterable[str], separator: str) -> Iterator[str]:
    """Join the lines that a quoted cell runs over."""
    mark = re.escape(separator)
    closed = f'(?>{_QUOTED}"|(?! ?"))[^{mark}]*+{mark}'
    ends_open = re.compile(f"(?:{closed})*+{_QUOTED}").fullmatch
    waiting: list[str] = []
    size = 0
    for line in lines:
        is_open = ends_open('"' + line if waiting else line) if '"' in line else waiting
        if not is_open and not waiting:
            yield line
            continue
        waiting.append(line)
        size += len(line)
        if not is_open or size > MAX_LINE_BYTES:
            yield "".join(waiting)
            waiting, size = [], 0
    if waiting:
        yield "".join(waiting)


def cells(record: str, separator: str) -> list[str]:
    """Split a record into trimmed cells.

    The csv module refuses a long cell, by a limit that can be raised only for the whole process.
    """
    record = record.rstrip("\r\n")
    if '"' not in record:
        return [cell.strip() for cell in record.split(separator)]
    mark = re.escape(separator)
    found = re.findall(f'(?:({_QUOTED})")?([^{mark}]*+){mark}', record + separator)
    return [(inside.lstrip()[1:].replace('""', '"') + rest).strip() for inside, rest in found]
