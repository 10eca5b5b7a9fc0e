"""The console output of a job. Results go to stdout, and log records to stderr.

Every module logs to a child of the logger `prectr`, so a program that calls prectr can silence or
route its messages with the standard `logging` calls.
"""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

PACKAGE_LOGGER = logging.getLogger("prectr")


def is_rank0() -> bool:
    """Tell whether this process speaks for the job, which needs no process group."""
    return os.environ.get("RANK", "0") == "0"


class _ConsoleHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """A handler that prints each message once for the whole job, as plain text."""

    def filter(self, record: logging.LogRecord) -> bool:
        return is_rank0()

    def format(self, record: logging.LogRecord) -> str:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        return prefix + record.getMessage()

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # A progress bar replaces it, to print above itself.
        super().emit(record)


@contextmanager
def logging_to_console(always: bool = False) -> Iterator[None]:
    """Print progress and warnings to stderr during the block.

    Unless `always` is set, this gives way to a calling program that has handlers of its own. A
    level that the program set on the logger `prectr` is kept in either case.
    """
    if PACKAGE_LOGGER.hasHandlers() and not always:
        yield
        return
    handler, level, propagate = _ConsoleHandler(), PACKAGE_LOGGER.level, PACKAGE_LOGGER.propagate
    PACKAGE_LOGGER.addHandler(handler)
    PACKAGE_LOGGER.setLevel(level or logging.INFO)
    # TorchRec gives the root logger a handler as it runs, which would repeat every line.
    PACKAGE_LOGGER.propagate = False
    try:
        yield
    finally:
        PACKAGE_LOGGER.removeHandler(handler)
        PACKAGE_LOGGER.setLevel(level)
        PACKAGE_LOGGER.propagate = propagate


def shows_progress_bar() -> bool:
    """Tell whether progress goes to a terminal that a person watches."""
    on_console = any(isinstance(handler, _ConsoleHandler) for handler in PACKAGE_LOGGER.handlers)
    wanted = on_console and PACKAGE_LOGGER.isEnabledFor(logging.INFO)
    return wanted and is_rank0() and sys.stderr.isatty()


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Lay out rows of cells as lines, in columns of equal width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Lay out a table whose cells may hold a user's text, with control characters escaped."""
    printable = ([cell if cell.isprintable() else repr(cell) for cell in row] for row in rows)
    return "\n".join(aligned([headings, *printable]))
