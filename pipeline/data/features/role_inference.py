"""Each column's role is decided from its name and a sample of its values."""

import re
from functools import cached_property

import duckdb

from prectr.pipeline.data.features.columns import ISO, Column, present
from prectr.pipeline.data.sql import LIST_MARK, Database
from prectr.pipeline.errors import UserError, quoted

_ID_WORDS = {"id", "ids", "code", "key", "hash", "cat", "zip", "version"}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "day", "hour", "at"}
_QUANTITY_WORDS = {
    *("age", "amount", "balance", "clicks", "cost", "count", "cnt", "days", "distance"),
    *("duration", "impressions", "income", "length", "minutes", "ms", "num", "price", "quantity"),
    *("revenue", "score", "seconds", "spend", "sum", "total", "views"),
}
_FEW_VALUES = 32
_NUMBER = r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?"

_DATES = [
    date + year
    for date in (
        "%d.%m.",
        "%d/%m/",
        "%m/%d/",
        "%d-%m-",
        "%m-%d-",
        "%d %b ",
        "%d %B ",
        "%d-%b-",
        "%b %d, ",
        "%B %d, ",
    )
    for year in ("%Y", "%y")
]
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_WRITTEN_TIMES = [date + clock for date in _DATES for clock in _CLOCKS]
_TIMES_BY_DIGITS = {
    8: ("%Y%m%d", "%y%m%d%H"),
    9: ("epoch_s",),
    10: ("%Y%m%d%H", "epoch_s"),
    13: ("epoch_ms",),
    14: ("%Y%m%d%H%M%S",),
}


class Sample:
    """A sample holds the distinct values in one column of the sampled rows."""

    def __init__(self, database: Database, name: str, cell: str) -> None:
        self.name = name
        self._source, self._cell = database, cell

    @cached_property
    def _database(self) -> Database:
        """Fill the table `seen` on first use. A column whose role is set may never need it."""
        self._source.execute(
            "CREATE OR REPLACE TEMP TABLE seen AS"
            f" SELECT DISTINCT {self._cell} AS v FROM sample WHERE {present(self._cell)}"
        )
        return self._source

    def count(self, condition: str = "true") -> int:
        query = f"SELECT count(*) FROM seen WHERE {condition}"
        return int(self._database.execute(query).fetchall()[0][0])

    def all(self, condition: str) -> bool:
        query = f"FROM seen WHERE NOT coalesce({condition}, false) LIMIT 1"
        return not self._database.execute(query).fetchall()

    def match(self, pattern: str) -> bool:
        return self.all(f"regexp_full_match(v, '{pattern}')")

    def mostly(self, pattern: str) -> bool:
        """A few broken cells must be reported, and not turn their column into a category."""
        return self.count(f"regexp_full_match(v, '{pattern}')") >= 0.9 * self.count()

    def example(self, condition: str = "true") -> str:
        query = f"SELECT min(v) FROM seen WHERE {condition}"
        return quoted(self._database.execute(query).fetchall()[0][0] or "")


def decide(sample: Sample, role: str | None, hash_size: int | None) -> Column:
    """Return the rule for a column, from the role that the user or a preset set for it, if any."""
    if hash_size is None:
        return _in_role(sample, role)
    column = _in_role(sample, role or ("bag" if _is_bag(sample) else "category"))
    if column.role not in ("category", "bag"):
        raise UserError(
            f"Column {quoted(sample.name)} has the role {column.role}, and only a category or a"
            " bag can be hashed."
        )
    return column.model_copy(update={"hash_size": hash_size})


def _in_role(sample: Sample, role: str | None) -> Column:
    kind, _, detail = (role or "").partition(":")
    kind = kind.strip().lower()
    if role is None:
        return _infer(sample)
    if kind == "category":
        return Column(name=sample.name, role="category")
    if kind == "bag":
        return Column(name=sample.name, role="bag", separator=detail or "|")
    if kind in ("number", "log"):
        comma = _has_decimal_comma(sample)
        return Column(
            name=sample.name, role="log" if kind == "log" else "number", decimal_comma=comma
        )
    if kind != "time":
        raise UserError(
            f"Column {quoted(sample.name)} cannot have the role {quoted(role)}."
            " Choose category, bag, bag:SEPARATOR, number, log, time, time:FORMAT or drop."
        )
    time_format = detail or _time_format(sample, digits_too=True) or ISO
    column = Column(name=sample.name, role="time", time_format=time_format)
    try:
        sample.count(f"{column.parsed('v')} IS NULL")
    except duckdb.Error as error:
        raise UserError(f"{quoted(time_format)} is not a strptime format.") from error
    return column


def _infer(sample: Sample) -> Column:
    category = Column(name=sample.name, role="category")
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", sample.name)}
    if _is_bag(sample):
        return Column(name=sample.name, role="bag")
    if not sample.count() or words & _ID_WORDS:
        return category
    if time_format := _time_format(sample, digits_too=bool(words & _TIME_WORDS)):
        return Column(name=sample.name, role="time", time_format=time_format)
    if not sample.mostly(_NUMBER):
        return category
    # 17.0 is an integer from a column with gaps, and 1e23 may be a hexadecimal hash.
    whole = r"[-+]?[0-9]+(\.0)?([eE][0-9]+)?"
    if sample.all(f"regexp_full_match(v, '{whole}') OR NOT regexp_full_match(v, '{_NUMBER}')"):
        # Integers are ids unless something marks them as a quantity. Signed hashes are negative
        # too, but huge.
        signed = sample.count("starts_with(v, '-')") > 2 and sample.all("length(v) < 9")
        if sample.count() <= _FEW_VALUES or not (signed or words & _QUANTITY_WORDS):
            return category
    return Column(name=sample.name, role="number", decimal_comma=_has_decimal_comma(sample))


def _is_bag(sample: Sample) -> bool:
    """A bag is a list, or values joined by |. A key such as site|slot always has as many parts."""
    if sample.count(f"starts_with(v, {LIST_MARK})"):
        return True
    joined, parts = sample.count("contains(v, '|')"), "len(string_split(v, '|'))"
    if not joined or joined < 0.2 * sample.count():
        return False
    return not sample.all(f"{parts} = (SELECT max({parts}) FROM seen)")


def _has_decimal_comma(sample: Sample) -> bool:
    comma = "contains(v, ',')"
    if not sample.count(comma):
        return False
    if sample.all(f"NOT {comma} OR regexp_full_match(v, '[-+]?[1-9][0-9]{{0,2}}(,[0-9]{{3}})+')"):
        raise UserError(
            f"Column {quoted(sample.name)}: the comma in {sample.example(comma)} could mark"
            " thousands or decimals. Write the numbers without it, or make the column a category."
        )
    return True


def _time_format(sample: Sample, digits_too: bool) -> str | None:
    def fits(time_format: str) -> bool:
        value = Column(name="", role="time", time_format=time_format).parsed("v")
        return sample.all(f"year({value}) BETWEEN 1900 AND 2100")

    if sample.mostly(r"[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}([ T].*)?"):
        return ISO
    if sample.match(r"[0-9]+(\.[0-9]+)?"):
        for digits, formats in _TIMES_BY_DIGITS.items():
            if digits_too and sample.match(rf"[0-9]{{{digits}}}(\.[0-9]+)?"):
                # 14102100 is Avazu's 21 October 2014, since no month is the 21st.
                return next(filter(fits, formats), None)
        return None
    # A year of two digits after points would make a date of the version 1.2.10.
    year = "[0-9]{2,4}" if digits_too else "[0-9]{4}"
    if not sample.match(rf"\w+[-/. ]\w+(,? |[-/.]){year}( .*)?"):
        return None
    fitting = list(filter(fits, _WRITTEN_TIMES))
    if len({time_format.index("%d") for time_format in fitting}) > 1:
        raise UserError(
            f"Column {quoted(sample.name)}: {sample.example()} could be day or month first. Set"
            f" 'data.columns.{sample.name}=time:{fitting[0]}' or '...=time:{fitting[-1]}'."
        )
    return fitting[0] if fitting else None
