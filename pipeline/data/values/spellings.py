"""Choosing one of a category's many spellings, and splitting lists that are written as text."""

import json
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from math import isnan

import numpy as np

from prectr.pipeline.data.values import numbers, times
from prectr.pipeline.data.values.text import NULL_MARK, UNIT_MARK, in_seconds, text_of

BOOLEANS = ("True", "TRUE", "False", "FALSE")
"""How Python and spreadsheets write true and false."""
FLAG_PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"), ("off", "on"), ("n", "y"), ("f", "t"))
FLAGS = {word: state for pair in FLAG_PAIRS for state, word in enumerate(pair)}

_SETTLED_LETTERS = "\u02ff\u0400-\u0482\u3041-\u3096\u30a1-\u30ff\u4e00-\u9fff\uac00-\ud7a3"
"""Unicode's NFC changes no text of only Latin, Cyrillic, kana, Han and whole Hangul letters."""
_FRACTION = r"-?[0-9]*\.[0-9]+|-?[0-9](?:\.[0-9]+)?[eE][-+][0-9]{1,3}"
_MOMENT = r"(?:[0-9]{4}-[0-9]{2}-[0-9]{2}[ T])?[0-9]{2}:[0-9]{2}:[0-9]{2}"
_INTERVAL = r"\(([-+.0-9a-z]+), ([-+.0-9a-z]+)[\])]|\[([-+.0-9a-z]+), ([-+.0-9a-z]+)\)"
VARIANT = (
    rf"^(?:{_FRACTION}|{'|'.join(BOOLEANS)}|-0|{numbers.SPAN}|{_INTERVAL})$|^(?:{_MOMENT}|\{{)"
    rf"|\\x|[{UNIT_MARK}]|[^\x00-{_SETTLED_LETTERS}]"
)
"""A text without a match of this pattern is already in its one spelling."""
VARIANT_BYTES = b".:{,\\+-" + UNIT_MARK.encode() + bytes(range(128, 256))
"""Every match of that pattern holds one of these bytes, or is one of the BOOLEANS."""
BRACKETED = r"""^\[(?:[^\[\]]*|["'][\s\S]*)\]$"""
"""JSON, Python and NumPy write a list like this."""

_VARIANT = re.compile(VARIANT)
_BRACKETED = re.compile(BRACKETED.replace("$", r"\Z"))
_IS_FRACTION = re.compile(_FRACTION)
_IS_MOMENT = re.compile(rf"({_MOMENT})(?:\.([0-9]{{1,9}}))?(Z|[-+][0-9]{{2}}(?::?[0-9]{{2}})?)?")
_IS_INTERVAL = re.compile(_INTERVAL)
_ESCAPED_BYTES = re.compile(r"(?:\\x[0-9A-F]{2})+")
_PUNCTUATION = re.compile(r"([\[\]{}(),:=])")
_SAME_PUNCTUATION = {"[": "{", "]": "}", ":": "="}
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_WITH_COMMAS = re.compile(rf"{_QUOTED}|[^,\s][^,]*+", re.DOTALL)
_WITH_SPACES = re.compile(rf"{_QUOTED}|[^,\s]++", re.DOTALL)
_NULLS = ("null", "none", "nan")


def spelt(text: str) -> str:
    """Return the one spelling of all those that tools give the same value."""
    if text.isalnum() and text.isascii():
        return text.lower() if text in BOOLEANS else text
    if not _VARIANT.search(text):
        return text
    text = _ESCAPED_BYTES.sub(_decoded, in_seconds(text))
    text = unicodedata.normalize("NFC", text)
    if interval := _IS_INTERVAL.fullmatch(text):
        text = "{{left={},right={}}}".format(*filter(None, interval.groups()))
    if text.startswith("{") and text.endswith("}"):
        return "".join(map(_record_part, _PUNCTUATION.split(text)))
    if moment := _IS_MOMENT.fullmatch(text):
        return _moment(*moment.groups()) or text
    if not isnan(seconds := numbers.span_seconds(text)):
        text = text_of(seconds) or text
    return _number(text)


def _decoded(escaped: re.Match[str]) -> str:
    """Some writers store text as binary, whose letters are then escaped bytes."""
    with suppress(UnicodeError):
        if (text := bytes.fromhex(escaped[0].replace("\\x", "")).decode()).isprintable():
            return text
    return escaped[0]


def _number(text: str) -> str:
    """Spell a float as `text_of` does. The zeros of 1.50 and 01.5 stay, as they count in a code."""
    if text == "-0" or not _IS_FRACTION.fullmatch(text) or len(text) > 100:
        return "0" if text == "-0" else text
    whole, _, fraction = text.partition(".")
    if whole in ("", "-"):
        text = f"{whole}0.{fraction}"
    elif fraction and not fraction.strip("0"):
        return "0" if whole == "-0" else whole
    if "e" not in text.lower() and (text.endswith("0") or re.match("-?0[0-9]", text)):
        return text
    number = float(text)
    is_float = Decimal(repr(number)) == Decimal(text)
    return (text_of(numbers.narrowed(number)) or text) if is_float else text


def _moment(clock: str, fraction: str | None, zone: str | None) -> str | None:
    digits = (fraction or "").rstrip("0")
    if "-" not in clock:
        return None if zone else f"{clock}.{digits}".rstrip(".")
    if isnan(seconds := times.TimeReader.of(times.ISO).read(clock + (zone or ""))):
        return None
    whole = np.datetime64(int(seconds), "s")
    return f"{text_of(whole)}.{digits}".rstrip(".").removesuffix(" 00:00:00")


def _record_part(part: str) -> str:
    """Structs, maps, Python's dicts and JSON's objects differ only in punctuation and quotes."""
    word = part.strip(" '\"\\").removesuffix("+00")
    if word.lower() in _NULLS:
        return "null"
    return _SAME_PUNCTUATION.get(word) or (word.lower() if word in BOOLEANS else _number(word))


def bracketed_items(text: str) -> list[str] | None:
    """Return the values of a list such as [1, 2], ['a', 'b'] or [1 2], or None for other text."""
    if not _BRACKETED.match(text):
        return None
    inside, items = text[1:-1], []
    is_spaced = "," not in inside or inside.startswith(("'", '"'))
    for item in (_WITH_SPACES if is_spaced else _WITH_COMMAS).findall(inside):
        if len(item) > 1 and item[0] == item[-1] and item[0] in "'\"":
            items.append(_unescaped(item) if "\\" in item else item[1:-1])
        elif item.rstrip().lower() in _NULLS:
            items.append(NULL_MARK)
        else:
            items.append(item.rstrip().removesuffix("." if is_spaced else ""))  # NumPy's 1.
    return items


def _unescaped(item: str) -> str:
    with suppress(ValueError):
        return str(json.loads(item).encode().decode())
    return re.sub(r"\\(['\"\\])", r"\1", item[1:-1])
