"""Failures that the user can mend."""

import json
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Names the place, the cause and the way out. It is shown as one line, with exit status 2."""


def quoted(text: str) -> str:
    """A user's text, made safe and short enough for a one-line message."""
    return json.dumps(text if len(text) <= 60 else text[:57] + "...", ensure_ascii=False)


@contextmanager
def system_refusals() -> Iterator[None]:
    """A file that may not be read, or a full disk, is also for the user to mend."""
    try:
        yield
    except OSError as error:
        if not error.strerror:
            raise
        place = f"{error.filename}: " if error.filename else ""
        raise UserError(f"{place}{error.strerror}.") from error
