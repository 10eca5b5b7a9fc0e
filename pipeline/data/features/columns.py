"""How a raw column becomes one or more fields of tokens. The rules are stored with a model."""

from functools import cached_property
from typing import Literal

from pydantic import BaseModel

from prectr.pipeline.data.sql import LIST_MARK, Rule, literal
from prectr.pipeline.errors import quoted

Role = Literal["category", "bag", "number", "log", "time"]
ISO = "iso"
EPOCH_UNITS = {"epoch_s": 1e6, "epoch_ms": 1e3}
"""Each epoch unit holds this many microseconds."""

UNREADABLE = "?"
"""This is the token of text that is not the number or time that its column should hold."""

BOOLEANS = ("True", "TRUE", "False", "FALSE")
"""Python and spreadsheets so write what Parquet reads as true and false."""

_ISO_START = "^[0-9]{4}[-/]"
_THOUSANDS = "^[-+]?[1-9][0-9]{0,2},[0-9]{3}$"
_TIME_PARTS = {
    "weekday": "isodow({})",
    "day_of_month": "day({})",
    "hour_of_day": "hour({})",
    "is_weekend": "(isodow({}) > 5)::INTEGER",
}


def present(cell: str) -> str:
    """Return SQL for whether a cell of a number or time column holds a value."""
    blanks = "'na', 'n/a', '#n/a', 'nan', 'nat', 'null', 'none', '\\n'"
    return f"coalesce(lower({cell}) NOT IN ({blanks}), false)"


class Column(BaseModel, frozen=True):
    name: str
    role: Role
    time_format: str = ISO
    decimal_comma: bool = False
    separator: str = "|"
    edges: tuple[float, ...] = ()
    """A number's bucket is the count of edges that it reaches."""
    hash_size: int | None = None
    """If set, a category's or a bag's token is one of so many buckets."""

    @property
    def field_names(self) -> list[str]:
        if self.role == "time":
            return [f"{self.name}.{part}" for part in _TIME_PARTS]
        return [self.name]

    def describe(self) -> str:
        if self.hash_size:
            return f"{self.role}, hashed"
        if self.role == "number":
            return f"number, {len(self.edges) + 1} buckets"
        if self.role == "bag":
            return f"bag, split at {self.separator}"
        if self.role == "time":
            return f"time, {self.time_format}"
        return "number, log buckets" if self.role == "log" else self.role

    def parsed(self, cell: str) -> str:
        """Return SQL for the cell as a number or a timestamp, or NULL.

        A spelling that can mean only one thing is read whatever the training rows had.
        """
        if self.role != "time":
            text = f"replace({cell}, ',', '.')"
            if not self.decimal_comma:
                text = f"CASE WHEN NOT regexp_matches({cell}, '{_THOUSANDS}') THEN {text} END"
            return f"nullif(try_cast({text} AS DOUBLE), 'nan'::DOUBLE)"
        iso = f"try_cast({cell} AS TIMESTAMPTZ)::TIMESTAMP"
        iso = f"CASE WHEN regexp_matches({cell}, '{_ISO_START}') THEN {iso} END"
        if self.time_format == ISO:
            return iso
        written = f"try_strptime({cell}, {literal(self.time_format)})::TIMESTAMP"
        if unit := EPOCH_UNITS.get(self.time_format):
            written = f"make_timestamp(try_cast(try_cast({cell} AS DOUBLE) * {unit} AS BIGINT))"
        return f"coalesce({written}, {iso})"

    def complaint(self, text: str) -> str:
        """Say that a cell cannot be read."""
        kind = f"time ({self.time_format})" if self.role == "time" else "number"
        return f"{text} in column {quoted(self.name)} is not a {kind}"

    def _category(self, text: str) -> str:
        # Tools that meet a gap in an integer column write 17 as 17.0.
        whole = f"regexp_replace({text}, '^(-?[0-9]+)\\.0$', '\\1')"
        token = f"CASE WHEN ends_with({text}, '.0') THEN {whole}"
        token += f" WHEN {text} IN {BOOLEANS} THEN lower({text}) ELSE {text} END"
        if self.hash_size:  # md5 is the same in every DuckDB version, which hash() is not
            return f"(md5_number_lower({token}) % {self.hash_size})::VARCHAR"
        return token

    @cached_property
    def rule(self) -> Rule:
        """The rule gives whether the cell is unreadable, then each token or a number.

        A missing value is NULL, and a bag has a list.
        """
        if self.role == "category":
            return Rule(("false", self._category("v")))
        if self.role == "bag":
            parts = (
                f"CASE WHEN starts_with(v, {LIST_MARK}) THEN string_split(v, {LIST_MARK})"
                f" ELSE string_split(v, {literal(self.separator)}) END"
            )
            bag = f"list_sort([{self._category('trim(x)')} FOR x IN {parts} IF trim(x) <> ''])"
            return Rule(("false", f"coalesce(nullif({bag}, []), [NULL])"))
        fields = ["x"]
        if self.role == "time":
            fields = [f"({part.format('x')})::VARCHAR" for part in _TIME_PARTS.values()]
        elif self.role == "log":  # MAP's rule for Criteo
            bucket = "CASE WHEN x > 2 THEN pow(ln(x), 2) ELSE x END"
            fields = [f"try_cast(floor({bucket}) AS BIGINT)::VARCHAR"]
        return Rule((f"x IS NULL AND {present('v')}", *fields), self.parsed("v"))
