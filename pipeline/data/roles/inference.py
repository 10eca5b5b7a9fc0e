"""Each column's role is decided from its name and a sample of its values."""

import logging
from functools import partial

import numpy as np
import pyarrow.compute as pc

from prectr.pipeline.data.encoding.columns import AROUND_ITEMS, MAX_BAG, Column
from prectr.pipeline.data.encoding.tokens import parse_all, split_all
from prectr.pipeline.data.roles import buckets, notation
from prectr.pipeline.data.roles.notation import Doubt
from prectr.pipeline.data.roles.sample import MOST, Sample
from prectr.pipeline.data.values import numbers, spellings, times
from prectr.pipeline.data.values.arrays import as_mask
from prectr.pipeline.data.values.cells import SPACES
from prectr.pipeline.data.values.text import LIST_MARK, UNIT_MARK
from prectr.pipeline.errors import UserError, quoted

logger = logging.getLogger(__name__)

_ID_WORDS = {"id", "ids", "code", "key", "hash", "cat", "zip", "version"}
_ENTITY_WORDS = {
    *("ad", "advertiser", "app", "article", "author", "brand", "campaign", "category", "city"),
    *("creative", "customer", "device", "ip", "item", "movie", "product", "publisher", "session"),
    *("shop", "site", "sku", "tag", "uid", "user", "userid", "itemid", "video", "visitor", "field"),
}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "day", "hour", "at", "epoch"}
_QUANTITY_WORDS = {
    *("age", "amount", "balance", "clicks", "cost", "count", "cnt", "days", "distance"),
    *("duration", "impressions", "income", "length", "minutes", "ms", "num", "price", "quantity"),
    *("revenue", "score", "seconds", "spend", "sum", "total", "views"),
    *("bid", "budget", "cents", "dwell", "fee", "latency", "qty", "salary"),
}
_FEW_VALUES = 32
_MANY_VALUES = 500
_MOST_WORDS = 16
_LONGEST_WORD = 64
_PROBED = 2000
_DURATION = rf"-?[0-9]+{UNIT_MARK}[mun]?s|{numbers.SPAN}"
_WHOLE = r"[-+]?[0-9]+(\.0)?([eE][0-9]+)?"
"""17.0 is an integer from a column with gaps, and 1e23 may be a hexadecimal hash."""
_SEPARATORS = {",": ",", ";": ";", "space": " "}


def decide(sample: Sample, role: str | None, hash_size: int | None, bucket_count: int) -> Column:
    """Return the rules for a column, from the role that the user or a preset set for it, if any."""
    if role is not None:
        column = _in_role(sample, role)
    elif _is_bag(sample):
        column = _column(sample, "bag")
    else:
        column = _column(sample, "category") if hash_size else _infer(sample)
    if not column.is_parsed:
        rules = _code_rules(sample, column) | {"hash_size": hash_size}
    elif hash_size:
        raise UserError(
            f"Column {quoted(sample.name)} has the role {column.role}, and only a category or a"
            " bag can be hashed."
        )
    else:
        rules = _parsed_rules(sample, column, role is None, bucket_count)
    return column.model_copy(update=rules | {"inferred": role is None})


def _column(sample: Sample, role: str, **rules: str) -> Column:
    return Column.model_validate({"name": sample.name, "role": role, **rules})


def _warn(sample: Sample, doubt: str) -> None:
    logger.warning(f"column {quoted(sample.name)}: {doubt}")


def _refuse(sample: Sample, doubt: str) -> None:
    raise UserError(f"Column {quoted(sample.name)}: {doubt}")


def _in_role(sample: Sample, role: str) -> Column:
    kind, _, detail = role.partition(":")
    kind = kind.strip().lower()
    if kind == "category":
        return _column(sample, "category")
    if kind == "bag":
        return _column(sample, "bag", separator=_SEPARATORS.get(detail, detail) or "|")
    if kind in ("number", "log") and detail.strip() in ("", ".", ","):
        # The user has vouched for numbers, and a wrong guess at a comma would go unnoticed.
        doubt = partial(_refuse if len(sample.having(",")) else _warn, sample)
        number = "log" if kind == "log" else "number"
        return notation.number_column(sample, number, detail.strip(), doubt)  # type: ignore[arg-type]
    if kind != "time":
        raise UserError(
            f"Column {quoted(sample.name)} cannot have the role {quoted(role)}. Choose category,"
            " bag, bag:SEPARATOR, number, number:DECIMAL_MARK, log, time, time:FORMAT,"
            " sequence:TARGET, vector or drop."
        )
    time_format = detail or notation.time_format_of(sample, True, partial(_refuse, sample))
    try:
        times.TimeReader.of(time_format or times.ISO)
    except ValueError as error:
        raise UserError(f"{quoted(detail)} is not a strptime format.") from error
    return notation.time_column(sample, time_format or times.ISO)


def _infer(sample: Sample) -> Column:
    doubts: list[str] = []
    words = sample.name_words
    column = None
    if len(sample) and not words & _ID_WORDS:
        if time_format := notation.time_format_of(sample, bool(words & _TIME_WORDS), doubts.append):
            column = notation.time_column(sample, time_format)
            reading = f" It is read as {time_format}."
        elif column := _as_number(sample, doubts.append):
            reading = f" It is taken to be a {'comma' if column.decimal_comma else 'point'}."
    for doubt in doubts:
        _warn(sample, doubt + (reading if column else ""))
    if column is None and not doubts and (separator := _separator(sample)):
        _warn(
            sample,
            f"cells such as {sample.having(_SEPARATORS[separator]).example()} look like lists, but"
            f" each is read as one category. Set {sample.setting(f'bag:{separator}')} for a bag.",
        )
    return column or _column(sample, "category")


def _as_number(sample: Sample, doubt: Doubt) -> Column | None:
    """Return a number's rules, if nearly all cells are numbers, and not plainly ids or codes."""
    written = sample.like(f"{numbers.WRITTEN}|{_DURATION}")
    if len(written) < MOST * len(sample):
        return None
    is_named, whole = bool(sample.name_words & _QUANTITY_WORDS), written.like(_WHOLE)
    if len(whole) == len(written) or len(written.like(_DURATION)) == len(written):
        # Integers are ids unless something marks them as a quantity. Signed hashes are negative
        # too, but huge.
        signed = len(whole.having("^-")) > 2 and not len(whole.having("^.{9}"))
        if len(sample) <= _FEW_VALUES or not (signed or is_named or not len(whole)):
            if _may_be_quantity(whole):
                doubt(
                    f"its {len(whole):,} sampled integers are read as categories. If they are a"
                    f" quantity, set {sample.setting('number')}."
                )
            return None
    codes = sample.like(r"[A-Za-z]{1,3}-?[0-9][\w.-]*|0[0-9]+\.[0-9]+")
    if not is_named and codes.counts.sum() - written.like("[A-Za-z].*").counts.sum() > 1:
        doubt(
            f"it has codes such as {codes.example()} among its numbers, and is read as a category."
            f" If it is a quantity, set {sample.setting('number')}."
        )
        return None
    if _are_listed_ids(written):
        return None
    doubts: list[str] = []
    column = notation.number_column(written, "number", "", doubts.append)
    if np.count_nonzero(~np.isnan(parse_all(column, written.cells))) < MOST * len(sample):
        return None
    for sentence in doubts:
        doubt(sentence)
    return column


def _may_be_quantity(whole: Sample) -> bool:
    """Ids tend to be named for what they identify, to be padded or huge, or to count the rows."""
    if len(whole) < _MANY_VALUES or whole.name_words & _ENTITY_WORDS:
        return False
    if len(whole.having("^0[0-9]|[0-9]{13}")):
        return False
    counts_rows = whole.counts.max() == 1 and np.ptp(numbers.read_plain(whole.cells)) < 2 * len(
        whole
    )
    return not counts_rows


def _are_listed_ids(written: Sample) -> bool:
    """A list such as 101,205,333 reads as a number, but amounts do not all start with 3 digits."""
    grouped = written.like("[0-9]{1,3}([ ,.][0-9]{3}){2,}")
    return len(grouped) > _FEW_VALUES and len(grouped.having("^[0-9]{3}")) > 0.7 * len(grouped)


def _is_bag(sample: Sample) -> bool:
    """A bag is a list, or values joined by |. A key such as site|slot always has as many parts."""
    lists = sample.where(as_mask(pc.starts_with(sample.cells, LIST_MARK)))
    if len(lists):
        return lists.cells.to_pylist()[:2] != [LIST_MARK] or not len(sample.having(r"^\{"))
    if sample.mostly(spellings.BRACKETED) and len(sample.having(r"""^\[(['"]|-?[0-9.]|.*,)""")):
        longest = pc.max(pc.count_substring_regex(sample.cells, r"[,\s]+")).as_py()
        return bool(longest < MAX_BAG)
    marks = pc.count_substring(sample.cells, "|").to_numpy()
    return bool(marks.any() and np.count_nonzero(marks) >= 0.2 * len(marks) and np.ptp(marks))


def _separator(sample: Sample) -> str | None:
    """Name the separator of cells that look like lists: of ids, or of words that often recur."""
    for name, separator in _SEPARATORS.items() if len(sample) > _FEW_VALUES else ():
        joined = sample.where(as_mask(pc.match_substring(sample.cells, separator)))
        if len(joined) >= 0.2 * len(sample):
            lists = pc.split_pattern(joined.spread(_PROBED), separator)
            parts = Sample.of(sample.name, pc.utf8_trim(lists.flatten(), SPACES))
            varied = len(parts) and pc.max(lists.value_lengths()).as_py() > 2
            if varied and (parts.mostly(r"[\w-]*[0-9][\w-]*") or 2 * len(parts) < len(lists)):
                return name
    return None


def _code_rules(sample: Sample, column: Column) -> dict[str, object]:
    if column.role == "bag":
        items = split_all(column, sample.spread(10 * _PROBED)).flatten().unique()
        rules = notation.code_rules(Sample.of(sample.name, pc.utf8_trim(items, AROUND_ITEMS)))
        return {"width": rules.get("width", 0)}
    holds_maps = pc.any(pc.starts_with(sample.cells, "{")).as_py()
    return notation.code_rules(sample) | {"holds_maps": bool(holds_maps)}


def _parsed_rules(
    sample: Sample, column: Column, is_inferred: bool, bucket_count: int
) -> dict[str, object]:
    parsed, rules = parse_all(column, sample.cells), dict[str, object]()
    values, counts = buckets.tally(parsed, sample.counts)
    if len(values):
        rules["low"], rules["high"] = buckets.usual_range(values, counts)
    if column.role == "number":
        rules["edges"] = buckets.edges_of(values, counts, bucket_count)
    odd = sample.where(np.isnan(parsed) & (sample.counts > 1))
    if is_inferred and len(odd):
        ranked = sorted(zip((-odd.counts).tolist(), odd.cells.to_pylist(), strict=True))
        words = [word for _, word in ranked if len(word) <= _LONGEST_WORD][:_MOST_WORDS]
        rules["words"] = tuple(sorted(words))
        for word in words[:1]:
            logger.warning(
                f"{column.complaint(quoted(word))}, and counts as a value by itself. Mend it, or"
                f" set {sample.setting('category')} if the column holds codes."
            )
    return rules
