"""What tells a leak from a strong input. Each check describes the sign that it finds, if any.

An honest input may make some rows certain, as a child's age does its marital status. A leak either
separates the classes altogether, or is blank in one class and filled in much of the other.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prectr.modules.schema import FIRST_VALUE, MISSING, UNKNOWN

Clicked = NDArray[np.bool_]
Contingency = NDArray[np.int64]
"""[2, values]: each value's rows without a click, and with one."""

_SEPARATING_AUC = 0.995
_EVIDENCE = 12
"""A log likelihood ratio that chance reaches in about one column of a million."""
_FEW_VALUES = 32
_NEARLY_ALL, _MOST, _HALF, _SOME = 0.9, 0.75, 0.5, 0.1
"""Shares of a class. The less a sign looks like a leak, the more of a class it must cover."""
_PURE = 0.995


class _Marked(NamedTuple):
    """Some rows that point to one class, counted in it and in the other."""

    side: int
    """1 for the rows with a click, and 0 for those without."""
    hits: int
    strays: int
    classes: NDArray[np.int64]

    @classmethod
    def of(cls, table: Contingency, chosen: Any, side: int) -> "_Marked":
        marked = table[:, chosen].sum(1)
        return cls(side, marked[side], marked[1 - side], table.sum(1))

    @property
    def share(self) -> float:
        return float(self.hits / self.classes[self.side])

    @property
    def stray_share(self) -> float:
        return float(self.strays / self.classes[1 - self.side])

    def tell(self, share: float, precision: float, lift: float = 100) -> bool:
        """Tell whether they cover this share of the class, and so seldom stray, beyond chance."""
        if self.share < max(share, lift * self.stray_share):
            return False
        marked = np.array([self.strays, self.hits])[:: 1 if self.side else -1]
        cells = np.stack([marked, self.classes - marked])
        expected = np.outer(cells.sum(1), self.classes / self.classes.sum())
        evidence = cells[cells > 0] @ np.log(cells[cells > 0] / expected[cells > 0])
        return bool(self.hits >= precision * marked.sum() and evidence >= _EVIDENCE)

    def describe(self, what: str) -> str:
        return (
            f"{what} in {self.share:.0%} of the {('negative', 'positive')[self.side]} rows, and in"
            f" {self.stray_share:.1%} of the others"
        )


def in_ids(
    ids: NDArray[np.integer], clicked: Clicked, is_blank: Callable[[int], bool], what: str = "it"
) -> str | None:
    values, places, table = _table(ids, clicked)
    if sign := _filled(table, lambda place: is_blank(int(values[place])), what, values == UNKNOWN):
        return sign
    for side in (1, 0):
        if (empty := _Marked.of(table, values == MISSING, side)).tell(_HALF, _PURE):
            return empty.describe(f"{what} is empty")
    commonest = np.argsort(-table, axis=1)[:, :_FEW_VALUES]
    covered = np.take_along_axis(table, commonest, 1).cumsum(1) / table.sum(1, keepdims=True)
    # An id of many values in both classes is no leak, even if rows with one id share their label.
    if covered[:, -1].max() < _NEARLY_ALL:
        return None
    usual = commonest[0, : covered[0].searchsorted(0.999) + 1]
    unusual = _Marked.of(table, np.delete(np.arange(len(values)), usual), 1)
    if table[0].sum() >= 100 * len(usual) and unusual.tell(_NEARLY_ALL, _PURE):
        return unusual.describe(f"{what} has values of its own")
    # One half of the rows orders the values, and the other half judges that order.
    first = _counted(places[::2], clicked[::2], len(values))
    rates = (first[1] + clicked.mean()) / (first.sum(0) + 1)
    return _separating((table - first)[:, rates.argsort()], what)


def in_numbers(numbers: NDArray[Any], clicked: Clicked, what: str = "it") -> str | None:
    _, _, table = _table(numbers, clicked)
    if sign := _filled(table, lambda _: True, what):
        return sign
    for ordered, end in ((table, "higher"), (table[:, ::-1], "lower")):
        if sign := _separating(ordered, what):
            return sign
        below = ordered[0].cumsum()
        beyond = _Marked.of(ordered, slice(below.searchsorted(0.9995 * below[-1]) + 1, None), 1)
        if below[-1] >= 1000 and beyond.tell(_MOST, _PURE):
            return beyond.describe(f"{what} is {end} than usual")
    return None


def in_lists(
    ids: NDArray[np.int32], owners: NDArray[np.int64], target: NDArray[np.int8]
) -> str | None:
    """Look for common values that the lists of one class alone hold. Each id has its row."""
    kept = (target[owners] >= 0) & (ids >= FIRST_VALUE)
    ids, owners, classes = ids[kept], owners[kept], np.bincount(target[target >= 0])
    table = _counted(ids, target[owners] > 0, ids.max(initial=0) + 1)
    for side, share in ((1, 3 * _SOME), (0, _MOST)):
        shares = table[side] / classes[side]
        own = (shares >= _SOME / 2) & (table[1 - side] / classes[1 - side] <= shares / 30)
        own &= table[side] * np.log(classes.sum() / classes[side]) >= _EVIDENCE
        rows = np.bincount(target[np.unique(owners[own[ids]])], minlength=2)
        marked = _Marked(side, rows[side], rows[1 - side], classes)
        if marked.tell(share, _PURE) or marked.tell(_NEARLY_ALL, 0.9, 40):
            return marked.describe("it holds one of a few values")
    return None


def _filled(
    table: Contingency, is_blank: Callable[[int], bool], what: str, is_many: Any = False
) -> str | None:
    """Look for one value that nearly all of a class has, and much of the other class lacks."""
    for side in (1, 0):
        default = int(table[1 - side].argmax())
        others = np.arange(table.shape[1]) != default
        filled = _Marked.of(table, others, side)
        # A flag may honestly be nearly certain. It is odd that a count or a time should be.
        precision = 0.93 if (others * (1 + is_many)).sum() > 2 else 0.98
        is_plain = filled.tell(_NEARLY_ALL, 0, 40) or filled.tell(_MOST, precision, 30)
        is_likely = filled.tell(_HALF, precision, 30 if side else 100) or (
            side and filled.hits >= 30 and filled.tell(_SOME, _PURE)
        )
        if is_plain or (is_likely and is_blank(default)):
            return filled.describe(f"{what} differs from its default")
    return None


def _separating(table: Contingency, what: str) -> str | None:
    """Take the values as ascending scores."""
    if (classes := table.sum(1)).min() < 10:
        return None
    auc = table[1] @ (table[0].cumsum() - table[0] / 2) / classes.prod()
    return f"{what} alone has an AUC of {auc:.3f}" if auc >= _SEPARATING_AUC else None


def _table(
    cells: NDArray[Any], clicked: Clicked
) -> tuple[NDArray[Any], NDArray[np.intp], Contingency]:
    """Return the sorted values, each row's place among them, and their table."""
    values, places = np.unique(cells, return_inverse=True)
    return values, places, _counted(places, clicked, len(values))


def _counted(places: NDArray[np.integer], clicked: Clicked, size: int) -> Contingency:
    return np.stack([np.bincount(places[rows], minlength=size) for rows in (~clicked, clicked)])
