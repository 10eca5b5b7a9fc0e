"""Failures that the user can mend."""

import json


class UserError(Exception):
    """Names the place, the cause and the way out. It is shown as one line, with exit status 2."""


def quoted(text: str) -> str:
    """A user's text, made safe and short enough for a one-line message."""
    return json.dumps(text if len(text) <= 60 else text[:57] + "...", ensure_ascii=False)
