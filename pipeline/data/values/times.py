"""Reading times as seconds since 1970 in UTC. What is no time reads as NaN."""

import re
import zoneinfo
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cache, lru_cache
from math import nan
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from prectr.pipeline.data.values.numbers import Numbers
from prectr.pipeline.data.values.text import PER_SECOND

DAY = 86_400
EPOCH = datetime(1970, 1, 1)
ISO = "iso"
EPOCH_UNITS = {f"epoch_{unit}": ticks for unit, ticks in PER_SECOND.items()}
"""The ticks in a second, for each format that counts from 1970."""
EXCEL = "excel"
"""The format of a spreadsheet's days since 30 December 1899."""
EXCEL_ROUNDING = 4.33
"""Rounding a day to four decimals moves its time by up to so many seconds."""
COUNTED = (*EPOCH_UNITS, EXCEL)
MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
ISO_DATE = r"(?P<Y>\d{4})(?P<mark>[-/])(?P<m>\d\d?)(?P=mark)(?P<d>\d\d?)(?P<bc> \(BC\))?"
FRACTION = r"(?P<f>\d{0,9}+)\d*+"

_LONGEST = 200
_FEW_OF_A_SHAPE = 16
_MONTH_NUMBERS = {month[:3]: number for number, month in enumerate(MONTHS, 1)}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_ANY_ZONE = (
    r"(?:(?i:z)|(?:(?i:gmt|utc))?(?P<sign>[-+])(?P<zH>\d\d?)(?::?(?P<zM>\d\d)(?::(?P<zS>\d\d))?)?"
    r"(?: \(?[A-Z]{3,5}\)?|\[[\w/+-]+\])?|(?P<zone>[A-Za-z][\w/+-]*))"
)
_ANY_CLOCK = (
    r"(?:(?:[Tt_:]|,?\s(?:at)?)\s*+(?P<H>\d\d?)"
    rf"(?::(?P<M>\d\d?)(?::(?P<S>\d\d?)(?:[.,]{FRACTION})?)?)?"
    rf"\s*+(?:(?P<p>(?i:[ap]))(?i:\.?m\.?)(?![A-Za-z]))?\s*+{_ANY_ZONE}?)?"
).replace(r"\s", "[\\s\xa0\u202f]")
_SHORTHANDS = {"c": "%x %X", "x": "%Y-%m-%d", "X": "%H:%M:%S", "T": "%X", "h": "%b"}


@lru_cache(maxsize=4096)
def start_of(year: int, month: int = 1) -> int:
    """Return the first second of a month. Month 13 is the next year's January."""
    return int(np.datetime64(12 * (year - 1970) + month - 1, "M").astype("M8[s]").astype(int))


RECENT = (start_of(1990), start_of(2100))
"""A count lies between these seconds in at most one unit, which is then taken to be certain."""
CALENDAR = (start_of(1), start_of(10_000) + DAY)


class TimeReader:
    """A reader of one strptime format and of ISO. Any time of day may follow a bare date.

    A format becomes a pattern, because the libraries' strptime reads neither such a time of day
    nor a zone's name. A format that is not strptime's raises ValueError.
    """

    ISO_PATTERN: ClassVar[str] = ISO_DATE + _ANY_CLOCK
    LAST_SECOND: ClassVar[int] = 60
    CODES: ClassVar[dict[str, str]] = {
        **{code: rf"(?P<{code}>\d{{1,2}}+)" for code in "ymdHIMSUWV"},
        **{code: rf"(?P<{code}>\d)" for code in "uw"},
        **{code: rf"(?P<f>\d{{1,{digits}}}+)" for code, digits in (("g", 3), ("f", 6), ("n", 9))},
        **dict.fromkeys("bB", f"(?P<b>(?i:{'|'.join([*MONTHS, 'sept', *_MONTH_NUMBERS])}))"),
        **dict.fromkeys("zZ", _ANY_ZONE),
        "Y": r"(?P<Y>\d{4})",
        "G": r"(?P<G>\d{1,4}+)",
        "j": r"(?P<j>\d{1,3}+)",
        "p": "(?P<p>(?i:[ap]))(?i:m)",
        "a": f"(?i:{'|'.join(day[:3] for day in _WEEKDAYS)})",
        "A": f"(?i:{'|'.join(_WEEKDAYS)})",
        "%": "%",
    }
    ZONE_HOURS: ClassVar[dict[str, int]] = {
        **{"utc": 0, "gmt": 0, "est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6},
        **{"pst": -8, "pdt": -7, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "wet": 0, "west": 1},
        **{"bst": 1, "msk": 3, "jst": 9, "kst": 9, "sgt": 8, "hkt": 8, "aest": 10, "aedt": 11},
    }

    def __init__(self, time_format: str) -> None:
        self._has_digits = bool(re.search("[0-9]", time_format))
        sources = [self.ISO_PATTERN]
        if time_format != ISO and time_format not in COUNTED:
            sources.insert(0, rf"\s*+{self.with_clock(self._translated(time_format))}\s*+")
        try:
            self._patterns = [re.compile(source, re.ASCII) for source in sources]
        except re.error as error:
            raise ValueError(time_format) from error

    @classmethod
    @lru_cache(maxsize=256)
    def of(cls, time_format: str) -> "TimeReader":
        return cls(time_format)

    def _translated(self, time_format: str) -> str:
        source = ""
        for part in re.findall(r"%-?.?|\s+|[^%\s]+", time_format, re.DOTALL | re.ASCII):
            code = part[1:].removeprefix("-")
            if part[0] != "%":
                source += r"\s++" if part.isspace() and part.isascii() else re.escape(part)
            elif code in _SHORTHANDS:
                source += self._translated(_SHORTHANDS[code])
            elif code in self.CODES:
                source += self.CODES[code]
            else:
                raise ValueError(time_format)
        return source

    def with_clock(self, source: str) -> str:
        # pandas writes 20240102 as 20240102.0 in a column with gaps.
        has_clock = re.search("<([HIMSfp]|sign)>", source)
        return source + r"(?:\.(?P<tenth>\d))?" + ("" if has_clock else _ANY_CLOCK)

    def read(self, text: str) -> float:
        for pattern in self._patterns if len(text) <= _LONGEST else ():
            if found := pattern.fullmatch(text):
                whole, fraction, valid = self._wall_clock(found, lambda g, at=found: int(at[g]))
                zone = found["zone"] if "zone" in pattern.groupindex else None
                offset = self.offset(zone.lower(), int(whole)) if valid and zone else 0
                if valid and offset is not None:
                    return float(joined(whole - offset, fraction) if fraction else whole - offset)
        return nan

    def offset(self, zone: str, wall_clock: int) -> int | None:
        """Return a zone's seconds east of UTC. An hour that comes twice is the later one."""
        if zone in self.ZONE_HOURS:
            return 3600 * self.ZONE_HOURS[zone]
        if zone not in _regions():
            return None
        region = zoneinfo.ZoneInfo(_regions()[zone])
        moment = EPOCH + timedelta(seconds=min(max(wall_clock, -6e10), 2.5e11))
        offsets = (region.utcoffset(moment.replace(fold=fold)) or timedelta() for fold in (0, 1))
        return int(min(offsets).total_seconds())

    def _wall_clock(self, found: re.Match[str], digits: Callable[..., Any]) -> tuple[Any, ...]:
        """Return the seconds, their fraction, and whether they are valid, before any named zone.

        `digits` gives a group's number: an int for one text, or an array for texts of one shape.
        """
        parts = {name: text for name, text in found.groupdict().items() if text}

        def number(name: str, default: Any = 0) -> Any:
            return digits(name) if name in parts else default

        midnight, valid = _date(parts, number)
        hour, minute, second = number("H", number("I")), number("M"), number("S")
        fraction = number("f") / 10 ** len(parts.get("f", ""))
        if "I" in parts:
            valid &= (hour >= 1) & (hour <= 12)
        if "p" in parts:
            valid &= hour <= 12
            hour = hour % 12 + 12 * (parts["p"] in "pP")
        ends_day = (hour == 24) & (minute + second + fraction == 0) & ("mark" in parts)
        valid &= ((hour < 24) | ends_day) & (minute < 60) & (second <= self.LAST_SECOND)
        valid &= number("tenth") == 0
        offset = 3600 * number("zH") + 60 * number("zM") + number("zS")
        whole = midnight + 3600 * hour + 60 * minute + second
        return whole + (offset if parts.get("sign") == "-" else -offset), fraction, valid

    def read_alike(self, texts: pa.Array) -> Numbers:
        """Read at once the texts that share their shape with many others, and leave NaN elsewhere.

        A shape is a text with every digit made 0. Patterns do not tell digits apart, so all texts
        of a shape have each group in the same place.
        """
        found = np.full(len(texts), nan)
        if self._has_digits or len(texts) < _FEW_OF_A_SHAPE:
            return found
        texts = texts.fill_null("")
        _, offsets, content = texts.buffers()
        starts = np.frombuffer(offsets, np.int64)[texts.offset :]
        codes = np.frombuffer(content or b"", np.uint8)
        zeroed = pa.py_buffer(codes.tobytes().translate(bytes.maketrans(b"123456789", b"0" * 9)))
        buffers = [None, offsets, zeroed]
        shapes = pa.Array.from_buffers(texts.type, len(texts), buffers, 0, texts.offset)
        shapes = shapes.dictionary_encode()
        indices = shapes.indices.to_numpy()
        order, counts = indices.argsort(kind="stable"), np.bincount(indices)
        ends = counts.cumsum()
        for index in np.flatnonzero(counts >= _FEW_OF_A_SHAPE):
            rows = order[ends[index] - counts[index] : ends[index]]
            found[rows] = self._read_shape(shapes.dictionary[index].as_py(), codes, starts[rows])
        return found

    def _read_shape(self, shape: str, codes: Any, starts: Any) -> Any:
        matches = (pattern.fullmatch(shape) for pattern in self._patterns if len(shape) <= _LONGEST)
        if not (found := next(filter(None, matches), None)):
            return nan
        hours = self.ZONE_HOURS.get((found.groupdict().get("zone") or "utc").lower())
        if hours is None:
            return nan

        @lru_cache
        def digits(name: str) -> Any:
            first, number = len(shape[: found.start(name)].encode()), np.zeros(len(starts), int)
            for place in range(first, first + len(found[name])):
                number *= 10
                number += codes[place:].take(starts) - ord("0")
            return number

        whole, fraction, valid = self._wall_clock(found, digits)
        return np.where(valid, joined(whole - 3600 * hours, fraction), nan)


def _date(parts: dict[str, str], number: Callable[..., Any]) -> tuple[Any, Any]:
    """Return the first second of a date, and whether there is such a date."""
    year = 1900 + number("y") + 100 * (number("y") < 69) if "y" in parts else number("Y", 1900)
    year = 1 - year if "bc" in parts else year
    if "d" not in parts and not parts.keys().isdisjoint("GjUWV"):
        codes = "".join(code for code in "GjUWVuw" if code in parts)
        midnight = np.vectorize(_numbered_day, [float])(codes, year, *map(number, codes))
        return midnight, midnight == midnight
    month = _MONTH_NUMBERS[parts["b"][:3].lower()] if "b" in parts else number("m", 1)
    start, end = _bounds(12 * year + month)
    midnight = start + DAY * (number("d", 1) - 1)
    return midnight, (month >= 1) & (month <= 12) & (midnight >= start) & (midnight < end)


def _bounds(month: Any) -> tuple[Any, Any]:
    """Return when a month starts and ends, or each of an array. 1 is January of the year 0."""
    if isinstance(month, int):
        return start_of(0, month), start_of(0, month + 1)
    first = month.min()
    starts = (np.datetime64("0000-01") + np.arange(first - 1, month.max() + 1)).astype("M8[s]")
    return starts.view(int)[month - first], starts.view(int)[month - first + 1]


@lru_cache(maxsize=4096)
def _numbered_day(codes: str, year: int, *numbers: int) -> float:
    """Read a day of the year or a week, which without a weekday stands for its first day."""
    is_iso = "G" in codes or "V" in codes
    parts = {"G": year, "V": 1, "u": 1} if is_iso else {"Y": year, "w": int("W" in codes)}
    parts |= zip(codes, numbers, strict=True)
    try:
        moment = datetime.strptime(" ".join(map(str, parts.values())), "%" + " %".join(parts))
    except ValueError:
        return nan
    return (moment - EPOCH).total_seconds()


@cache
def _regions() -> dict[str, str]:
    """Only a listed name is opened, since a zone's key is a path."""
    return {key.lower(): key for key in zoneinfo.available_timezones() - {"localtime"}}


def joined(whole: Any, fraction: Any) -> Any:
    """Add a fraction that may not round up, or the last moment of 9999 would be in the next day."""
    return np.minimum(whole + fraction, np.nextafter(whole + 1.0, -np.inf))


def certain_unit(count: Any) -> Any:
    """Return the ticks in a second by which a count, or each of an array, is recent, or else 0."""
    low, high = RECENT
    return sum(
        t * ((count >= 1.0 * low * t) & (count < 1.0 * high * t)) for t in PER_SECOND.values()
    )


def from_epoch(count: Any, ticks: Any, bounds: tuple[float, float] = CALENDAR) -> Any:
    """Return the seconds of a count, or of each of an array, with so many ticks in a second."""
    with np.errstate(invalid="ignore", over="ignore"):
        whole, micros = np.divmod(np.rint(count * (1e6 / ticks)), 1e6)
        return np.where(
            (whole >= bounds[0]) & (whole < bounds[1]), joined(whole, micros / 1e6), nan
        )


def from_excel(days: Any) -> Any:
    """Return the seconds of a spreadsheet's day, or of each of an array. 45000.7083 is at 17:00."""
    with np.errstate(invalid="ignore", over="ignore"):
        seconds = (np.asarray(days) - 25_569) * DAY
        minutes = 60 * np.rint(seconds / 60)
        is_rounded = (np.round(days, 4) == days) & (np.abs(seconds - minutes) < EXCEL_ROUNDING)
        return from_epoch(np.where(is_rounded, minutes, np.rint(seconds)), 1)


def from_typed(moments: pa.Array) -> Numbers:
    """Return the seconds of Arrow's timestamps or dates."""
    moments = moments.cast(pa.timestamp("s")) if pa.types.is_date(moments.type) else moments
    ticks = PER_SECOND[moments.type.unit]
    whole, rest = np.divmod(moments.view(pa.int64()).fill_null(0).to_numpy(), ticks)
    is_valid = np.asarray(moments.is_valid()) & (whole >= CALENDAR[0]) & (whole < CALENDAR[1] - DAY)
    return np.where(is_valid, joined(whole, rest / ticks), nan)


def from_datetime(moment: datetime) -> float:
    """Return the seconds of a moment, which is in UTC unless it has a zone."""
    since = moment.replace(tzinfo=None) - EPOCH - (moment.utcoffset() or timedelta())
    return float(joined(since.days * DAY + since.seconds, since.microseconds / 1e6))
