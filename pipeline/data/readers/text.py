"""The reader of text files finds their separator and their header."""

import csv
import hashlib
import io
import os
import re
import shutil
from collections.abc import Sequence
from itertools import islice

import pyarrow as pa

from prectr.pipeline.data.features.cells import same_name
from prectr.pipeline.data.readers import libfm, movielens
from prectr.pipeline.data.readers.diagnosis import UNSPLIT
from prectr.pipeline.data.sql import Database, Source, file_literal, folder_of, literal
from prectr.pipeline.errors import UserError

HEADER_WITHIN_LINES = 20
_DIALECT = "quote = '\"', escape = '\"', comment = ''"


def as_utf8(database: Database, local: str, encoding: str) -> str:
    """Make a UTF-8 copy that lasts as long as the database, which itself reads few encodings."""
    copy = os.path.join(folder_of(database), hashlib.sha256(os.fsencode(local)).hexdigest())
    if not os.path.exists(copy):
        with (
            io.TextIOWrapper(pa.input_stream(local), encoding=encoding, newline="") as source,
            open(copy, "w", encoding="utf-8", newline="") as target,
        ):
            shutil.copyfileobj(source, target)
    return copy


def read_text(
    database: Database,
    path: str,
    local: str,
    expected: Sequence[str],
    layouts: Sequence[Sequence[str]],
) -> Source:
    with io.TextIOWrapper(pa.input_stream(local), encoding="utf-8-sig", newline="") as stream:
        head = list(islice(stream, HEADER_WITHIN_LINES))
    first = next(filter(str.strip, head), None)
    if first is None:
        raise UserError(f"{path} is empty.")
    if libfm.is_libfm(first):
        return libfm.read_libfm(local, first, layouts)
    if movielens.is_ratings(first):
        return movielens.read_ratings(path)
    # Only the separator is sniffed. Left to itself, the sniffer takes a ragged file for one
    # column, or skips the rows above the fault.
    source = file_literal(local)
    sniff = f"sniff_csv({source}, all_varchar = true, null_padding = true, {_DIALECT})"
    separator = database.execute(f"SELECT Delimiter FROM {sniff}").fetchall()[0][0]
    lines = [next(csv.reader([line], delimiter=separator), []) for line in head]
    skip, names = _header(path, lines, expected, layouts)
    if len(names) == 1 and re.search("[,;\t|]", names[0]):
        raise UserError(f"{path}: {UNSPLIT}.")
    types = ", ".join(f"'r{i}': 'VARCHAR'" for i in range(len(names)))
    rows = (
        f"read_csv({source}, auto_detect = false, header = false, hive_partitioning = false,"
        f" skip = {skip}, delim = {literal(separator)}, {_DIALECT}, columns = {{{types}}})"
    )
    cells = [f"r{i}" for i in range(len(names))]
    if len(names) > 1:  # A row of separators alone is a blank row.
        filled = ", ".join(f"nullif(trim({cell}), '')" for cell in cells)
        rows += f" WHERE coalesce({filled}) IS NOT NULL"
    return Source(names, cells, rows)


def _header(
    path: str, lines: list[list[str]], expected: Sequence[str], layouts: Sequence[Sequence[str]]
) -> tuple[int, list[str]]:
    """Return the number of lines above the first row, and the columns' names."""
    wanted = set(map(same_name, expected))
    filled = [sum(bool(cell.strip()) for cell in line) for line in lines]
    # A title fills one cell, and a header more.
    wide = [i for i, count in enumerate(filled) if count >= min(2, max(filled))]
    named = [i for i in wide if wanted.intersection(map(same_name, lines[i]))]
    if layouts and not named:
        found = len(lines[wide[0]])
        for layout in layouts:
            if len(layout) == found:
                return 0, list(layout)
        sizes = " or ".join(str(len(layout)) for layout in layouts)
        raise UserError(
            f"{path}, line {wide[0] + 1}: ragged row: expected {sizes} cells, found {found}."
        )
    header = (named or wide)[0]
    return header + 1, [name.strip() for name in lines[header]]
