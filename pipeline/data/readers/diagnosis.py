"""The reading libraries' reports of a bad file become one line for the user here."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from prectr.pipeline.data.readers import movielens
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage

UNSPLIT = "cannot be split into columns: a quote is out of place, or line endings are mixed"
_ENCODING = "Name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16"


@contextmanager
def reading(path: str, encoding: str | None = None) -> Iterator[None]:
    """Turn the libraries' reports of a bad file into one line."""
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding or 'UTF-8'} text. {_ENCODING}.") from error
    except (duckdb.InvalidInputException, duckdb.IOException, csv.Error, OSError) as error:
        report = str(error)
        line = re.search(r"CSV Error on Line: (\d+)", report)
        named = re.search(r"^ *file = (.*)", report, re.MULTILINE)
        if named and named[1] in map(storage.absolute, movielens.companions(path)):
            path = named[1]
        place = f"{path}, line {line[1]}" if line else path
        if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", report):
            # The parser stops counting at the first cell too many.
            found = counts[2] if int(counts[2]) < int(counts[1]) else "more"
            cause = f"ragged row: expected {counts[1]} cells, found {found}"
        elif "unterminated quote" in report:
            cause = "a quote is not closed, or text follows its end"
        elif "Invalid unicode" in report:
            cause = f"not UTF-8 text. {_ENCODING}"
        elif "Maximum line size" in report:
            cause = "the line is longer than the limit of 2 MB"
        elif "Error when sniffing" in report or "reached an invalid state" in report:
            cause = UNSPLIT
        else:
            cause = (
                "cannot be read: " + report.partition("\n")[0].rstrip(".").split("Error: ", 1)[-1]
            )
        raise UserError(f"{place}: {cause}.") from error
