"""The rules by which a column of version 1 reads its values. It keeps them, and so its ids."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from functools import partial
from itertools import combinations
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Discriminator, Tag

from prectr.modules.schema import UNKNOWN
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.derived import HistoryColumn, OrderColumn, TimesColumn
from prectr.pipeline.data.encoding.sequences import SequenceColumn
from prectr.pipeline.data.encoding.vectors import VectorColumn
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.data.values import numbers, spellings, times
from prectr.pipeline.data.values.arrays import texts_of
from prectr.pipeline.data.values.cells import Cells
from prectr.pipeline.data.values.text import DURATION, LIST_MARK, PER_SECOND, UNIT_MARK, text_of

_WHOLE = re.compile(r"(-?[0-9]+)\.0")
_SPECIAL_TIMES = {"epoch": 0.0, "infinity": math.inf, "-infinity": -math.inf}
_REGIONS = {
    **{"act": "Australia/Darwin", "aet": "Australia/Sydney", "agt": "America/Buenos_Aires"},
    **{"art": "Africa/Cairo", "ast": "America/Anchorage", "bet": "America/Sao_Paulo"},
    **{"bst": "Asia/Dhaka", "cat": "Africa/Maputo", "cnt": "America/St_Johns"},
    **{"cst": "America/Chicago", "ctt": "Asia/Shanghai", "eat": "Africa/Nairobi"},
    **{"ect": "Europe/Paris", "iet": "America/Indianapolis", "ist": "Asia/Kolkata"},
    **{"jst": "Asia/Tokyo", "mit": "Pacific/Apia", "net": "Asia/Yerevan"},
    **{"nst": "Pacific/Auckland", "plt": "Asia/Karachi", "pnt": "America/Phoenix"},
    **{"prt": "America/Puerto_Rico", "pst": "America/Los_Angeles"},
    **{"sst": "Pacific/Guadalcanal", "vst": "Asia/Ho_Chi_Minh"},
}
_MOST_GUESSED = 4
_PROBED = 16


class _DuckDbTimes(times.TimeReader):
    """Times as DuckDB reads them, to which an abbreviation is a region with summer time."""

    ISO_PATTERN = times.ISO_DATE + (
        r"(?:[ T]\s*+(?P<H>\d{1,9}):(?:(?P<M>\d\d?+)(?::(?:(?P<S>\d\d?+)"
        rf"(?:\.{times.FRACTION})?|\Z))?(?:Z|(?: (?i:gmt|utc)(?=[-+])|(?=[-+]\d\d(?:\d\d)?(?!\d)))"
        r"(?P<sign>[-+])(?P<zH>\d\d?)(?::?(?P<zM>\d\d)(?::(?P<zS>\d\d))?)?"
        r"| (?P<zone>[\w/+-]+))?\s*+)?)?"
    )
    LAST_SECOND = 59
    CODES = times.TimeReader.CODES | {
        "Y": r"(?P<Y>\d{1,4}+)",
        "b": f"(?P<b>(?i:{'|'.join(month[:3] for month in times.MONTHS)}))",
        "B": f"(?P<b>(?i:{'|'.join(times.MONTHS)}))",
        "z": r"(?P<sign>[-+])(?P<zH>\d\d)(?::?(?P<zM>\d\d))?(?::(?P<zS>\d\d))?",
        "Z": r"\s*+(?P<zone>[\w/+:-]++)",
    }
    ZONE_HOURS: ClassVar[dict[str, int]] = {"utc": 0, "gmt": 0}

    def with_clock(self, source: str) -> str:
        return source

    def offset(self, zone: str, wall_clock: int) -> int | None:
        return super().offset(_REGIONS.get(zone, zone).lower(), wall_clock)


class Version1Column(Column, frozen=True):
    """A column that joins fewer spellings, and tells apart types that Python's values do not."""

    version: Literal[1] = 1  # type: ignore[assignment]

    def rules(self) -> dict[str, Any]:
        return {name: rule for name, rule in super().rules().items() if name != "version"}

    def completed(self, vocabulary: Vocabulary) -> Self:
        """Whether a category held maps or lists was not stored, but its values tell."""
        if self.role != "category" or not len(vocabulary.values):  # An export stores both.
            return self
        firsts = {"holds_maps": "{", "holds_lists": LIST_MARK}
        held = {
            note: True for note, first in firsts.items() if len(vocabulary.starting_with(first))
        }
        return self.model_copy(update=held)

    def cells_of(self, values: Any, vocabulary: Vocabulary, place: str) -> Cells:
        if isinstance(values, list):
            values = [self._as_in_training(value, vocabulary) for value in values]
        return super().cells_of(values, vocabulary, place)

    def reads_typed(self, kind: pa.DataType) -> bool:
        """An edge may lie between a float32's text and the double that it widens to."""
        return kind != pa.float32() and super().reads_typed(kind)

    def _as_in_training(self, value: Any, vocabulary: Vocabulary) -> Any:
        """Restore the type that the edges or the vocabulary show the training files to have had.

        A file's float32 0.1 reaches Python as 0.10000000149011612, and a duration loses its unit.
        """
        if type(value) in (str, int, bool, type(None)):
            return value
        if self.is_parsed:
            if type(value) is timedelta:  # Nothing shows the unit, so it is reported as unreadable.
                return f"{value} (no unit)"
            return value if type(value) is not float or value in self.edges else _narrowed(value)
        if self.role == "bag" and (text_of(value) or "").startswith(LIST_MARK):
            return [self._as_in_training(item, vocabulary) for item in value]
        if self.hash_size:
            return _narrowed(value)
        for candidate in _candidates(value):
            if vocabulary.id_of(self.spelt(text_of(candidate) or "")) != UNKNOWN:
                return candidate
        return value

    def spelt(self, text: str) -> str:
        if UNIT_MARK in text:
            return DURATION.sub(r"\1", text)
        if text.endswith(".0") and (whole := _WHOLE.fullmatch(text)):
            return whole[1]
        return text.lower() if text in spellings.BOOLEANS else text

    def unbracketed(self, cell: str) -> str:
        return cell

    def read_number(self, cell: str) -> float:
        """A comma is only ever a decimal mark."""
        is_ambiguous = "," in cell and numbers.EITHER_WAY.fullmatch(cell[cell[0] in "+-" :])
        if is_ambiguous and not self.decimal_comma:
            return math.nan
        return _plain_number(cell.replace(",", "."))

    @property
    def time_reader(self) -> times.TimeReader:
        return _DuckDbTimes.of(self.time_format)

    def read_time(self, cell: str) -> float:
        is_epoch = self.time_format in times.EPOCH_UNITS
        if is_epoch and not math.isnan(count := _plain_number(cell)):
            return float(self.from_count(count))
        seconds = self.time_reader.read(cell)
        if is_epoch or self.time_format == times.ISO:
            return seconds
        return _SPECIAL_TIMES.get(cell.lower(), seconds)

    def from_count(self, count: Any) -> Any:
        return times.from_epoch(count, times.EPOCH_UNITS[self.time_format], (-9.2e12, 9.2e12))

    def misreading(self, cells: Cells) -> str | None:
        """A count since 1970 is read in training's unit alone."""
        if self.time_format not in times.EPOCH_UNITS:
            return None
        first = cells if isinstance(cells, list) else texts_of(cells.dictionary[:_PROBED]).tolist()
        counts = [numbers.read(str(cell)) for cell in first[:_PROBED]]
        units = [times.certain_unit(count) for count in counts if not math.isnan(count)]
        for name, ticks in times.EPOCH_UNITS.items():
            if name != self.time_format and 2 * units.count(ticks) > len(units):
                return (
                    f"was trained as {self.time_format}, but seems to hold {name}, so its times"
                    " are wrong. Convert them, or train again."
                )
        return None


def _kind(column: Column | dict[str, Any]) -> str:
    stored = column if isinstance(column, dict) else vars(column)
    if stored.get("version", 1) == 1:
        return "version 1"
    has_class = stored["role"] in ("sequence", "vector", "history", "times", "order")
    return stored["role"] if has_class else "other"


StoredColumn = Annotated[
    Annotated[Version1Column, Tag("version 1")]
    | Annotated[SequenceColumn, Tag("sequence")]
    | Annotated[VectorColumn, Tag("vector")]
    | Annotated[HistoryColumn, Tag("history")]
    | Annotated[TimesColumn, Tag("times")]
    | Annotated[OrderColumn, Tag("order")]
    | Annotated[Column, Tag("other")],
    Discriminator(_kind),
]
"""A column in `encoder.json`, which loads as the class that has its rules."""


def _plain_number(text: str) -> float:
    text = DURATION.sub(r"\1", text) if UNIT_MARK in text else text
    try:
        return float(text[text.startswith("+-") :]) if text.isascii() else math.nan
    except ValueError:
        return math.nan


def _candidates(value: Any) -> Iterator[Any]:
    yield value
    yield from (_inside(value, _narrowed), _inside(value, _bare))
    yield from (_inside(value, partial(_in_unit, unit)) for unit in PER_SECOND)
    if isinstance(value, Mapping):
        # pandas makes floats of a struct's integers, if any of them is missing.
        whole = [key for key, item in value.items() if type(item) is float and item.is_integer()]
        for count in range(1, min(len(whole), _MOST_GUESSED) + 1):
            for keys in combinations(whole[:_MOST_GUESSED], count):
                mended = {**value, **{key: int(value[key]) for key in keys}}
                yield from (mended, _inside(mended, _narrowed))


def _inside(value: Any, retype: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _inside(item, retype) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_inside(item, retype) for item in value)
    return retype(value)


def _narrowed(value: Any) -> Any:
    is_widened = type(value) is float and numbers.as_float32(value) == value
    return np.float32(value) if is_widened else value


def _bare(value: Any) -> Any:
    is_fraction = isinstance(value, Decimal) and value.is_finite() and 0 < abs(value) < 1
    return (text_of(value) or "").replace("0.", ".", 1) if is_fraction else value


def _in_unit(unit: str, value: Any) -> Any:
    if type(value) is not timedelta:
        return value
    count, rest = divmod(value // timedelta(microseconds=1) * PER_SECOND[unit], 10**6)
    return value if rest else count
