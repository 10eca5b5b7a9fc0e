"""Learning from its sample how a column writes its numbers, times or codes."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.columns import Column, Role
from prectr.pipeline.data.encoding.tokens import parse_all, spelt_all
from prectr.pipeline.data.roles.sample import MOST, Sample
from prectr.pipeline.data.values import numbers, spellings, times
from prectr.pipeline.data.values.arrays import as_mask
from prectr.pipeline.data.values.times import DAY, TimeReader
from prectr.pipeline.errors import UserError, quoted

_NO_DIGIT = "[^0-9.,]*"
_DATES = [
    date + year
    for date in (
        *("%d.%m.", "%m/%d/", "%d/%m/", "%d-%m-", "%m-%d-"),
        *("%d %b ", "%d-%b-", "%d/%b/", "%b %d, ", "%b %d ", "%a, %d %b "),
    )
    for year in ("%Y", "%y")
] + ["%Y.%m.%d"]
_DATES_BY_DIGITS = {
    8: ("%Y%m%d", "%y%m%d%H"),
    10: ("%Y%m%d%H",),
    12: ("%Y%m%d%H%M",),
    14: ("%Y%m%d%H%M%S",),
}
_EPOCHS_BY_DIGITS = {"9,10": "epoch_s", "12,13": "epoch_ms", "16": "epoch_us", "19": "epoch_ns"}
_USUAL_YEARS = (times.start_of(1900), times.start_of(2101))
_LOGGED_YEARS = (times.start_of(2005), times.start_of(2045))
"""A count that is not named as a time is one only within these years."""
_EXCEL_YEARS = (times.start_of(1950), times.start_of(2080))
_EXCEL = r"[0-9]{5}(\.[0-9]+)?"
_CLOCKS = ((60, times.EXCEL_ROUNDING), (1, 0.05))
"""Each step of a clock in seconds, and how far the rounding of a fraction may move a time."""
_PROBED = 64
_FEW = 8


def number_column(sample: Sample, role: Role, point: str = "", is_set: bool = False) -> Column:
    """Return a number's or a log's rules. `point` is the decimal mark, if the user has set one."""
    point, thousands = (point, "." if point == "," else ",") if point else _marks(sample, is_set)
    return Column(name=sample.name, role=role, decimal_comma=point == ",", thousands=thousands)


def _marks(sample: Sample, is_set: bool) -> tuple[str, str]:
    """Return the decimal mark, and the mark that separates thousands in 1,250 or 1.250, if any."""
    either, decimal, grouping = {}, {}, {}
    for mark in ".,":
        having = sample.where(as_mask(pc.match_substring(sample.cells, mark)))
        either[mark] = having.like(f"{_NO_DIGIT}[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}{_NO_DIGIT}")
        last = having.like(f"[^{mark}]*[{mark}][0-9]+(?:[eE][-+]?[0-9]+)?{_NO_DIGIT}")
        decimal[mark] = len(last) - len(either[mark])
        grouping[mark] = len(having.having(f"[{mark}][0-9]{{3}}[.,][0-9]"))
    if decimal[","] + grouping["."] > decimal["."] + grouping[","]:
        return ",", "." if len(either["."]) and not decimal["."] else ""
    if grouping[","] or (decimal["."] and not len(either[","])):
        return ".", "," if grouping[","] else ""
    # A column of decimals has no 648 beside its 1,196, unless some have fewer digits too.
    small = sample.like(f"{_NO_DIGIT}[1-9][0-9]{{0,2}}{_NO_DIGIT}")
    if len(either[","]):
        # If all cells have the comma, a wrong reading scales them alike, and changes no score.
        if is_set and not len(small) and not decimal["."]:
            raise UserError(
                f"Column {quoted(sample.name)}: the comma in {either[','].example()} could mark"
                f" thousands or decimals. Set {sample.setting('number:.')} if the decimal mark is a"
                f" point, or {sample.setting('number:,')} if it is a comma."
            )
        return ".", ","
    is_grouped = len(either["."]) > 2 and len(small.having("[0-9]{2}")) > 2
    return (",", ".") if is_grouped and not len(sample.like("-?[0-9]{4,}")) else (".", "")


def time_column(sample: Sample, time_format: str) -> Column:
    any_unit = False
    if time_format in times.EPOCH_UNITS:
        counts = numbers.read_plain(sample.cells)
        counts = counts[np.abs(counts) > 1]  # 0 and -1 often stand for never.
        any_unit = int(np.count_nonzero(times.certain_unit(counts))) >= MOST * len(counts)
    return Column(name=sample.name, role="time", time_format=time_format, any_epoch_unit=any_unit)


def time_format_of(sample: Sample, is_time: bool) -> str | None:
    """Return the format of nearly all cells. Bare digits need more evidence unless `is_time`."""
    if sample.mostly(r"[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}([ Tt].*)?"):
        return times.ISO if _best(sample, [times.ISO]) else None
    if sample.mostly(r"[0-9]{8,19}(\.[0-9]+)?"):
        return _format_of_digits(sample, is_time)
    if sample.mostly(_EXCEL):
        seconds = _seconds(sample, times.EXCEL)
        is_named = is_time and sample.hint != "quantity"
        if is_named and sample.are_most(_within(seconds, _EXCEL_YEARS)):
            return times.EXCEL
        is_clock = may_be_excel_days(sample) and _are_on_a_clock(numbers.read_plain(sample.cells))
        return times.EXCEL if is_clock else None
    # A year of two digits after points would make a date of the version 1.2.10.
    year = "[0-9]{2,4}" if is_time else "[0-9]{4}"
    date = rf"(\w+, )?\w+[-/. ]\w+(,? |[-/.]){year}|[0-9]{{4}}\.[0-9]{{2}}\.[0-9]{{2}}"
    if not sample.mostly(rf"({date})([ ,:T].*)?") or not (best := _best(sample, _DATES)):
        return None
    if len(best) > 1:
        # Read the wrong way round, the days of one month are spread over a year. Monthly dates
        # look the same, but events at all hours do not come on one day of each month.
        best.sort(key=lambda candidate: np.nanstd(_seconds(sample, candidate)))
        seconds = _seconds(sample, best[0])
        days, clocks = (np.unique(part) for part in np.divmod(seconds[seconds == seconds], DAY))
        if min(len(days), len(clocks)) < 3 or np.ptp(days) > 12:
            raise UserError(
                f"Column {quoted(sample.name)}: {sample.example()} could be day or month first."
                f" Set {sample.setting(f'time:{best[0]}')} or {sample.setting(f'time:{best[1]}')}."
            )
    return best[0]


def _format_of_digits(sample: Sample, is_time: bool) -> str | None:
    if not is_time and (sample.hint or len(sample) <= _FEW):
        return None
    for digits, formats in _DATES_BY_DIGITS.items():
        # 14102100 is Avazu's 21 October 2014, since no month is the 21st.
        tried = formats if is_time else formats[:1]
        if sample.mostly(rf"[0-9]{{{digits}}}(\.0)?") and (best := _best(sample, tried)):
            return best[0]
    lengths = {
        unit: sample.matches(rf"[0-9]{{{digits}}}(\.[0-9]+)?")
        for digits, unit in _EPOCHS_BY_DIGITS.items()
    }
    unit = max(lengths, key=lambda unit: lengths[unit].sum())
    if not (sample.are_most(np.any(list(lengths.values()), 0)) and _best(sample, [unit])):
        return None
    if is_time:
        return unit
    # Ids may be such numbers too, but they recur, or lie close together or all over the range.
    seconds = _seconds(sample, unit)
    seconds = seconds[_within(seconds, _LOGGED_YEARS)]
    if len(seconds) < 0.99 * len(sample) - 1 or not DAY / 2 < np.ptp(seconds) < 15 * 365 * DAY:
        return None
    return unit if 2 * len(sample) > sample.rows or not (seconds % 60).any() else None


def may_be_excel_days(sample: Sample) -> bool:
    """Tell whether the numbers all lie among the days that a spreadsheet counts for these years."""
    if len(sample) <= _FEW or not sample.mostly(_EXCEL):
        return False
    return sample.are_stray(~_within(_seconds(sample, times.EXCEL), _LOGGED_YEARS))


def _are_on_a_clock(days: numbers.Numbers) -> bool:
    """Tell whether the fractions are whole minutes or seconds, as those of prices are not."""
    seconds = np.unique(np.round(days[days == days] % 1 * DAY, 3))
    near = (np.abs(seconds - step * np.rint(seconds / step)) <= slack for step, slack in _CLOCKS)
    return len(seconds) > 100 and any(are_near.mean() >= MOST for are_near in near)


def _within(seconds: numbers.Numbers, years: tuple[int, int]) -> NDArray[np.bool_]:
    return (seconds >= years[0]) & (seconds < years[1])


def _seconds(sample: Sample, time_format: str) -> numbers.Numbers:
    column = time_column(sample, time_format).model_copy(update={"holds_lists": True})
    return parse_all(column, sample.cells)


def _best(sample: Sample, formats: Sequence[str]) -> list[str]:
    """Return the formats that read the most cells, if that is nearly all, in mostly usual years."""
    probe, read = sample.spread(_PROBED).to_pylist(), {}
    for time_format in formats:
        missed = np.isnan(list(map(TimeReader.of(time_format).read, probe))).sum()
        if time_format in times.EPOCH_UNITS or 2 * missed <= len(probe):
            seconds = _seconds(sample, time_format)
            is_read = ~np.isnan(seconds)
            is_usual = 2 * _within(seconds, _USUAL_YEARS).sum() >= is_read.sum()
            if sample.are_most(is_read) and is_usual:
                read[time_format] = is_read.sum()
    return [time_format for time_format, count in read.items() if count == max(read.values())]


def code_rules(values: Sample) -> dict[str, object]:
    """Return how to mend the values of a category or a bag that arrive spelt another way."""
    plain = Column(name=values.name, role="category")
    rules: dict[str, object] = {}
    digits = values.cells.filter(pc.ascii_is_decimal(values.cells))
    widths = pc.binary_length(digits).to_numpy()
    padded = widths[as_mask(pc.starts_with(digits, "0")) & (widths > 1)]
    if len(padded) and padded.max() == widths.min():
        rules["width"] = int(widths.min())
    elif 0 < len(values) <= _FEW and (flag := _flag(spelt_all(plain, values.cells).to_pylist())):
        rules["flag"] = flag
    return rules


def _flag(texts: list[str]) -> tuple[str, ...]:
    """Return the column's words for no and yes, if it has those and at most one other value."""
    words = {text.lower(): text for text in sorted(texts)}
    others = words.keys() - spellings.FLAGS.keys()
    pairs = [pair for pair in spellings.FLAG_PAIRS if words.keys() & pair]
    whole = [pair for pair in pairs if words.keys() >= {*pair}]
    # A lone letter may be anything, as the F of M and F is.
    lone_letter = any(pair not in whole and pair[0] in "nf" for pair in pairs)
    if not pairs or lone_letter or len(others) > bool(whole):
        return ()
    return tuple(words.get(word, word) for word in (whole or pairs)[0])
