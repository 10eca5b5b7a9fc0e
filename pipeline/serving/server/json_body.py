"""Parsing a large JSON body in pieces.

One call of a parser holds Python's lock to its end, and no health check is answered meanwhile.
Finding where to cut also finds a value that is too large, before any of it is parsed.
"""

import re
from typing import Any

import numpy as np
from pydantic_core import from_json

from prectr.pipeline.errors import quoted
from prectr.pipeline.serving.server.limits import (
    MAX_JSON_VALUES,
    MAX_KEYS,
    MAX_VALUE_BYTES,
    Refusal,
    bad_value,
)

Path = tuple[str | int, ...]

_GAP = rb"[ \t\r\n]{0,65536}+"
_SPACE, _KEY = re.compile(_GAP), re.compile(rb'("(?:[^"\\]|\\.){0,4096}+")' + _GAP + b":" + _GAP)
_MARKS = bytes(code in b'",[]{}' for code in range(256))
_STEPS = np.array([(code in b"[{") - (code in b"]}") for code in range(256)], np.int32)
_CLOSING = {b"[": b"]", b"{": b"}"}


class JsonBody:
    """Reads one body. Integers keep every digit, and NaN is a missing value."""

    def __init__(self) -> None:
        self._pieces: list[Any] = []

    def parse(self, body: bytes) -> dict[str, Any]:
        body = body.removeprefix(b"\xef\xbb\xbf")
        if len(body) <= MAX_VALUE_BYTES:
            content = _parsed(body)
        else:
            _check_count(body)
            content, end = self._container(body, _skip(body, 0), ())
            if end < len(body):
                raise _not_json(f"trailing characters at byte {end:,}")
        if type(content) is not dict:
            raise Refusal(422, "The body must be a JSON object.")
        return content

    def release(self) -> None:
        """Free what was parsed, which also holds the lock, one piece at a time."""
        while self._pieces:
            self._pieces.pop()

    def _container(self, body: bytes, at: int, path: Path) -> tuple[Any, int]:
        """Parse the large list or object that opens here. Return it, and where the rest starts."""
        if (opening := body[at : at + 1]) not in _CLOSING or not _may_be_large(path):
            raise _too_large(path)
        closing, is_list = _CLOSING[opening], opening == b"["
        found: Any = [] if is_list else {}
        while body[at : at + 1] != closing:
            start = _skip(body, at + 1)
            if (size := _whole_items(body[start : start + MAX_VALUE_BYTES])) is not None:
                piece, at = _parsed(opening + body[start : start + size] + closing), start + size
                if not piece and (found or body[at : at + 1] != closing):
                    raise _not_json(f"expected a value at byte {at:,}")
                self._pieces.append(piece)
            elif start + MAX_VALUE_BYTES >= len(body):
                raise _not_json("it ends too soon")
            elif is_list:
                item, at = self._container(body, start, (*path, len(found)))
                piece = [item]
            elif key := _KEY.match(body, start):
                item, at = self._container(body, key.end(), (*path, name := _parsed(key[1])))
                piece = {name: item}
            else:
                raise _not_json(f"expected a key at byte {start:,}")
            (found.extend if is_list else found.update)(piece)
            if not is_list and len(found) > MAX_KEYS:
                raise Refusal(422, f"An object of the body has more than {MAX_KEYS:,} keys.")
            if body[at : at + 1] not in (b",", closing):
                raise _not_json(f"expected a comma at byte {at:,}")
        return found, _skip(body, at + 1)


def _skip(body: bytes, at: int) -> int:
    while (space := _SPACE.match(body, at)) and space.end() > at:
        at = space.end()
    return at


def _whole_items(text: bytes) -> int | None:
    """Return the place of the bracket that closes these items, or else of their last comma."""
    text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    places = np.flatnonzero(np.frombuffer(text.translate(_MARKS), np.bool_))
    marks = np.frombuffer(text, np.uint8)[places]
    outside = ~np.logical_xor.accumulate(marks == ord('"'))
    depths = (_STEPS[marks] * outside).cumsum()
    if len(ends := places[depths < 0]):
        return int(ends[0])
    commas = places[outside & (depths == 0) & (marks == ord(","))]
    return int(commas[-1]) if len(commas) else None


def _may_be_large(path: Path) -> bool:
    match path:
        case () | ("rows" | "shared" | "inputs",) | ("rows" | "inputs", int()):
            return True
    return len(path) == 3 and path[::2] == ("inputs", "data")


def _too_large(path: Path) -> Refusal:
    cause = f"takes more than {MAX_VALUE_BYTES >> 10} KiB of JSON, which is the limit for a value."
    match path:
        case ("rows", int(row), str(column)):
            return bad_value(row, column, f"column {quoted(column)} {cause}")
        case ("shared", str(column)):
            return bad_value(None, column, f"column {quoted(column)} {cause}")
        case ():
            return _not_json("expected an object")
    return Refusal(422, f"The body's {quoted('.'.join(map(str, path)))} {cause}")


def _check_count(body: bytes) -> None:
    starts = range(0, len(body), MAX_VALUE_BYTES)
    marks = (body.count(mark, at, at + MAX_VALUE_BYTES) for at in starts for mark in b",[{")
    if sum(marks) > MAX_JSON_VALUES:
        raise Refusal(
            413,
            f"The body has more than {MAX_JSON_VALUES:,} values, lists and objects. Send fewer"
            " rows, or binary tensors.",
        )


def _parsed(text: bytes) -> Any:
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise Refusal(422, "The body's lists and objects are nested too deeply.") from None
        raise _not_json(str(error)) from None


def _not_json(cause: str) -> Refusal:
    return Refusal(400, f"The body is not JSON in UTF-8: {cause}.")
