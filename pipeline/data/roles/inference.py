"""Deciding one column's role and rules from a sample of its values."""

import logging

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.columns import Column, Role
from prectr.pipeline.data.encoding.tokens import parse_all
from prectr.pipeline.data.roles import buckets, integers, lists, notation
from prectr.pipeline.data.roles.sample import FEW_VALUES, Sample
from prectr.pipeline.data.values import numbers, times
from prectr.pipeline.data.values.arrays import as_mask
from prectr.pipeline.data.values.text import LIST_MARK, NULL_TEXT, UNIT_MARK
from prectr.pipeline.errors import UserError, quoted

logger = logging.getLogger(__name__)

_MOST_WORDS = 16
_LONGEST_WORD = 64
_DURATION = rf"-?[0-9]+{UNIT_MARK}[mun]?s|{numbers.SPAN}"
_WHOLE = r"[-+]?[0-9]+(\.0)?([eE][0-9]+)?"
"""17.0 is an integer from a column with gaps, and 1e23 may be a hexadecimal hash."""
_CODE = r"[A-Za-z]{1,3}-?[0-9][\w.-]*"


def decide(sample: Sample, role: str | None, hash_size: int | None, bucket_count: int) -> Column:
    """Return the rules for a column, from the role that the user or a preset set for it, if any."""
    if role is not None:
        views = [_in_role(sample, role)]
    elif lists.are_lists(sample):
        views = [Column(name=sample.name, role="bag")]
    else:
        views = [Column(name=sample.name, role="category")] if hash_size else _inferred(sample)
    if hash_size and views[0].is_parsed:
        raise UserError(
            f"Column {quoted(sample.name)} has the role {views[0].role}, and only a category or a"
            " bag can be hashed."
        )
    common: dict[str, object] = {"hash_size": hash_size, "inferred": role is None}
    common["null_text"] = NULL_TEXT
    if role is None and views[0].role != "bag":
        listed = sample.cells.filter(pc.starts_with(sample.cells, LIST_MARK)).to_pylist()
        is_empty_map = listed == [LIST_MARK] and len(sample.having(r"^\{"))
        common["holds_lists"] = bool(listed) and not is_empty_map
    column, *others = (
        _fitted(sample, view.model_copy(update=common), bucket_count) for view in views
    )
    if column.is_parsed and role is None:
        column = _with_words(sample, column)
    return column.with_second(others[0]) if others else column


def _in_role(sample: Sample, role: str) -> Column:
    kind, _, detail = role.partition(":")
    kind = kind.strip().lower()
    if kind == "category":
        return Column(name=sample.name, role="category")
    if kind == "bag":
        return Column(name=sample.name, role="bag", separator=lists.named_separator(detail) or "|")
    if kind in ("number", "log") and detail.strip() in ("", ".", ","):
        number: Role = "log" if kind == "log" else "number"
        return notation.number_column(sample, number, detail.strip(), is_set=True)
    if kind != "time":
        raise UserError(
            f"Column {quoted(sample.name)} cannot have the role {quoted(role)}. Choose category,"
            " bag, bag:SEPARATOR, number, number:DECIMAL_MARK, log, time, time:FORMAT,"
            " sequence:TARGET, vector or drop."
        )
    time_format = detail or notation.time_format_of(sample, True) or times.ISO
    try:
        times.TimeReader.of(time_format)
    except ValueError as error:
        raise UserError(f"{quoted(detail)} is not a strptime format.") from error
    return notation.time_column(sample, time_format)


def _inferred(sample: Sample) -> list[Column]:
    """Return the column's view, and then any second one."""
    may_be_time = sample.is_named_time or not sample.is_named_code
    if may_be_time and (time_format := notation.time_format_of(sample, sample.is_named_time)):
        return [notation.time_column(sample, time_format)]
    category = Column(name=sample.name, role="category")
    if sample.is_named("id", "ids") or not (found := _as_number(sample)):
        if separator := lists.bag_separator(sample):
            return [Column(name=sample.name, role="bag", separator=separator)]
        return [category]
    number, is_read = found
    views = [number if role == "number" else category for role in _number_roles(sample, is_read)]
    if sample.hint != "code" and notation.may_be_excel_days(sample):
        return [views[0], notation.time_column(sample, times.EXCEL)]
    return views


def _as_number(sample: Sample) -> tuple[Column, NDArray[np.bool_]] | None:
    """Return the rules of a number and which cells they read, if that is nearly all."""
    is_read = sample.matches(f"{numbers.WRITTEN}|{_DURATION}").copy()
    if not sample.are_most(is_read):
        return None
    written = sample.where(is_read)
    # A list such as 101,205,333 reads as a number, but amounts do not all start with 3 digits.
    grouped = written.like("[0-9]{1,3}([ ,.][0-9]{3}){2,}")
    if len(grouped) > FEW_VALUES and len(grouped.having("^[0-9]{3}")) > 0.7 * len(grouped):
        return None
    column = notation.number_column(written, "number")
    is_read[is_read] = ~np.isnan(parse_all(column, written.cells))
    return (column, is_read) if sample.are_most(is_read) else None


def _number_roles(sample: Sample, is_read: NDArray[np.bool_]) -> tuple[Role, ...]:
    is_whole = sample.matches(_WHOLE)
    if sample.are_stray(is_read & ~is_whole):
        return integers.views_of(sample.where(is_whole))
    if sample.mostly(_DURATION):
        return ("number",) if len(sample) > FEW_VALUES else ("category",)
    has_codes = sample.where(~is_read).like(_CODE).rows + sample.like(r"0[0-9]+\.[0-9]+").rows > 1
    if sample.is_named_code or (has_codes and sample.hint != "quantity"):
        return ("category", "number") if integers.has_unseen_values(sample) else ("category",)
    return ("number",)


def _fitted(sample: Sample, column: Column, bucket_count: int) -> Column:
    """Add the rules that follow from the sampled values."""
    rules: dict[str, object] = {}
    if column.role == "bag":
        rules["width"] = notation.code_rules(lists.items_of(sample, column)).get("width", 0)
    elif column.role == "category":
        holds_maps = as_mask(pc.starts_with(sample.cells, "{")).any()
        rules = notation.code_rules(sample) | {"holds_maps": bool(holds_maps)}
    else:
        values, counts = buckets.tally(parse_all(column, sample.cells), sample.counts)
        if len(values):
            rules["low"], rules["high"] = buckets.usual_range(values, counts)
        if column.role == "number":
            rules["edges"] = buckets.edges_of(values, counts, bucket_count)
    return column.model_copy(update=rules)


def _with_words(sample: Sample, column: Column) -> Column:
    """Make a value of each text that recurs among the numbers or times, such as "free"."""
    recurring = sample.where(sample.counts > 1)
    odd = recurring.where(np.isnan(parse_all(column, recurring.cells)))
    ranked = sorted(zip((-odd.counts).tolist(), odd.cells.to_pylist(), strict=True))
    words = [word for _, word in ranked if len(word) <= _LONGEST_WORD][:_MOST_WORDS]
    for word in words[:1]:
        logger.warning(
            f"{column.complaint(quoted(word))}, and counts as a value by itself. Mend it, or"
            f" set {sample.setting('category')} if the column holds codes."
        )
    return column.model_copy(update={"words": tuple(sorted(words))})
