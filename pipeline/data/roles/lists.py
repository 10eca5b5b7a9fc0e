"""Deciding which lists are sequences or vectors, and fitting their rules."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.columns import AROUND_ITEMS, Column
from prectr.pipeline.data.encoding.sequences import DEFAULT_LENGTH, SUFFIX, SequenceColumn
from prectr.pipeline.data.encoding.vectors import MAX_VECTOR, VectorColumn, read_floats
from prectr.pipeline.data.roles import notation
from prectr.pipeline.data.roles.sample import MOST, Sample, role_setting, words_of
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.data.values.text import LIST_MARK, NULL_MARK
from prectr.pipeline.errors import UserError, quoted

logger = logging.getLogger(__name__)

_SEPARATORS = ("|", ",", ";", "^", " ")
_PROBED_CELLS = 20_000
_PROBED_FLOATS = 1 << 22
_TARGET_ROLES = ("category", "number", "log")
_HISTORY_WORDS = {
    *("hist", "history", "seq", "sequence", "past", "recent", "last", "prev", "previous"),
    *("clicked", "viewed", "watched", "seen", "bought"),
}


def kind_of(role: str | None) -> str:
    return (role or "").partition(":")[0].strip().lower()


def _separator(sample: Sample, chosen: str = "") -> str | None:
    """Return the separator that the user chose, or else the first that many cells hold."""
    if chosen:
        return " " if chosen == "space" else chosen
    plain = sample.having(rf"^[^{LIST_MARK}\[]")
    for mark in _SEPARATORS if len(plain) else ():
        if pc.match_substring(plain.cells, mark).true_count >= 0.2 * len(plain):
            return mark
    return "|" if len(plain) < len(sample) or not len(sample) else None


def sequence_target(
    sample: Sample, role: str | None, names: Sequence[str]
) -> tuple[str, str] | None:
    """Return the target among `names` and the separator, if the column may be a sequence."""
    known = {same_name(name): name for name in names if name != sample.name}
    if role is None:
        stem = same_name(sample.name).removesuffix(SUFFIX)
        separator = _separator(sample) if stem in known and stem != same_name(sample.name) else None
        return (known[stem], separator) if separator else None
    if kind_of(role) != "sequence":
        return None
    target, chosen = role.partition(":")[2], ""
    if same_name(target) not in known and ":" in target:
        target, _, chosen = target.partition(":")
    if same_name(target) not in known:
        raise UserError(
            f"Column {quoted(sample.name)} is a sequence of {quoted(target)}, which is no input and"
            f" no label. Name the column whose past values it lists, as in"
            f" {sample.setting('sequence:item')}, or make it a bag."
        )
    return known[same_name(target)], _separator(sample, chosen) or "|"


def warn_if_history(bag: str, columns: Iterable[Column]) -> None:
    """Name the role for a bag that is called as another column's history is, like hist_item_ids."""

    def stems(name: str) -> set[str]:
        return {word.removesuffix("s") for word in words_of(name)} - {"id", "list"}

    subject = stems(bag) - _HISTORY_WORDS
    if not (subject and words_of(bag) & _HISTORY_WORDS):
        return
    for column in columns:
        if column.role in _TARGET_ROLES and stems(column.name) == subject:
            logger.warning(
                f"column {quoted(bag)}: its lists are read as bags, which have no order and no"
                f" tie to {quoted(column.name)}. If they hold that column's past values, set"
                f" {role_setting(bag, f'sequence:{column.name}')}."
            )
            return


def sequence_column(
    sample: Sample, target: Column | str, separator: str, length: int | None, inferred: bool
) -> SequenceColumn | None:
    """Fit a sequence of a column, or of the label of that name. None means that it cannot be."""
    item = target if isinstance(target, Column) else Column(name=target, role="category")
    if item.role not in _TARGET_ROLES:
        if inferred:
            return None
        raise UserError(
            f"Column {quoted(sample.name)} is a sequence of {quoted(item.name)}, which is a"
            f" {item.role}. A target must be a category, a number or a label."
        )
    column = SequenceColumn(
        name=sample.name,
        role="sequence",
        separator=separator,
        hash_size=item.hash_size,
        inferred=inferred,
        item=item,
        of_label=isinstance(target, str),
        length=DEFAULT_LENGTH,
    )
    items, counts = column.split(sample.cells)
    if column.of_label:
        outcomes = Sample.of(item.name, pc.utf8_trim(items.unique(), AROUND_ITEMS))
        item = item.model_copy(update=notation.code_rules(outcomes.having(".")))
    length = length or min(int(counts.max(initial=1)), DEFAULT_LENGTH)
    return column.model_copy(update={"item": item, "length": length})


def grouped_into_histories(
    columns: Mapping[int, SequenceColumn], lengths_of: Callable[[int], NDArray[np.int64]]
) -> dict[int, SequenceColumn]:
    """Number the histories. `lengths_of` gives a column's lengths in some rows, by its place.

    Where the user set both roles, a few unequal rows are taken for mistakes, and refused later.
    """
    lengths, histories = {index: lengths_of(index) for index in columns}, list[list[int]]()

    def is_aligned(first: int, other: int) -> bool:
        filled = (lengths[first] > 0) | (lengths[other] > 0)
        unequal = np.count_nonzero(lengths[first] != lengths[other])
        is_inferred = columns[first].inferred or columns[other].inferred
        return bool(filled.any() and unequal <= (0 if is_inferred else 1 - MOST) * filled.sum())

    for index in columns:
        if members := next((found for found in histories if is_aligned(found[0], index)), None):
            members.append(index)
        else:
            histories.append([index])
    return {
        index: columns[index].model_copy(
            update={"history": number, "length": max(columns[member].length for member in members)}
        )
        for number, members in enumerate(histories)
        for index in members
    }


def vector_column(sample: Sample, role: str | None) -> VectorColumn | None:
    """Fit a vector, if the user set that role or the cells are lists of equally many fractions."""
    is_set = kind_of(role) == "vector"
    if not is_set and (
        role or not sample.mostly(rf"[{LIST_MARK}\[][-+.,0-9eEnaul {LIST_MARK}{NULL_MARK}\]\n]*")
    ):
        return None
    separator = _separator(sample, (role or "").partition(":")[2]) or "|"
    rules = {
        "name": sample.name,
        "separator": separator,
        "inferred": not is_set,
    }
    plain = Column.model_validate(rules | {"role": "bag"})
    length = int(read_floats(plain, sample.spread(16))[1].max(initial=1))
    floats, counts, broken = read_floats(
        plain, sample.spread(min(_PROBED_CELLS, _PROBED_FLOATS // length + 1))
    )
    length = int(np.bincount(counts[counts > 0], minlength=1).argmax())
    fits = (counts == length) & ~broken
    if not is_set and not (
        1 < length <= MAX_VECTOR
        and (np.nan_to_num(floats, posinf=0, neginf=0) % 1).any()
        and _all_of_length(sample, length)
        and (fits | (counts == 0)).all()
    ):
        return None
    if not (0 < length <= MAX_VECTOR and fits.any()):
        raise UserError(
            f"Column {quoted(sample.name)} cannot be a vector, which is 1 to {MAX_VECTOR:,}"
            f" numbers: it has cells such as {sample.example()}."
        )
    vectors = np.ma.masked_invalid(floats[fits.repeat(counts)].reshape(-1, length))
    means, deviations = vectors.mean(0).filled(0), vectors.std(0).filled(0)
    deviations[deviations <= 1e-6 * np.abs(means)] = 1
    statistics = {"means": means.tolist(), "deviations": deviations.tolist()}
    return VectorColumn.model_validate(rules | statistics | {"role": "vector"})


def _all_of_length(sample: Sample, length: int) -> bool:
    """Check the cells that were not probed too, where their marks tell their lengths."""
    lists = sample.having(f"^{LIST_MARK}.")
    return bool((pc.count_substring(lists.cells, LIST_MARK).to_numpy() == length).all())
