"""Delimited text with one row on each line is cut into blocks, which Arrow parses on any thread.

That takes half the time of DuckDB's parser. Arrow is given only what both read alike. At anything
else, which includes every fault, `NotPlain` leaves the rest of the file to DuckDB.
"""

import codecs
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from prectr.pipeline.data.readers import files
from prectr.pipeline.data.readers.lines import MAX_LINE_BYTES, Text
from prectr.pipeline.data.readers.text import Dialect
from prectr.pipeline.data.values.cells import SPACES

_READ_BYTES = 1 << 20
_PARSED_BYTES = MAX_LINE_BYTES // 2 - 1
"""Arrow parses this much at a time, and refuses any line that is twice as long."""


class NotPlain(Exception):
    """The text is faulty, or has something that parsers may read in different ways."""


@contextmanager
def _or_not_plain() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise NotPlain from error


def blocks(text: Text, dialect: Dialect, rows: int) -> Iterator[bytes]:
    """Yield the text below the header, in blocks of whole lines that have about so many rows."""
    # A single column's empty line is a row, which Arrow would skip.
    if dialect.has_odd_start or len(dialect.names) == 1:
        raise NotPlain
    with _or_not_plain(), pa.input_stream(text.local, compression=text.compression) as stream:
        start = stream.read(_READ_BYTES).removeprefix(codecs.BOM_UTF8)
        *above, rest = start.split(b"\n", dialect.skip)
        if len(above) < dialect.skip or any(b"\r" in line[:-1] for line in above):
            raise NotPlain
        size = min(rows * len(rest) // max(rest.count(b"\n"), 1), files.CHUNK_BYTES)
        # Each block starts with an empty line, or Arrow would drop a BOM that stood there.
        parts, waiting = [b"\n"], 0
        while rest:
            end = rest.find(b"\n", max(size - waiting - 1, 0)) + 1
            parts.append(rest[:end] if end else rest)
            waiting += len(parts[-1])
            if end:
                yield b"".join(parts)
                parts, waiting = [b"\n"], 0
            elif waiting > size + MAX_LINE_BYTES:
                raise NotPlain
            rest = (end and rest[end:]) or stream.read(_READ_BYTES)
        if waiting:
            yield b"".join(parts)


def parsed(block: bytes, dialect: Dialect, columns: Sequence[int]) -> pa.Table:
    """Return some columns of a block's rows as text."""
    names, has_quotes = list(map(str, range(len(dialect.names)))), b'"' in block
    if has_quotes and not _is_quoted_plainly(block, dialect.separator):
        raise NotPlain
    with _or_not_plain():
        table = csv.read_csv(
            pa.py_buffer(block),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=_PARSED_BYTES),
            csv.ParseOptions(delimiter=dialect.separator, quote_char=has_quotes and '"'),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=[],
                check_utf8=not block.isascii(),
            ),
        )
    blank = pa.scalar(dialect.skips_blank_rows)
    for column in table.itercolumns():
        blank = pc.and_(blank, pc.equal(pc.binary_length(pc.utf8_trim(column, SPACES)), 0))
        if not pc.any(blank).as_py():
            return table.select(columns)
    return table.select(columns).filter(pc.invert(blank))


def _is_quoted_plainly(block: bytes, separator: str) -> bool:
    """Tell whether quotes stand only around whole cells or doubled in them, and within a line."""
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"\r\n{separator}]*)'
    pattern = rf"\A{cell}(?:[\r\n{separator}]{cell})*\z"
    whole = pa.array([block], pa.large_binary())
    return bool(pc.match_substring_regex(whole, pattern)[0].as_py())
