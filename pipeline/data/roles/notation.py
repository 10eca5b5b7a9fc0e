"""How a column writes its numbers, times or codes is learnt from its sample here.

Where the sample leaves two readings, `doubt` is called with a sentence that names the setting.
"""

from collections.abc import Callable

import numpy as np
import pyarrow.compute as pc

from prectr.pipeline.data.encoding.columns import Column, Role
from prectr.pipeline.data.encoding.tokens import parse_all, spelt_all
from prectr.pipeline.data.roles.sample import MOST, Sample
from prectr.pipeline.data.values import numbers, spellings, times
from prectr.pipeline.data.values.arrays import as_mask
from prectr.pipeline.data.values.times import TimeReader

Doubt = Callable[[str], None]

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
_PROBED = 64
_FEW = 8


def number_column(sample: Sample, role: Role, point: str, doubt: Doubt) -> Column:
    """Return a number's or a log's rules. `point` is the decimal mark, if the user has set one."""
    thousands = {".": ",", ",": "."}.get(point, "")
    if not point:
        point, thousands = _marks(sample, doubt)
    return Column(
        name=sample.name,
        role=role,
        decimal_comma=point == ",",
        thousands=thousands,
    )


def _marks(sample: Sample, doubt: Doubt) -> tuple[str, str]:
    """Return the decimal mark, and the mark that separates thousands in 1,250 or 1.250, if any."""
    marked = sample.having("[.,]")
    either, decimal, grouping = {}, {}, {}
    for mark in ".,":
        having = marked.where(as_mask(pc.match_substring(marked.cells, mark)))
        either[mark] = having.like(f"{_NO_DIGIT}[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}{_NO_DIGIT}")
        last = having.like(f"[^{mark}]*[{mark}][0-9]+(?:[eE][-+]?[0-9]+)?{_NO_DIGIT}")
        decimal[mark] = len(last) - len(either[mark])
        grouping[mark] = len(having.having(f"[{mark}][0-9]{{3}}[.,][0-9]"))
    if decimal[","] + grouping["."] > decimal["."] + grouping[","]:
        return ",", "." if len(either["."]) and not decimal["."] else ""
    if grouping[","] or (decimal["."] and not len(either[","])):
        return ".", "," if grouping[","] else ""
    settings = f"Set {sample.setting('number:.')} if the decimal mark is a point, or"
    settings += f" {sample.setting('number:,')} if it is a comma."
    if len(either[","]):
        doubt(f"the comma in {either[','].example()} could mark thousands or decimals. {settings}")
        return ".", ","
    # A column of decimals has no 648 beside its 1.196, unless some have fewer digits too.
    small = sample.like(f"{_NO_DIGIT}[1-9][0-9]{{1,2}}{_NO_DIGIT}")
    if len(either["."]) > 2 and len(small):
        doubt(f"the point in {either['.'].example()} could mark thousands or decimals. {settings}")
        if len(small) > 2 and not len(sample.like("-?[0-9]{4,}")):
            return ",", "."
    return ".", ""


def time_column(sample: Sample, time_format: str) -> Column:
    any_unit = False
    if time_format in times.EPOCH_UNITS:
        counts = numbers.read_plain(sample.cells)
        counts = counts[np.abs(counts) > 1]  # 0 and -1 often stand for never.
        any_unit = int(np.count_nonzero(times.certain_unit(counts))) >= MOST * len(counts)
    return Column(
        name=sample.name,
        role="time",
        time_format=time_format,
        any_epoch_unit=any_unit,
    )


def time_format_of(sample: Sample, digits_too: bool, doubt: Doubt) -> str | None:
    """Return the format of nearly all the cells. Bare digits are a time only if `digits_too`."""
    if sample.mostly(r"[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}([ Tt].*)?"):
        return times.ISO if _best(sample, [times.ISO]) else None
    if digits_too and sample.mostly(r"[0-9]{8,19}(\.[0-9]+)?"):
        for digits, formats in _DATES_BY_DIGITS.items():
            # 14102100 is Avazu's 21 October 2014, since no month is the 21st.
            if sample.mostly(rf"[0-9]{{{digits}}}(\.0)?") and (best := _best(sample, formats)):
                return best[0]
        counts = {
            unit: len(sample.like(rf"[0-9]{{{digits}}}(\.[0-9]+)?"))
            for digits, unit in _EPOCHS_BY_DIGITS.items()
        }
        unit = max(counts, key=counts.__getitem__)
        return (
            unit if sum(counts.values()) >= MOST * len(sample) and _best(sample, [unit]) else None
        )
    # A year of two digits after points would make a date of the version 1.2.10.
    year = "[0-9]{2,4}" if digits_too else "[0-9]{4}"
    date = rf"(\w+, )?\w+[-/. ]\w+(,? |[-/.]){year}|[0-9]{{4}}\.[0-9]{{2}}\.[0-9]{{2}}"
    if not sample.mostly(rf"({date})([ ,:T].*)?") or not (best := _best(sample, _DATES)):
        return None
    if len(best) > 1:
        # Read the wrong way round, the days of one month are spread over a year.
        best.sort(key=lambda candidate: np.nanstd(_seconds(sample, candidate)))
        doubt(
            f"{sample.example()} could be day or month first. Set"
            f" {sample.setting(f'time:{best[0]}')} or {sample.setting(f'time:{best[1]}')}."
        )
    return best[0]


def _seconds(sample: Sample, time_format: str) -> numbers.Numbers:
    return parse_all(time_column(sample, time_format), sample.cells)


def _best(sample: Sample, formats: tuple[str, ...] | list[str]) -> list[str]:
    """Return the formats that read the most cells, if that is nearly all, in mostly usual years."""
    probe, read = sample.spread(_PROBED).to_pylist(), {}
    for time_format in formats:
        is_epoch = time_format in times.EPOCH_UNITS
        missed = (
            0 if is_epoch else np.isnan([TimeReader.of(time_format).read(c) for c in probe]).sum()
        )
        if 2 * missed <= len(probe):
            seconds = _seconds(sample, time_format)
            count = np.count_nonzero(~np.isnan(seconds))
            usual = np.count_nonzero((seconds >= _USUAL_YEARS[0]) & (seconds < _USUAL_YEARS[1]))
            if count >= MOST * len(sample) and 2 * usual >= count:
                read[time_format] = count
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
