"""Reading numbers from text. Text that holds none reads as NaN."""

import re
import struct
from math import nan

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.pipeline.data.values.arrays import as_mask, content_of, is_number, matching, texts_of
from prectr.pipeline.data.values.text import DURATION, PER_SECOND, shortest

Numbers = NDArray[np.float64]

_SIGNS = "$¢£¤¥֏؋৳฿៛\u20a0-\u20c0﷼\uff04円元"
_CODES = "USD|EUR|GBP|JPY|CNY|RMB|INR|CHF|CAD|AUD|BRL|RUB|KRW|SEK|NOK|DKK|PLN|MXN|Rs\\.?|kr\\.?|zł"
_CURRENCY = f"(?:[A-Z]{{0,2}}[{_SIGNS}]|{_CODES})"
_GAP = "[ \xa0\u202f\u2009]"
_MINUS = "[-+\u2212]"
WRITTEN = (
    rf"(?P<open>\()?(?P<sign>{_MINUS})?(?:{_CURRENCY}{_GAP}?(?P<late>{_MINUS})?)?"
    rf"(?P<digits>[.,]?[0-9](?:[0-9.,'\u2019]|{_GAP}[0-9])*)(?P<power>[eE][-+]?[0-9]{{1,4}})?"
    rf"(?:{_GAP}?(?:{_CURRENCY}|(?P<percent>%)))?(?P<close>\))?"
).replace(r"\u2019", "\u2019")
"""A number with separators, currency or percent, for Python and for Arrow."""
_WRITTEN = re.compile(WRITTEN)
EITHER_WAY = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}")
_UNGROUPED = re.compile(r"[0-9]*[.,]?[0-9]*")
_GROUPED = re.compile(  # In India, groups have two digits but for the last.
    r"(?P<whole>[1-9][0-9]{0,2}(?P<mark>[^0-9])(?:[0-9]{3}(?P=mark)|(?<=,)[0-9]{2},)*[0-9]{3})"
    r"(?:(?!(?P=mark))[.,](?P<fraction>[0-9]*))?"
)
_LONGEST_WRITTEN = 400
SPAN = r"(-?[0-9]{1,9}) days?,? \+?([0-9]{1,2}):([0-9]{2}):([0-9]{2})(?:\.([0-9]{1,9}))?"
"""pandas and Python write a duration like this."""
_SPAN = re.compile(SPAN)


_FULL_WIDTH = {code + 0xFEE0: code for code in map(ord, "0123456789+-.,%")}
"""East Asian keyboards write these forms of the digits and their marks."""


def read(text: str, decimal_comma: bool = False, thousands: str = "") -> float:
    """Read a number as people write it.

    A spelling that can mean only one thing is read whatever the training rows had. For 1,250 and
    1.250, the arguments decide.
    """
    if "_" not in text and (thousands != "." or "." not in text) and text.isascii():
        try:
            return float(text)
        except ValueError:
            pass
    if len(text) > _LONGEST_WRITTEN:
        return nan
    if duration := DURATION.fullmatch(text):
        return int(duration[1]) / PER_SECOND[duration[2]]
    if not (found := _WRITTEN.fullmatch(text)):
        plain = text.translate(_FULL_WIDTH)
        return span_seconds(text) if plain == text else read(plain, decimal_comma, thousands)
    digits = _plain_digits(found["digits"], decimal_comma, thousands)
    signs = [sign for sign in found.group("open", "sign", "late") if sign]
    if digits is None or len(signs) > 1 or bool(found["open"]) != bool(found["close"]):
        return nan
    power = int((found["power"] or "e0")[1:]) - 2 * bool(found["percent"])
    return float(f"{'-' if signs and signs != ['+'] else ''}{digits}e{power}")


def _plain_digits(digits: str, decimal_comma: bool, thousands: str) -> str | None:
    if either := EITHER_WAY.fullmatch(digits):
        if either[1] == thousands:
            return digits.replace(thousands, "")
        return digits.replace(",", ".") if either[1] == "." or decimal_comma else None
    if _UNGROUPED.fullmatch(digits):
        return digits.replace(",", ".")
    if grouped := _GROUPED.fullmatch(digits):
        return f"{grouped['whole'].replace(grouped['mark'], '')}.{grouped['fraction'] or 0}"
    return None


def span_seconds(text: str) -> float:
    """Read a duration such as `1 days 02:00:00` as its seconds."""
    if not (found := _SPAN.fullmatch(text)):
        return nan
    days, hours, minutes, seconds = map(int, found.groups()[:4])
    whole = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return (whole * 10**9 + int((found[5] or "").ljust(9, "0"))) / 10**9


def read_plain(cells: pa.Array, mark: str = ".") -> Numbers:
    """Read typed numbers, or the texts of digits and the decimal `mark`, and leave NaN elsewhere.

    Arrow and Python both round such a text to the nearest double.
    """
    if is_number(cells.type):
        return np.array(cells.to_numpy(zero_copy_only=False), np.float64)
    texts = texts_of(cells)
    content = content_of(texts)
    if b"-" in content or mark.encode() in content:
        plain = matching(texts, rf"^-?[0-9]+([{mark}][0-9]+)?$")
    else:  # This is many times as fast as the pattern.
        plain = as_mask(pc.ascii_is_decimal(texts))
    chosen = texts if plain.all() else texts.filter(plain)
    if mark != ".":
        chosen = pc.replace_substring(chosen, mark, ".")
    found = np.full(len(texts), nan)
    found[plain] = chosen.cast(pa.float64()).to_numpy()
    return found


def as_float32(number: float) -> float:
    """Round to the nearest float32, or return NaN past its range."""
    return float(struct.unpack("f", struct.pack("f", number))[0]) if abs(number) < 3e38 else nan


def narrowed(number: float) -> float:
    """Undo the widening of a float32, by which `to_dict` makes 0.10000000149011612 of 0.1."""
    is_widened = as_float32(number) == number and not number.is_integer()
    return shortest(number) if is_widened else number
