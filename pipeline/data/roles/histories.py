"""Finding the column whose past values a list holds, and fitting the rules of that sequence."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.columns import AROUND_ITEMS, Column
from prectr.pipeline.data.encoding.sequences import DEFAULT_LENGTH, SUFFIX, SequenceColumn
from prectr.pipeline.data.encoding.tokens import spelt_all, split_all
from prectr.pipeline.data.roles import notation
from prectr.pipeline.data.roles.lists import kind_of, named_separator, separator_of
from prectr.pipeline.data.roles.sample import MOST, Sample, words_of
from prectr.pipeline.data.values.arrays import as_mask
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.data.values.numbers import read_plain
from prectr.pipeline.errors import UserError, quoted

TARGET_ROLES = ("category", "number", "log")
_LEAST_SHARED = 0.3
_MANY_SHARED = 50
_SMALL_RANGE = 16
"""Two columns of fewer integers often have the same range by chance."""
_PLAIN = Column(name="", role="category")


def declared_target(
    sample: Sample, role: str | None, names: Sequence[str]
) -> tuple[str, str] | None:
    """Return the target among `names` and the separator, if the role or the suffix names one."""
    known = {same_name(name): name for name in names if name != sample.name}
    if role is None:
        stem = same_name(sample.name).removesuffix(SUFFIX)
        is_suffixed = stem in known and stem != same_name(sample.name)
        return (known[stem], mark) if is_suffixed and (mark := separator_of(sample)) else None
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
    return known[same_name(target)], named_separator(chosen) or separator_of(sample) or "|"


def is_named_after(name: str, target: str) -> bool:
    """Tell whether a name such as hist_item_ids has the words of one such as item_id."""
    own, others = ({w.removesuffix("s") for w in words_of(n)} - {"id"} for n in (name, target))
    return bool(others) and others <= own


class Lists(NamedTuple):
    """A column of lists: its distinct items, and the items of some rows with each one's row."""

    distinct: Sample
    items: pa.Array
    rows: NDArray[np.int64]

    @classmethod
    def of(cls, distinct: Sample, bag: Column, cells: pa.Array) -> "Lists":
        lists = split_all(bag, cells)
        items = spelt_all(_PLAIN, pc.utf8_trim(lists.flatten(), AROUND_ITEMS))
        return cls(respelt(distinct), items, pc.list_parent_indices(lists).to_numpy())

    def evidence(self, target: Sample, cells: Callable[[], pa.Array]) -> float:
        """Score how surely the items are values of the target, which has `cells` in those rows.

        0 means that they are not. Small integers overlap by chance, and need more evidence.
        """
        items = self.distinct
        shared = as_mask(pc.is_in(items.cells, target.cells))
        if not shared.any() or len(target) < 3:
            return 0
        share = max(shared.mean(), items.counts[shared].sum() / items.rows)
        if share < (_LEAST_SHARED if shared.sum() < _MANY_SHARED else _LEAST_SHARED / 10):
            return 0
        own, others = read_plain(items.cells), read_plain(target.cells)
        is_plain = np.isin(own + 1, others).sum() < shared.sum() / 2
        if not is_plain and len(target) >= _SMALL_RANGE:
            ends = [np.nanquantile(values, [0.01, 0.99]) for values in (own, others)]
            is_plain = np.abs(ends[0] - ends[1]).max() <= 0.05 * np.ptp(ends[1])
        is_named = is_named_after(items.name, target.name)
        signs = 2 * is_plain + 2 * self._meet_in_rows(spelt_all(_PLAIN, cells())) + 1.5 * is_named
        return float(signs and signs + shared.sum() / (len(items) + len(target)))

    def _meet_in_rows(self, own: pa.Array) -> bool:
        """Tell whether a row's value is in its own list far more or less often than in others."""
        found, by_chance = (
            len(np.unique(self.rows[as_mask(pc.equal(self.items, own.take(rows)))]))
            for rows in (self.rows, (self.rows + len(own) // 2) % len(own))
        )
        if found > MOST * len(own) and found > 2 * by_chance:  # It is taken from the list.
            return False
        gap = abs(found - by_chance)
        return bool(gap > 5 * (found + by_chance) ** 0.5 and gap > min(found, by_chance) / 2)


def respelt(sample: Sample) -> Sample:
    return Sample.of(sample.name, spelt_all(_PLAIN, sample.cells), sample.counts)


def sequence_column(
    sample: Sample, target: Column | str, separator: str, length: int | None, inferred: bool
) -> SequenceColumn | None:
    """Fit a sequence of a column, or of the label of that name. None means that it cannot be."""
    item = target if isinstance(target, Column) else Column(name=target, role="category")
    if item.role not in TARGET_ROLES:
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
    columns: Mapping[str, SequenceColumn], lengths: Mapping[str, NDArray[np.int64]]
) -> dict[str, SequenceColumn]:
    """Number the histories, given the lengths of each column's lists in some rows.

    Where the user set both roles, a few unequal rows are taken for mistakes, and refused later.
    """
    histories: list[list[str]] = []

    def is_aligned(first: str, other: str) -> bool:
        filled = (lengths[first] > 0) | (lengths[other] > 0)
        unequal = np.count_nonzero(lengths[first] != lengths[other])
        is_inferred = columns[first].inferred or columns[other].inferred
        return bool(filled.any() and unequal <= (0 if is_inferred else 1 - MOST) * filled.sum())

    for name in columns:
        if members := next((found for found in histories if is_aligned(found[0], name)), None):
            members.append(name)
        else:
            histories.append([name])
    return {
        name: columns[name].model_copy(
            update={"history": number, "length": max(columns[member].length for member in members)}
        )
        for number, members in enumerate(histories)
        for name in members
    }
