"""Failures that are shown as one line."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

ERROR_FILE = "PRECTR_ERROR_FILE"
"""Under torchx, this variable names a file of users' errors, which the agent prints once."""


class UserError(Exception):
    """An error that names the place, the cause and the way out, in one line with exit status 2."""

    status = 2


class AllLearnt(UserError):
    """An earlier model has learnt all the rows on which a new one could be measured."""


class Damaged(UserError):
    """A stored file is not as it was written."""


class StorageError(UserError):
    """The storage is full or refuses access. Once that is mended, the same command works."""


class Diverged(UserError):
    """The loss is not finite."""


class Interruption(UserError):
    """A fault that is nobody's mistake, such as a lost peer, stopped the job. A retry may work."""

    status = 1


class Terminated(Interruption):
    """The job was stopped by SIGTERM."""

    status = 128 + signal.SIGTERM


def report(error: UserError) -> int:
    """Show the error, and return the exit status."""
    line = "prectr: " + " ".join(str(error).splitlines())
    if (path := os.environ.get(ERROR_FILE)) and not isinstance(error, Interruption):
        with open(path, "a", encoding="utf-8") as file:
            print(line, file=file)
    elif not isinstance(error, Terminated) or os.environ.get("RANK", "0") == "0":
        print(line, file=sys.stderr, flush=True)
    return error.status


def abort(error: UserError) -> NoReturn:
    """End the process from any thread, whatever the main one waits for."""
    os._exit(report(error))


def quoted(text: str) -> str:
    """Quote a user's text, so that it is safe and short enough for a one-line message."""
    return json.dumps(text if len(text) <= 60 else text[:57] + "...", ensure_ascii=False)


def in_units(size: float) -> str:
    """Write a number of bytes in the largest unit that it fills."""
    power = min(max(1, (int(size).bit_length() - 1) // 10), 4)
    return f"{size / 1024**power:,.1f} {'KMGT'[power - 1]}iB"


@contextmanager
def system_refusals() -> Iterator[None]:
    """Turn the system's refusals, such as an unreadable file or a full disk, into `UserError`."""
    try:
        yield
    except OSError as error:
        if not error.strerror:
            raise
        raise refusal(error) from error


def refusal(error: OSError) -> UserError:
    place = f"{error.filename}: " if error.filename else ""
    return StorageError(f"{place}{error.strerror}.")
