"""The one text of any value, by which a category is known.

`text_of` defines it. Stored vocabularies hold these texts, so the text of a type may never change.
"""

import datetime
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, cast

import numpy as np

LIST_MARK = "\x1f"
"""What stands before each value in the text of a list."""
NULL_MARK = "\x1d"
"""A missing value in the text of a list."""
NULL_TEXT = "\\N"
"""How Hive, MySQL and PostgreSQL write a missing value."""
UNIT_MARK = "\x1e"
"""What stands between the count and its unit in the text of a duration."""
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_LARGEST_WHOLE = 1e30
_LISTS = (list, tuple, set, frozenset, np.ndarray, range)
_NEEDS_QUOTES = re.compile(r"""\A\s|\s\Z|\A(null)?\Z|[\\"'(),:=\[\]{}]""", re.ASCII | re.IGNORECASE)
DURATION = re.compile(rf"(?<![0-9])(-?[0-9]{{1,30}}){UNIT_MARK}([mun]?s)")
_BYTES = [chr(b) if 32 <= b < 127 and chr(b) not in "\\'\"" else f"\\x{b:02X}" for b in range(256)]


class MapEntries(list[tuple[Any, Any]]):
    """The entries of a map, which unlike a plain list is known to be one when empty."""


def text_of(value: Any) -> str | None:
    """Return the text of a Python, NumPy or pandas value, or None if the value is missing."""
    kind = type(value)
    if kind is str or value is None:
        return value  # type: ignore[no-any-return]
    if kind is int:
        return str(value)
    if isinstance(value, (float, np.floating, Decimal)):
        if value.is_nan() if isinstance(value, Decimal) else value != value:
            return None
        # An integer column with gaps is often stored as floats. 1e16 must read as its digits.
        if abs(float(value)) < _LARGEST_WHOLE and value == int(value):
            return str(int(value))
        return _fraction(value)
    if isinstance(value, _LISTS) and (items := _items(value)) is not None:
        return LIST_MARK + LIST_MARK.join(
            NULL_MARK if t is None else t for t in map(text_of, items)
        )
    return _single(value)


def _items(value: Any) -> list[Any] | None:
    """Return a list's values, or None for what only looks like one, such as a map's pairs."""
    if isinstance(value, MapEntries) or (isinstance(value, np.ndarray) and not value.ndim):
        return None
    items = sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)
    is_map = items and all(type(item) is tuple and len(item) == 2 for item in items)
    return None if is_map else items


def _fraction(value: Any) -> str:
    if isinstance(value, Decimal):
        return format(value, "f" if abs(value.adjusted()) < 100 else "")
    return repr(shortest(value) if isinstance(value, (np.float32, np.float16)) else float(value))


def shortest(value: Any) -> float:
    """Return the number with the fewest digits that is the same float32: 0.1 for 0.100000001."""
    return float(np.format_float_scientific(np.float32(value)))


def _single(value: Any) -> str | None:
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return "".join(map(_BYTES.__getitem__, bytes(value)))
    if isinstance(value, np.ndarray) and not value.ndim:
        return text_of(value[()])
    if isinstance(value, np.datetime64 | np.timedelta64):
        return None if np.isnat(value) else _time(value)
    # pandas is no dependency, so its scalars are known by name.
    name = type(value).__name__
    if name in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return _time(value)
    if name == "Period":
        return str(value.ordinal)
    if name == "Interval":
        value = {"left": value.left, "right": value.right}
    if isinstance(value, Mapping):
        pairs = (f"{_quoted(str(key))}: {_inner(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, _LISTS):
        return "{" + ", ".join("=".join(map(_inner, pair)) for pair in cast(Any, value)) + "}"
    return str(value)


def _inner(value: Any) -> str:
    """Return the text of a value inside a struct or a map."""
    if isinstance(value, float | np.floating | Decimal):
        return _fraction(value)
    if isinstance(value, _LISTS) and (items := _items(value)) is not None:
        return "[" + ", ".join(map(_inner, items)) + "]"
    text = None if value is None else _single(value)
    if text is None:
        return "NULL"
    is_nested = isinstance(value, (Mapping, *_LISTS))
    return _quoted(text) if not is_nested and _NEEDS_QUOTES.search(text) else text


def _quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _time(value: Any) -> str:
    """Write a time as Arrow's cast does, in UTC and without trailing zeros."""
    if hasattr(value, "to_timedelta64"):
        value = value.to_timedelta64()
    if isinstance(value, datetime.timedelta):
        return f"{value // datetime.timedelta(microseconds=1)}{UNIT_MARK}us"
    if isinstance(value, np.timedelta64):
        unit = unit if (unit := np.datetime_data(value.dtype)[0]) in PER_SECOND else "s"
        return f"{value.astype(f'm8[{unit}]').astype(np.int64)}{UNIT_MARK}{unit}"
    zone = ""
    if isinstance(value, datetime.time):
        value = value.replace(tzinfo=None)
    elif isinstance(value, datetime.datetime) and (offset := value.utcoffset()) is not None:
        exact, zone = getattr(value, "asm8", None), "+00"
        value = _utc(value, offset) if exact is None else exact
    if isinstance(value, np.datetime64):
        value = value + np.timedelta64(0, "s" if "T" in str(value) else "D")
    text = str(value).replace("T", " ")
    return (text.rstrip("0").rstrip(".") if "." in text else text) + zone


def _utc(value: datetime.datetime, offset: datetime.timedelta) -> np.datetime64:
    """NumPy's years go on past 9999, which a sentinel reaches in another zone."""
    return np.datetime64(value.replace(tzinfo=None)) - np.timedelta64(offset)


def in_seconds(text: str) -> str:
    """Write each duration in a text as its seconds, which do not depend on the unit."""
    return DURATION.sub(lambda found: text_of(int(found[1]) / PER_SECOND[found[2]]) or "", text)
