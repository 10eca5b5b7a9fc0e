"""One line for the user from a library's report of a bad file."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from prectr.pipeline.data.readers import movielens
from prectr.pipeline.data.readers.lines import TOO_LONG
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage

logger = logging.getLogger(__name__)

UNSPLIT = "cannot be split into columns: a quote is out of place"
_ENCODING = "Name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16"


class NoRows(UserError):
    """A file is empty, or has only a header. Among other files, it is skipped with a warning."""


class Unsplit(UserError):
    """DuckDB could not split a text, perhaps only for its line endings or a line of spaces."""


class Backslashed(UserError):
    """DuckDB could not split a line in which a backslash precedes a quote, as Spark writes it."""


def warn_of_empty(causes: Sequence[str]) -> None:
    """Name the first few skipped files, of which Spark may leave hundreds."""
    for cause in causes[:5]:
        logger.warning(f"{cause} It is skipped.")
    if causes[5:]:
        logger.warning(f"Files without rows that are skipped too: {len(causes) - 5:,}.")


@contextmanager
def reading(path: str, encoding: str | None = None) -> Iterator[None]:
    """Turn the libraries' reports of a bad file into one line."""
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding or 'UTF-8'} text. {_ENCODING}.") from error
    except (duckdb.InvalidInputException, duckdb.IOException, pa.ArrowException, OSError) as error:
        report = str(error)
        line = re.search(r"CSV Error on Line: (\d+)", report)
        named = re.search(r"^ *file = (.*)", report, re.MULTILINE)
        if named and named[1] in map(storage.absolute, movielens.companions(path)):
            path = named[1]
        place = f"{path}, line {line[1]}" if line else path
        kind: type[UserError] = UserError
        if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", report):
            # The parser stops counting at the first cell too many.
            found = counts[2] if int(counts[2]) < int(counts[1]) else "more"
            cause = f"ragged row: expected {counts[1]} cells, found {found}"
            kind = Unsplit if found == "1" else UserError
        elif "unterminated quote" in report:
            cause, kind = "a quote is not closed, or text follows its end", Unsplit
        elif "Invalid unicode" in report:
            cause = f"not UTF-8 text. {_ENCODING}"
        elif "Maximum line size" in report:
            cause = TOO_LONG
        elif "reached an invalid state" in report:
            cause, kind = UNSPLIT, Unsplit
        else:
            first = report.partition("\n")[0].rstrip(".")
            cause = "cannot be read: " + first.split("Error: ", 1)[-1]
        if re.search(r'Original Line:.*?\\".*?\nPossible', report, re.DOTALL):
            kind = Backslashed
        raise kind(f"{place}: {cause}.") from error
