"""A column's rules, which turn one cell into the tokens of its fields and are stored with it."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from datetime import datetime, timedelta
from hashlib import md5
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from prectr.modules.fields.base import Field
from prectr.modules.fields.counts import Counts
from prectr.modules.fields.multi_hot import MultiHotField
from prectr.modules.fields.number import NumberField
from prectr.pipeline.data.encoding.digests import digest_of
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.data.values import numbers, spellings, times
from prectr.pipeline.data.values.arrays import is_moment, is_number
from prectr.pipeline.data.values.cells import SPACES, Cells, cells_of
from prectr.pipeline.data.values.text import LIST_MARK, NULL_MARK
from prectr.pipeline.data.values.times import DAY, TimeReader
from prectr.pipeline.errors import quoted

Role = Literal[
    "category", "bag", "number", "log", "time", "sequence", "vector", "history", "times", "order"
]
Token = str | None
"""None is the token of a missing value."""

MAX_BAG = 4096
AROUND_ITEMS = SPACES + NULL_MARK
"""What is trimmed from each value of a list."""
UNREADABLE = "?"
"""The token of text that is not the number or time that its column should hold."""
BLANKS = ("na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n")
"""In a number or time column, these words mean a missing value, in any case."""

_TIME_PARTS = ("weekday", "day_of_month", "hour_of_day", "is_weekend")
_CALENDAR_CYCLE = 146_097 * DAY
"""Dates and weekdays repeat after these 400 years, which brings any year into Python's range."""
_CERTAIN_DATES = ("%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y")
"""A date in one of these forms has one meaning, whichever form the training rows had."""
_SPANS_AWAY = 3
_YEARS_AWAY = 5


class BadCell(Exception):
    """A cell can have no id. The message follows the column's name in a sentence."""


class Column(BaseModel, frozen=True):
    """A column's role, and whatever the training rows showed of how its values are written."""

    is_derived: ClassVar[bool] = False
    """Whether a run with `--by` adds the column, which training's files therefore lack."""

    name: str
    role: Role
    version: Literal[2] = 2
    """The version of the rules. An earlier one loads as a subclass, in `migrations/values.py`."""
    time_format: str = times.ISO
    any_epoch_unit: bool = False
    """Whether a count is read in another unit than the format's, if that makes it a recent time."""
    decimal_comma: bool = False
    thousands: str = ""
    """The mark that separates thousands in a spelling such as 1,250, which could go either way."""
    words: tuple[str, ...] = ()
    """Texts that recurred among training's numbers or times, and so are tokens."""
    salt: str = ""
    """In an export, the `words` are digests under this salt, and their tokens are their places."""
    separator: str = "|"
    edges: tuple[float, ...] = ()
    """A number's bucket is the count of edges that it reaches."""
    piecewise: bool = False
    """Whether a number also gives its position in its bucket, to be embedded piecewise-linearly."""
    hash_size: int | None = None
    """If set, a category's or a bag's token is one of so many buckets."""
    width: int = 0
    """Training rows padded their digits with zeros to this width, so shorter ones lost some."""
    flag: tuple[str, ...] = ()
    """A flag's tokens for no and yes, however those are spelt."""
    second: "Column | None" = None
    """Another view of the same cells, with fields of its own, where the role was not certain."""
    suffix: str = ""
    """What follows the column's name in that of a second view's one field."""
    is_absent: bool = False
    """Whether the model does without the column, whose fields then always hold a missing value."""
    is_added: bool = False
    """Whether the column came in a warm start, when the interaction had been built without it."""

    inferred: bool = False
    """Whether the role was inferred, and not set by the user or a preset."""
    low: float | None = None
    high: float | None = None
    """Nearly all the sampled training values lie from `low` to `high`. Times are in seconds."""
    null_text: str = ""
    """A text that is a missing value, alone or in a bag."""
    holds_maps: bool = False
    """Whether an empty list is a value, since that is how Python gets an empty map from Arrow."""
    holds_lists: bool = False
    """Whether training had lists among single values, so that a whole list counts as one."""
    stored_type: str = ""
    """Arrow's name for the type of the values in the training files, if these had a plain one."""

    def rules(self) -> dict[str, Any]:
        """Return what decides the ids, without defaults, so that a new option changes nothing."""
        notes = {"inferred", "low", "high", "null_text", "holds_maps", "holds_lists"}
        notes.add("stored_type")
        rules = self.model_dump(exclude_defaults=True, exclude=notes) | {"version": self.version}
        return rules | {"second": self.second.rules()} if self.second else rules

    def with_second(self, view: "Column") -> Self:
        suffix = ".code" if view.role == "category" else f".{view.role}"
        return self.model_copy(update={"second": view.model_copy(update={"suffix": suffix})})

    def stored_as(self, kind: pa.DataType | None) -> Self:
        """Note the type of the column in a file, which for a list is that of its items."""
        while kind is not None and hasattr(kind, "value_type"):
            kind = kind.value_type
        try:
            name = str(pa.type_for_alias(str(kind))) if kind else ""
        except ValueError:
            name = ""
        second = self.second and self.second.stored_as(kind)
        return self.model_copy(update={"stored_type": name, "second": second})

    @property
    def views(self) -> list["Column"]:
        return [self, self.second] if self.second else [self]

    def completed(self, vocabulary: Vocabulary) -> Self:
        """Return a loaded column with any notes that only its vocabulary holds."""
        return self

    def cells_of(self, values: Any, vocabulary: Vocabulary, place: str) -> Cells:
        """Return the cells of values in memory: a list of Python's, or an Arrow array."""
        stays_typed = self.is_parsed and not self.second  # Each view reads a value its own way.
        return cells_of(values, self.name, place, self._as_float if stays_typed else None)

    def _as_float(self, value: Any) -> float | None:
        is_finite = type(value) in (float, int) and abs(value) < 1e300
        if self.role != "time":
            return float(value) if is_finite and self.thousands != "." else None
        if is_finite and self.time_format in times.COUNTED:
            return None if math.isnan(seconds := float(self.from_count(float(value)))) else seconds
        return times.from_datetime(value) if type(value) is datetime else None

    def reads_typed(self, kind: pa.DataType) -> bool:
        """Tell whether an Arrow type gives the number or the time without its text.

        pandas reads the text 1.196 as a float, also where its point marks thousands.
        """
        if self.role == "time":
            return is_moment(kind) or (is_number(kind) and self.time_format in times.COUNTED)
        return is_number(kind) and self.thousands != "."

    @property
    def field_names(self) -> list[str]:
        return [name for view in self.views for name in view.own_fields]

    @property
    def own_fields(self) -> list[str]:
        """The names of the fields, without those of a second view."""
        if self.role == "time":
            return [f"{self.name}.{part}" for part in _TIME_PARTS]
        return [self.name + self.suffix]

    @property
    def is_parsed(self) -> bool:
        """Say whether cells are read as numbers or times."""
        return self.role in ("number", "log", "time")

    def field(self, name: str, counts: Counts, numbers: Mapping[str, int]) -> Field:
        """Make one of the column's fields. `numbers` has the field of each column, by name."""
        if self.piecewise:
            return NumberField(name, counts, buckets=len(self.edges) + 1)
        return MultiHotField(name, counts) if self.role == "bag" else Field(name, counts)

    @property
    def fixed_tokens(self) -> list[str]:
        """The tokens that join the vocabulary however rare they are, so their ids are known."""
        return list(map(self._bucket_token, range(len(self.edges) + 1))) if self.piecewise else []

    def _bucket_token(self, bucket: int) -> str:
        # A vocabulary is in byte order, which is the buckets' own once they have equal digits.
        return f"{bucket:03}" if self.piecewise else str(bucket)

    def describe(self) -> str:
        if self.hash_size:
            return f"{self.role}, hashed"
        if self.role == "number":
            return f"number, {len(self.edges) + 1} buckets"
        if self.role == "bag":
            return f"bag, split at {'spaces' if self.separator == ' ' else self.separator}"
        if self.role == "time":
            return f"time, {self.time_format}"
        return "number, log buckets" if self.role == "log" else self.role

    def complaint(self, text: str) -> str:
        """Say that a cell cannot be read."""
        kind = f"time ({self.time_format})" if self.role == "time" else "number"
        return f"{text} in column {quoted(self.name)} is not a {kind}"

    def category(self, cell: str | None) -> Token:
        """Return the token of a category's cell."""
        if cell is None or cell == self.null_text:
            return None
        return self.hashed(self.spelt(self.single(cell) if cell[0] == LIST_MARK else cell))

    def single(self, listed: str) -> str:
        """Return the one value that a list stands for, where it can stand for one."""
        if self.holds_lists:
            items = (item for item in listed.split(LIST_MARK)[1:] if item != NULL_MARK)
            return LIST_MARK + LIST_MARK.join(items)
        if self.holds_maps and listed == LIST_MARK:
            return "{}"
        raise BadCell(
            "has a list where one value belongs. Give one value, or train with"
            f" data.columns.{self.name}=bag."
        )

    def spelt(self, text: str) -> str:
        """Return the spelling under which a value of a category or a bag is counted."""
        text = spellings.spelt(text)
        if len(text) < self.width and text.isascii() and text.isdigit():
            return text.zfill(self.width)
        if self.flag and (state := spellings.FLAGS.get(text.lower())) is not None:
            return self.flag[state]
        return text

    def hashed(self, text: str) -> str:
        if not self.hash_size:
            return text
        digest = md5(text.encode(), usedforsecurity=False).digest()
        return str(int.from_bytes(digest[8:], "little") % self.hash_size)

    def items(self, cell: str) -> list[str]:
        """Split a bag's cell into the texts of its values, which are not yet trimmed."""
        cell = self.unbracketed(cell)
        return cell[1:].split(LIST_MARK) if cell[0] == LIST_MARK else cell.split(self.separator)

    def unbracketed(self, cell: str) -> str:
        """Rewrite a list such as [1, 2] as the text of a typed list."""
        items = spellings.bracketed_items(cell)
        return cell if items is None else LIST_MARK + LIST_MARK.join(items)

    def bag(self, cell: str | None) -> list[Token]:
        """Return the sorted tokens of a bag's cell. An empty bag holds one missing value."""
        items = [
            text
            for item in (self.items(cell) if cell else ())
            if (text := item.strip(AROUND_ITEMS)) and text != self.null_text
        ]
        check_bag(len(items))
        return [*sorted(self.hashed(self.spelt(item)) for item in items)] or [None]

    def parse(self, cell: str | float | None) -> float:
        """Return the cell's number, or its time in seconds, or NaN."""
        if not isinstance(cell, str):
            return math.nan if cell is None else cell
        if cell[0] == LIST_MARK:
            self.single(cell)
        return self.read_time(cell) if self.role == "time" else self.read_number(cell)

    def read_number(self, cell: str) -> float:
        number = numbers.read(cell, self.decimal_comma, self.thousands)
        return number if number == number else spellings.FLAGS.get(cell.lower(), number)

    @property
    def time_reader(self) -> TimeReader:
        return TimeReader.of(self.time_format)

    def read_time(self, cell: str) -> float:
        if self.time_format in times.COUNTED and not math.isnan(count := numbers.read(cell)):
            return float(self.from_count(count))
        for time_format in (self.time_format, *(() if cell.isdigit() else _CERTAIN_DATES)):
            if not math.isnan(seconds := TimeReader.of(time_format).read(cell)):
                return seconds
        # A count since 1970 is certain, unless its digits could be a recent date and an hour.
        ticks = times.certain_unit(count := numbers.read(cell))
        if not ticks or times.certain_unit(TimeReader.of("%Y%m%d%H").read(cell)):
            return math.nan
        return float(times.from_epoch(count, ticks))

    def from_count(self, count: Any) -> Any:
        """Return the seconds of a time that is a number, or of each of an array."""
        if self.time_format == times.EXCEL:
            return times.from_excel(count)
        ticks = times.EPOCH_UNITS[self.time_format]
        if self.any_epoch_unit:
            certain = times.certain_unit(count)
            ticks = certain + ticks * (certain == 0)
        return times.from_epoch(count, ticks)

    def misreading(self, cells: Cells) -> str | None:
        """Say how these rules misread the cells, to follow the column's name in a sentence."""
        return None

    def parsed_tokens(self, cell: str | None, number: float) -> tuple[Token, ...]:
        """Return each field's token for a cell that `parse` read as this number."""
        if number != number:
            token: Token = None
            if cell is not None and cell.lower() not in BLANKS:
                token = UNREADABLE + self._word(cell)
            return (token,) * len(self.own_fields)
        if self.role == "number":
            return (self._bucket_token(bisect_right(self.edges, number)),)
        if self.role == "log":  # This is MAP's rule for Criteo.
            bucket = math.log(number) ** 2 if number > 2 else number
            return (str(math.floor(bucket)) if -(2.0**63) <= bucket < math.inf else None,)
        if math.isinf(number):
            return (None,) * len(_TIME_PARTS)
        moment = times.EPOCH + timedelta(seconds=math.floor(number) % _CALENDAR_CYCLE)
        weekday = moment.isoweekday()
        return str(weekday), str(moment.day), str(moment.hour), str(int(weekday > 5))

    def _word(self, cell: str) -> str:
        if not self.salt:
            return cell if cell in self.words else ""
        digest = digest_of(cell, self.salt).hex()
        return f"{self.words.index(digest):03}" if digest in self.words else ""

    @property
    def plausible(self) -> tuple[float, float]:
        """Return the bounds past which a value is far outside what the training rows held.

        Served times are always later than training's, so years must pass before one is far.
        """
        if self.low is None or self.high is None:
            return -math.inf, math.inf
        margin = _SPANS_AWAY * ((self.high - self.low) or max(abs(self.high), 1))
        if self.role == "time":
            margin = max(self.high - self.low, _YEARS_AWAY * 365 * DAY)
        return self.low - margin, self.high + margin

    def count_far(self, parsed: list[float] | numbers.Numbers) -> int:
        """Count the parsed values that are not `plausible`. NaN is not counted."""
        low, high = self.plausible
        if isinstance(parsed, list):
            return sum(number < low or number > high for number in parsed)
        return int(np.count_nonzero((parsed < low) | (parsed > high)))


def check_bag(length: int) -> None:
    if length > MAX_BAG:
        raise BadCell(f"has a cell of {length:,} values. The limit is {MAX_BAG:,}.")
