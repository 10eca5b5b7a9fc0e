"""Any value has one text, which is all that the rules and the vocabulary see of it.

`text_of` defines it. Stored vocabularies hold these texts, so the text of a type may never change.
"""

import datetime
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, cast

import numpy as np

from prectr.pipeline.data.values.days import DAY, date_of

LIST_MARK = "\x1f"
"""In the text of a list, this stands before each value."""
NULL_MARK = "\x1d"
"""In the text of a list, this keeps the place of a missing value."""
UNIT_MARK = "\x1e"
"""In the text of a duration, this stands between the count and its unit."""
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_LARGEST_WHOLE = 1e30
_FIRST_DAY = datetime.date(1970, 1, 1).toordinal()
_MICROSECOND = datetime.timedelta(microseconds=1)
_LISTS = (list, tuple, set, frozenset, np.ndarray, range)
_NEEDS_QUOTES = re.compile(r"""\A\s|\s\Z|\A(null)?\Z|[\\"'(),:=\[\]{}]""", re.ASCII | re.IGNORECASE)
_DURATION = re.compile(rf"(?<![0-9])(-?[0-9]{{1,30}}){UNIT_MARK}([mun]?s)")
_BYTES = [chr(b) if 32 <= b < 127 and chr(b) not in "\\'\"" else f"\\x{b:02X}" for b in range(256)]


class Pairs(list[tuple[Any, Any]]):
    """These are the entries of a map, which unlike a plain list is known to be one when empty."""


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
    if isinstance(value, Pairs) or (isinstance(value, np.ndarray) and not value.ndim):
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
        return None if np.isnat(value) else _numpy_time(value)
    # pandas is no dependency, so its scalars are known by name.
    name = type(value).__name__
    if name in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return _python_time(value)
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


def _python_time(value: Any) -> str:
    if isinstance(value, datetime.timedelta):
        if hasattr(value, "to_timedelta64"):
            return _numpy_time(value.to_timedelta64())
        return duration_text(value // _MICROSECOND, "us")
    if not hasattr(value, "hour"):
        return date_text(value.toordinal() - _FIRST_DAY)
    seconds = 3600 * value.hour + 60 * value.minute + value.second
    nanoseconds = seconds * 10**9 + value.microsecond * 1000 + getattr(value, "nanosecond", 0)
    if isinstance(value, datetime.time):
        return clock_text(nanoseconds)
    nanoseconds += (value.toordinal() - _FIRST_DAY) * DAY * 10**9
    if (offset := value.utcoffset()) is None:
        return timestamp_text(nanoseconds)
    return timestamp_text(nanoseconds - offset // _MICROSECOND * 1000) + "+00"


def _numpy_time(value: Any) -> str:
    unit, is_date = np.datetime_data(value.dtype)[0], isinstance(value, np.datetime64)
    if is_date and unit in ("Y", "M", "W", "D"):
        return date_text(int(value.astype("M8[D]").astype(np.int64)))
    unit = unit if unit in PER_SECOND else "s"
    count = int(value.astype(f"{value.dtype.kind}8[{unit}]").astype(np.int64))
    if is_date:
        return timestamp_text(count * (10**9 // PER_SECOND[unit]))
    return duration_text(count, unit)


def duration_text(count: int, unit: str) -> str:
    return f"{count}{UNIT_MARK}{unit}"


def date_text(days: int) -> str:
    year, month, day = date_of(days)
    return f"{year if year > 0 else 1 - year:04}-{month:02}-{day:02}" + " (BC)" * (year < 1)


def clock_text(nanoseconds: int) -> str:
    seconds, fraction = divmod(nanoseconds, 10**9)
    whole = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{whole}.{fraction:09}".rstrip("0") if fraction else whole


def timestamp_text(nanoseconds: int) -> str:
    days, rest = divmod(nanoseconds, DAY * 10**9)
    return f"{date_text(days)} {clock_text(rest)}"


def without_units(text: str) -> str:
    """Write each duration in a text as the bare count that a Parquet file stores."""
    return _DURATION.sub(r"\1", text)


def in_seconds(text: str) -> str:
    """Write each duration in a text as its seconds, which do not depend on the unit."""
    return _DURATION.sub(lambda found: text_of(int(found[1]) / PER_SECOND[found[2]]) or "", text)
