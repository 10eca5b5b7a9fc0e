"""Times are read from text here, as seconds since 1970 in UTC. Other text reads as NaN."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import nan
from typing import Any

import numpy as np
import pyarrow as pa

from prectr.pipeline.data.values import zones
from prectr.pipeline.data.values.arrays import TEXT
from prectr.pipeline.data.values.days import DAY, days_of, weekday_of
from prectr.pipeline.data.values.numbers import Numbers
from prectr.pipeline.data.values.text import PER_SECOND

ISO = "iso"
EPOCH_UNITS = {f"epoch_{unit}": ticks for unit, ticks in PER_SECOND.items()}
"""Each epoch format counts this many ticks in a second."""
RECENT = (DAY * days_of(1990, 1, 1), DAY * days_of(2100, 1, 1))
"""A count lies between these seconds in at most one unit, which is then taken to be certain."""
CALENDAR = (DAY * days_of(1, 1, 1), DAY * days_of(10_000, 1, 2))

_LONGEST = 200
_FEW_OF_A_SHAPE = 16
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
_MONTH_NUMBERS = {month[:3]: number for number, month in enumerate(_MONTHS, 1)}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")

_FRACTION = r"(?P<f>\d{0,9}+)\d*+"
_OFFSET = r"(?P<sign>[-+])(?P<zH>\d\d)(?::?(?P<zM>\d\d))?"
_ANY_ZONE = (
    r"(?:(?i:z)|(?:(?i:gmt|utc))?(?P<sign>[-+])(?P<zH>\d\d?)(?::?(?P<zM>\d\d)(?::(?P<zS>\d\d))?)?"
    r"(?: \(?[A-Z]{3,5}\)?|\[[\w/+-]+\])?|(?P<zone>[A-Za-z][\w/+-]*))"
)
_ANY_CLOCK = (
    r"(?:(?:[Tt_:]|,?\s(?:at)?)\s*+(?P<H>\d\d?)"
    rf"(?::(?P<M>\d\d?)(?::(?P<S>\d\d?)(?:[.,]{_FRACTION})?)?)?"
    rf"\s*+(?:(?P<p>(?i:[ap]))(?i:\.?m\.?)(?![A-Za-z]))?\s*+{_ANY_ZONE}?)?"
).replace(r"\s", "[\\s\xa0\u202f]")
_ISO_DATE = r"(?P<Y>\d{4})(?P<mark>[-/])(?P<m>\d\d?)(?P=mark)(?P<d>\d\d?)(?P<bc> \(BC\))?"
_ISO_CLOCK_VERSION_1 = (
    r"(?:[ T]\s*+(?P<H>\d{1,9}):(?:(?P<M>\d\d?+)(?::(?:(?P<S>\d\d?+)"
    rf"(?:\.{_FRACTION})?|\Z))?(?:Z|(?: (?i:gmt|utc)(?=[-+])|(?=[-+]\d\d(?:\d\d)?(?!\d)))"
    r"(?P<sign>[-+])(?P<zH>\d\d?)(?::?(?P<zM>\d\d)(?::(?P<zS>\d\d))?)?"
    r"| (?P<zone>[\w/+-]+))?\s*+)?)?"
)
_CODES = {
    **{code: rf"(?P<{code}>\d{{1,2}}+)" for code in "ymdHIMSUWV"},
    **{code: rf"(?P<{code}>\d{{1,4}}+)" for code in "YG"},
    **{code: rf"(?P<{code}>\d)" for code in "uw"},
    **{code: rf"(?P<f>\d{{1,{digits}}}+)" for code, digits in (("g", 3), ("f", 6), ("n", 9))},
    "j": r"(?P<j>\d{1,3}+)",
    "p": "(?P<p>(?i:[ap]))(?i:m)",
    "b": f"(?P<b>(?i:{'|'.join(_MONTH_NUMBERS)}))",
    "B": f"(?P<b>(?i:{'|'.join(_MONTHS)}))",
    "a": f"(?i:{'|'.join(day[:3] for day in _WEEKDAYS)})",
    "A": f"(?i:{'|'.join(_WEEKDAYS)})",
    "z": _OFFSET + r"(?::(?P<zS>\d\d))?",
    "Z": r"\s*+(?P<zone>[\w/+:-]++)",
    "%": "%",
}
_ANY_MONTH = f"(?P<b>(?i:{'|'.join([*_MONTHS, 'sept', *_MONTH_NUMBERS])}))"
_CODES_VERSION_2 = _CODES | {
    "Y": r"(?P<Y>\d{4})",
    "b": _ANY_MONTH,
    "B": _ANY_MONTH,
    "z": _ANY_ZONE,
    "Z": _ANY_ZONE,
}
_SHORTHANDS = {
    "c": "%Y-%m-%d %H:%M:%S",
    "x": "%Y-%m-%d",
    "X": "%H:%M:%S",
    "T": "%H:%M:%S",
    "h": "%b",
}


@lru_cache(maxsize=256)
def patterns(time_format: str, version: int) -> tuple[re.Pattern[str], ...]:
    """Return the patterns to try in turn: the format's, and then ISO's, which every column reads.

    From version 2, any time of day may follow a format that has none. A format that is not
    strptime's raises ValueError.
    """
    sources = [_ISO_DATE + (_ISO_CLOCK_VERSION_1 if version == 1 else _ANY_CLOCK)]
    if time_format != ISO and time_format not in EPOCH_UNITS:
        source = _translated(time_format, _CODES if version == 1 else _CODES_VERSION_2)
        if version > 1:
            has_clock = re.search("<([HIMSfp]|sign)>", source)
            source += r"(?:\.(?P<tenth>\d))?" + ("" if has_clock else _ANY_CLOCK)
        sources.insert(0, rf"\s*+{source}\s*+")
    try:
        return tuple(re.compile(source, re.ASCII) for source in sources)
    except re.error as error:
        raise ValueError(time_format) from error


def _translated(time_format: str, codes: dict[str, str]) -> str:
    source = ""
    for part in re.findall(r"%-?.?|\s+|[^%\s]+", time_format, re.DOTALL | re.ASCII):
        code = part[1:].removeprefix("-")
        if part[0] != "%":
            source += r"\s++" if part.isspace() and part.isascii() else re.escape(part)
        elif code in _SHORTHANDS:
            source += _translated(_SHORTHANDS[code], codes)
        elif code in codes:
            source += codes[code]
        else:
            raise ValueError(time_format)
    return source


def read(text: str, time_format: str, version: int) -> float:
    """Read a date, with any time of day, as the format or ISO writes it."""
    for pattern in patterns(time_format, version) if len(text) <= _LONGEST else ():
        if found := pattern.fullmatch(text):
            whole, fraction, valid = _wall_clock(
                found, lambda name, at=found: int(at[name]), version
            )
            zone = found["zone"] if "zone" in pattern.groupindex else None
            offset = zones.offset(zone, whole, version) if valid and zone else 0
            if valid and offset is not None:
                return float(_joined(whole - offset, fraction))
    return nan


def _wall_clock(found: re.Match[str], digits: Callable[..., Any], version: int) -> tuple[Any, ...]:
    """Return the seconds, their fraction, and whether they are valid, before any named zone.

    `digits` gives a group's number: an int for one text, or an array for all texts of one shape.
    """
    parts = {name: text for name, text in found.groupdict().items() if text}

    def number(name: str, default: Any = 0) -> Any:
        return digits(name) if name in parts else default

    days, valid = _date(parts, number)
    hour, minute, second = number("H", number("I")), number("M"), number("S")
    fraction = number("f") / 10 ** len(parts.get("f", ""))
    if "I" in parts:
        valid &= (hour >= 1) & (hour <= 12)
    if "p" in parts:
        valid &= hour <= 12
        hour = hour % 12 + 12 * (parts["p"] in "pP")
    ends_day = (hour == 24) & (minute + second + fraction == 0) & ("mark" in parts)
    valid &= ((hour < 24) | ends_day) & (minute < 60) & (second < 60 + (version > 1))
    valid &= number("tenth") == 0  # pandas writes 20240102 as 20240102.0 in a column with gaps.
    offset = 3600 * number("zH") + 60 * number("zM") + number("zS")
    whole = DAY * days + 3600 * hour + 60 * minute + second
    return whole + (offset if parts.get("sign") == "-" else -offset), fraction, valid


def _date(parts: dict[str, str], number: Callable[..., Any]) -> tuple[Any, Any]:
    year = number("Y", 1900)
    if "y" in parts:
        year = 1900 + number("y") + 100 * (number("y") < 69)
    if "bc" in parts:
        year = 1 - year
    month = _MONTH_NUMBERS[parts["b"][:3].lower()] if "b" in parts else number("m", 1)
    days = days_of(year, month, number("d", 1))
    valid = (month >= 1) & (month <= 12) & (number("d", 1) >= 1)
    valid &= days < days_of(year, month + 1, 1)
    if "d" in parts:
        return days, valid
    if "j" in parts:
        days = days_of(year, 1, number("j"))
        return days, (number("j") >= 1) & (number("j") <= 366)
    if "V" in parts or "G" in parts:
        fourth = days_of(number("G", year), 1, 4)
        days = fourth - weekday_of(fourth) + 7 * (number("V", 1) - 1) + number("u", 1)
        return days, (number("V", 1) >= 1) & (number("V", 1) <= 53) & (number("u", 1) <= 7)
    if "W" in parts or "U" in parts:
        first, starts_on = days_of(year, 1, 1), int("W" in parts)
        week, into_week = number("W", number("U")), (number("w", starts_on) - starts_on) % 7
        return first + (starts_on - weekday_of(first)) % 7 + 7 * (week - 1) + into_week, week <= 53
    return days, valid


def _joined(whole: Any, fraction: Any) -> Any:
    """Add a fraction that may not round up, or the last moment of 9999 would be in the next day."""
    return np.minimum(whole + fraction, np.nextafter(whole + 1.0, -np.inf))


def read_alike(texts: pa.Array, time_format: str, version: int) -> Numbers:
    """Read at once the texts that share their shape with many others, and leave NaN elsewhere.

    A shape is a text with every digit made 0. Patterns do not tell digits apart, so all texts of a
    shape have each group in the same place.
    """
    found = np.full(len(texts), nan)
    if re.search("[0-9]", time_format) or len(texts) < _FEW_OF_A_SHAPE:
        return found
    texts = texts.fill_null("")
    _, offsets, content = texts.buffers()
    starts = np.frombuffer(offsets, np.int64)[texts.offset :]
    codes = np.frombuffer(content or b"", np.uint8)
    zeroed = pa.py_buffer(codes.tobytes().translate(bytes.maketrans(b"123456789", b"0" * 9)))
    shapes = pa.Array.from_buffers(TEXT, len(texts), [None, offsets, zeroed], 0, texts.offset)
    shapes = shapes.dictionary_encode()
    indices = shapes.indices.to_numpy()
    order, counts = indices.argsort(kind="stable"), np.bincount(indices)
    ends = counts.cumsum()
    for index in np.flatnonzero(counts >= _FEW_OF_A_SHAPE):
        rows, shape = order[ends[index] - counts[index] : ends[index]], shapes.dictionary[index]
        found[rows] = _read_shape(
            shape.as_py(), codes, starts[rows], patterns(time_format, version), version
        )
    return found


def _read_shape(
    shape: str, codes: Any, starts: Any, tried: Sequence[re.Pattern[str]], version: int
) -> Any:
    matches = (pattern.fullmatch(shape) for pattern in tried if len(shape) <= _LONGEST)
    if not (found := next(filter(None, matches), None)):
        return nan
    offset = zones.fixed_offset(found.groupdict().get("zone") or "UTC", version)
    if offset is None:
        return nan

    @lru_cache
    def digits(name: str) -> Any:
        first, number = len(shape[: found.start(name)].encode()), np.zeros(len(starts), np.int64)
        for place in range(first, first + len(found[name])):
            number = 10 * number + (codes[starts + place] - ord("0"))
        return number

    whole, fraction, valid = _wall_clock(found, digits, version)
    return np.where(valid, _joined(whole - offset, fraction), nan)


def certain_unit(count: Any) -> Any:
    """Return the ticks in a second by which a count, or each of an array, is recent, or else 0."""
    low, high = RECENT
    return sum(
        t * ((count >= 1.0 * low * t) & (count < 1.0 * high * t)) for t in PER_SECOND.values()
    )


def from_epoch(count: Any, ticks: Any, version: int) -> Any:
    """Return the seconds of a count, or of each of an array, with so many ticks in a second."""
    low, high = (-9.2e12, 9.2e12) if version == 1 else CALENDAR
    with np.errstate(invalid="ignore", over="ignore"):
        whole, micros = np.divmod(np.rint(count * (1e6 / ticks)), 1e6)
        return np.where((whole >= low) & (whole < high), _joined(whole, micros / 1e6), nan)
