"""Finding the columns that hold lists, and which of those are vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prectr.pipeline.data.encoding.columns import AROUND_ITEMS, MAX_BAG, Column
from prectr.pipeline.data.encoding.tokens import split_all
from prectr.pipeline.data.encoding.vectors import MAX_VECTOR, VectorColumn, read_floats
from prectr.pipeline.data.roles.sample import FEW_VALUES, MOST, Sample
from prectr.pipeline.data.values import numbers, spellings
from prectr.pipeline.data.values.arrays import as_mask
from prectr.pipeline.data.values.text import LIST_MARK, NULL_MARK
from prectr.pipeline.errors import UserError, quoted

_SEPARATORS = ("|", ",", ";", "^", " ")
_PROBED_CELLS = 20_000
_PROBED_FLOATS = 1 << 22
_JOINED_SHARE = 0.2
_RECURRENCE = 4
"""On average, a tag or a word stands in at least so many distinct cells."""
_FLOATS = rf"[-+.,;|^0-9eEnaulNAifIty {LIST_MARK}{NULL_MARK}\[\]\n]*"


def kind_of(role: str | None) -> str:
    return (role or "").partition(":")[0].strip().lower()


def named_separator(name: str) -> str:
    return " " if name == "space" else name


def separator_of(sample: Sample) -> str | None:
    """Return the first separator that many cells hold, or else None unless they are typed lists."""
    plain = sample.having(rf"^[^{LIST_MARK}\[]")
    for mark in _SEPARATORS if len(plain) else ():
        if pc.match_substring(plain.cells, mark).true_count >= _JOINED_SHARE * len(plain):
            return mark
    return "|" if len(plain) < len(sample) or not len(sample) else None


def items_of(sample: Sample, bag: Column) -> Sample:
    """Count the items in some of the distinct lists."""
    items = split_all(bag, sample.spread(_PROBED_CELLS)).flatten()
    return Sample.of(sample.name, pc.utf8_trim(items, AROUND_ITEMS)).having(".")


def are_lists(sample: Sample) -> bool:
    """Tell typed lists, lists in brackets and values joined by |, but no keys such as site|slot."""
    is_listed = as_mask(pc.starts_with(sample.cells, LIST_MARK))
    if not sample.are_stray(is_listed):
        is_empty = sample.where(is_listed).cells[:2].to_pylist() == [LIST_MARK]
        return not (is_empty and len(sample.having(r"^\{")))  # Arrow's empty map is such a list.
    if sample.mostly(spellings.BRACKETED) and len(sample.having(r"""^\[(['"]|-?[0-9.]|.*,)""")):
        longest = pc.max(pc.count_substring_regex(sample.cells, r"[,\s]+")).as_py()
        return bool(longest < MAX_BAG)
    marks = pc.count_substring(sample.cells, "|").to_numpy()
    if not marks.any() or np.count_nonzero(marks) < _JOINED_SHARE * len(marks):
        return False
    return not sample.are_stray(marks != np.bincount(marks, sample.counts).argmax())


def bag_separator(sample: Sample) -> str | None:
    """Return the separator of cells that list tags, ids or words."""
    if len(sample) <= FEW_VALUES or sample.mostly(r"\{.*"):  # A record is one value.
        return None
    for separator in _SEPARATORS:
        marks = pc.count_substring(sample.cells, separator).to_numpy()
        is_joined = np.count_nonzero(marks) >= _JOINED_SHARE * len(sample)
        # A pair such as "Smith, John" or origin,destination has an order.
        if is_joined and marks.max() < MAX_BAG and not sample.are_most(marks == 1):
            lists = pc.split_pattern(sample.spread(_PROBED_CELLS), separator)
            if _are_bags(sample, lists, separator):
                return separator
    return None


def _are_bags(sample: Sample, lists: pa.Array, separator: str) -> bool:
    """A bag's values may stand anywhere in it, where the parts of a name or an address may not."""
    parts = pc.utf8_trim(lists.flatten(), AROUND_ITEMS)
    is_first = np.diff(pc.list_parent_indices(lists).to_numpy(), prepend=-1) > 0
    firsts = parts.filter(is_first)
    distinct = Sample.of(sample.name, parts).having(".")
    if distinct.rows < _RECURRENCE * len(distinct):  # Ids may be rare, if their number varies.
        is_fixed = np.bincount(lists.value_lengths()).max() >= MOST * len(lists)
        return distinct.mostly(r"[\w-]*[0-9][\w-]*") and not is_fixed
    if pc.is_in(firsts, parts.filter(~is_first)).true_count < len(firsts) / 2:
        is_prose = separator == " " and len(parts) > 6 * len(lists)  # It starts with capitals.
        return is_prose and _are_unique(sample)
    return separator != " " or distinct.mostly(r".*[0-9_].*") or _are_unique(sample)


def _are_unique(sample: Sample) -> bool:
    """A title that recurs is learnt as one value, and free text only through its words."""
    return bool(np.count_nonzero(sample.counts == 1) > 0.1 * sample.rows)


def vector_column(sample: Sample, role: str | None) -> VectorColumn | None:
    """Fit a vector, if the user set that role or the cells are lists of equally many fractions."""
    is_set = kind_of(role) == "vector"
    if not is_set and (role or not _may_be_vectors(sample)):
        return None
    separator = named_separator((role or "").partition(":")[2]) or separator_of(sample) or "|"
    rules = {"name": sample.name, "separator": separator, "inferred": not is_set}
    plain = Column.model_validate(rules | {"role": "bag"})
    length = int(read_floats(plain, sample.spread(16))[1].max(initial=1))
    floats, counts, broken = read_floats(
        plain, sample.spread(min(_PROBED_CELLS, _PROBED_FLOATS // length + 1))
    )
    length = int(np.bincount(counts[counts > 0], minlength=1).argmax())
    fits = (counts == length) & ~broken
    kept = floats[fits.repeat(counts)]
    # Quantised vectors are small integers with both signs, which no ids are.
    is_real = np.count_nonzero((kept % 1 > 0) | ((kept < -1) & (kept >= -128))) > 1
    misfits = np.count_nonzero(~fits & (counts > 0))
    are_regular = misfits <= max(sample.rows >= 10, (1 - MOST) * len(counts))
    if not is_set and not (1 < length <= MAX_VECTOR and is_real and are_regular):
        return None
    if not (0 < length <= MAX_VECTOR and fits.any()):
        raise UserError(
            f"Column {quoted(sample.name)} cannot be a vector, which is 1 to {MAX_VECTOR:,}"
            f" numbers: it has cells such as {sample.example()}."
        )
    vectors = np.ma.masked_invalid(kept.reshape(-1, length))
    means, deviations = vectors.mean(0).filled(0), vectors.std(0).filled(0)
    deviations[deviations <= 1e-6 * np.abs(means)] = 1
    statistics = {"means": means.tolist(), "deviations": deviations.tolist()}
    return VectorColumn.model_validate(rules | statistics | {"role": "vector"})


def _may_be_vectors(sample: Sample) -> bool:
    if sample.mostly(rf"[{LIST_MARK}\[]{_FLOATS}"):
        return True
    is_joined = len(sample) > FEW_VALUES and sample.mostly(rf"{_FLOATS}[,;|^ ]{_FLOATS}")
    return is_joined and not sample.mostly(numbers.WRITTEN) and sample.has_some(r"\.")
