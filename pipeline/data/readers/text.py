"""The reader of delimited text finds its separator and its header."""

import re
import statistics
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from prectr.pipeline.data.readers.diagnosis import UNSPLIT, NoRows
from prectr.pipeline.data.readers.lines import Text, cells, records
from prectr.pipeline.data.sql import Source, literal
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import UserError, quoted

HEADER_WITHIN_LINES = 20
_HEAD_LINES = 2 * HEADER_WITHIN_LINES
_SEPARATORS = "\t\x01;|,"
"""Ctrl-A is Hive's. A tie goes to the first, as commas are the likeliest inside values."""
_NUMBER_OR_TIME = re.compile(r"[-+]?[0-9][-+0-9.,:/ TZ]*|(?i:true|false)")

Rows = list[list[str]]


class Dialect(NamedTuple):
    """What the first lines of a delimited file tell about it."""

    separator: str
    names: list[str]
    skip: int
    """The number of lines above the first row."""
    has_odd_start: bool
    """Whether the first lines have quotes or mixed endings, for which DuckDB would skip rows."""
    skips_blank_rows: bool = False
    """Whether a row of separators alone is left out."""

    def source(self, text: Text, escape: str = '"') -> Source:
        columns = [f"r{i}" for i in range(len(self.names))]
        types = ", ".join(f"'{column}': 'VARCHAR'" for column in columns)
        # The parser stays strict. A lenient one drops extra cells, and misreads mixed line endings.
        rows = (
            f"read_csv({text.sql}, auto_detect = false, header = false, skip = {self.skip},"
            f" delim = {literal(self.separator)}, quote = '\"', escape = '{escape}',"
            f" comment = '', columns = {{{types}}})"
        )
        if self.skips_blank_rows and len(columns) > 1:
            filled = ", ".join(f"nullif(trim({column}), '')" for column in columns)
            rows += f" WHERE coalesce({filled}) IS NOT NULL"
        return Source(self.names, columns, rows)


def find_dialect(text: Text, expected: Sequence[str], layouts: Sequence[Sequence[str]]) -> Dialect:
    """Find the line that holds the `expected` names, or else the layout of as many columns."""
    path, head = text.path, list(islice(text.lines(), _HEAD_LINES))
    wanted = {same_name(name) for names in (expected, *layouts) for name in names}
    tables = {
        separator: [cells(record, separator) for record in records(head, separator)]
        for separator in _SEPARATORS
    }
    separator = max(tables, key=lambda mark: _fitness(tables[mark], wanted, layouts))
    rows, raw = tables[separator], list(records(head, separator))
    if not (wide := _wide(rows)):
        if len(head) < _HEAD_LINES:
            raise NoRows(f"{path} is empty.")
        raise _header_too_low(path)
    named = _named(rows, wanted, layouts)
    place, is_data = wide[0] if named is None else named, False
    if layouts and named is None:
        names = _layout(path, place, len(rows[place]), layouts)
        # Without a header, a row that is empty or fills one cell is a row, and no title.
        above = next(i for i, row in enumerate(rows) if len(row) == len(names))
    else:
        names, above = rows[place], place + 1
        is_data = _looks_like_data(names, rows[above:])
    if place >= HEADER_WITHIN_LINES:
        raise _header_too_low(path)
    if len(names) == 1 and re.search(f"[{_SEPARATORS}]", names[0]):
        raise UserError(f"{path}: {UNSPLIT}.")
    if len(head) < _HEAD_LINES and not any(any(r) or len(r) == len(names) for r in rows[above:]):
        if len(names) > 1 and raw[place].count('"') % 2:
            raise UserError(f"{path}: {UNSPLIT}.")
        if not is_data:
            raise NoRows(f"{path} has a header but no rows.")
    if is_data and named is None:
        lacking = f" has no column {quoted(expected[0])}, and" if expected else ":"
        raise UserError(
            f"{path}{lacking} its first row looks like data: {', '.join(map(quoted, names[:30]))}."
            " Name its columns in order, as in data.header=click,user,item."
        )
    breaks = [len(re.findall("\r\n?|\n", record.rstrip("\r\n"))) for record in raw]
    stray_quote = re.compile(f'[^{separator}"]"[^{separator}"\r\n]')
    endings = {record[len(record.rstrip("\r\n")) :] for record in raw} - {""}
    is_odd = (
        len(endings) > 1 or any(breaks[: above or 1]) or any(map(stray_quote.search, raw[:above]))
    )
    return Dialect(separator, names, above + sum(breaks[:above]), is_odd)


def _header_too_low(path: str) -> UserError:
    return UserError(
        f"{path}: the header must lie in the first {HEADER_WITHIN_LINES} lines. Remove the lines"
        " above it."
    )


def _fitness(
    rows: Rows, wanted: set[str], layouts: Sequence[Sequence[str]]
) -> tuple[int, bool, int, int]:
    """Rank a separator by the names that it uncovers, and then by how evenly it splits the rows.

    A separator of a bag's values, or a decimal comma, may split rows evenly too, but it leaves
    their header whole.
    """
    named = _named(rows, wanted, layouts)
    if not (wide := _wide(rows)):
        return 0, False, 0, 0
    place = wide[0] if named is None else named
    header, below = rows[place], [row for row in rows[place:] if any(row)]
    matches = 0 if named is None else _matches(header, wanted)
    fits = named is None and len(header) in map(len, layouts)
    if named is None:  # A title may have taken the header's place.
        width = statistics.mode(map(len, below))
        header = next(row for row in below if len(row) == width)
    even = sum(1 if len(row) == len(header) else -1 for row in below)
    even -= 2 * _looks_like_data(header, below)
    return matches, fits, even * (len(header) > 1), len(header)


def _filled(row: list[str]) -> int:
    return len(row) - row.count("")


def _wide(rows: Rows) -> list[int]:
    """List the rows that are no title, which fills one cell. A blank row is not listed."""
    filled = list(map(_filled, rows))
    least = max(1, min(2, max(filled, default=0)))
    return [place for place, count in enumerate(filled) if count >= least]


def _matches(row: list[str], wanted: set[str]) -> int:
    return len(wanted.intersection(map(same_name, row)))


def _named(rows: Rows, wanted: set[str], layouts: Sequence[Sequence[str]]) -> int | None:
    """Find the first row that holds the most wanted names, unless it is a row of data.

    A value may equal a column's name, as `click` does in a column of events.
    """
    wide = _wide(rows)
    place = max(wide, key=lambda place: _matches(rows[place], wanted), default=None)
    if place is None or not (matches := _matches(rows[place], wanted)):
        return None
    row = rows[place]
    if layouts and matches < min(2, len(row), len(wanted)):
        return None
    has_number = any(_NUMBER_OR_TIME.fullmatch(c) for c in row if same_name(c) not in wanted)
    follows_its_like = any(_filled(rows[i]) >= _filled(row) for i in wide if i < place)
    lacks_names = bool(layouts) and matches < min(map(len, layouts))
    return None if has_number and (follows_its_like or lacks_names) else place


def _layout(path: str, place: int, found: int, layouts: Sequence[Sequence[str]]) -> list[str]:
    for layout in layouts:
        if len(layout) == found:
            return list(layout)
    sizes = " or ".join(dict.fromkeys(str(len(layout)) for layout in layouts))
    raise UserError(
        f"{path}, line {place + 1}: ragged row: expected {sizes} cells, found {found}. Mend it, or"
        " name every column in data.header."
    )


def _looks_like_data(names: list[str], below: Rows) -> bool:
    """Tell whether a header holds a label, mostly numbers, or a value of the rows below it."""
    filled = list(filter(None, names))
    if filled == list(map(str, range(len(filled)))):  # pandas numbers columns that have no name.
        return False
    numbers = sum(bool(_NUMBER_OR_TIME.fullmatch(name)) for name in filled)
    if 2 * numbers >= len(filled) or not {"0", "1", "-1"}.isdisjoint(filled):
        return True
    repeats = {
        name
        for row in below
        if row != names
        for name, cell in zip(names, row, strict=False)
        if name and name == cell
    }
    return len(repeats) + numbers >= 2
