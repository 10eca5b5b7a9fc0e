"""The verdict on rows that are unlike a model's: a column has plainly changed, or only drifted."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from prectr.pipeline.data.encoding.absent import staged
from prectr.pipeline.data.encoding.columns import BLANKS, Column
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.profile import ColumnProfile, Profile
from prectr.pipeline.data.skew import magnitudes
from prectr.pipeline.data.skew.reference import column_profiles
from prectr.pipeline.data.skew.tally import ColumnTally, Tally
from prectr.pipeline.data.values import times
from prectr.pipeline.errors import UserError, quoted

FEWEST_ROWS = 30
"""Fewer rows say little about a share."""
_LEAST_DIFFERENCE = 0.1
_LEAST_EFFECT = 0.6
"""Cohen's h. It takes 0% to 9%, 30% to 59%, and 80% to 97%."""
_STANDARD_ERRORS = 4
_FAR_SHARE = 0.1
_LEAST_FACTOR = 8
_LEAST_GROWTH = 45
"""Integers that grow by less than seconds do from minutes may be a counter."""
_SAME_SHAPE = 0.15
_LARGEST_DRIFT = 0.5
_LONGEST_GAP = 400
"""A column that has gaps may be empty in so many rows of a sorted file."""
_MANY_VALUES = 16


class Finding(NamedTuple):
    sentence: str
    is_change: bool = False
    """Whether the column has plainly changed, so that scores and updates would be wrong."""


def enforce(findings: Mapping[str, Finding], place: str, allow_skew: bool) -> list[str]:
    """Refuse the columns that have changed, unless that is allowed. Return the warnings."""
    changes = [finding.sentence for finding in findings.values() if finding.is_change]
    if changes and not allow_skew:
        raise UserError(
            f"{place}: {' Also, '.join(changes)} Mend the rows, or go on with --allow-skew"
            " (in Python, allow_skew=True)."
        )
    return [f"{place}: {finding.sentence}" for finding in findings.values()]


def place_of(files: Sequence[str]) -> str:
    return files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1:,} more"


class SkewMonitor:
    """Compare rows with those that an encoder was fitted on. Threads may share one."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._profile = encoder.profile or Profile.of_training(encoder.schema)
        self._reference = "validation" if encoder.profile else "training"
        self._fields = {field.name: number for number, field in enumerate(encoder.schema.fields)}
        self.columns = column_profiles(encoder)
        self.numeric = {name for name, profile in self.columns.items() if profile.quantiles}

    def findings(self, tally: Tally) -> dict[str, Finding]:
        """Return the gravest finding on each column that has one, by its name."""
        found = {}
        for column in staged(self._encoder.columns):
            if column.name in tally.columns and (first := next(self._of(column, tally), None)):
                sentence = f"column {quoted(column.name)} {first.sentence}"
                found[column.name] = first._replace(sentence=sentence)
        return found

    def _of(self, column: Column, tally: Tally) -> Iterator[Finding]:
        now, before = tally.columns[column.name], self.columns[column.name]
        counts, ambiguity = now.counts, now.examples.get("ambiguity")
        if counts["rows"] < FEWEST_ROWS:
            yield from [Finding(ambiguity)] if ambiguity else []
            return
        if self._has_gone_empty(column, tally):
            usual = f"{1 - before.empty:.0%} of the training rows had it"
            yield Finding(f"has gone empty, though {usual}. A join may have broken.", True)
        if counts["unreadable"] >= max(FEWEST_ROWS, (counts["rows"] - counts["empty"]) / 2):
            yield Finding("cannot be read in most rows. Write it as in training.", True)
        sizes = magnitudes.from_quantiles(before.quantiles)
        is_sized = sizes.any() and now.sizes.sum() >= FEWEST_ROWS
        if is_sized and _has_other_unit(column, now, before, self._encoder.rows):
            medians = (_shown(column, magnitudes.median(each)) for each in (now.sizes, sizes))
            sentence = "has changed its unit: its values are around {}, and were around {}."
            yield Finding(sentence.format(*medians), True)
        missing, unknown = self._shares(column, tally)
        if ambiguity:
            is_off = column.role == "time" and now.sizes.any()
            is_off = is_off and times.certain_unit(magnitudes.median(now.sizes)) != 1
            yield Finding(ambiguity, bool(unknown or is_off))
        if counts["far"] >= max(_FAR_SHARE * counts["numbers"], _STANDARD_ERRORS):
            values = float(now.examples["far"]), column.low or 0.0, column.high or 0.0
            example, low, high = (_shown(column, value) for value in values)
            yield Finding(
                f"has {counts['far'] / counts['numbers']:.0%} of its values far outside the range"
                f" of training: {example}, against {low} to {high}. It may have grown, or a"
                " placeholder may stand for missing values."
            )
        is_varied = is_sized and column.role != "category" and np.count_nonzero(now.sizes) >= 8
        if is_varied and magnitudes.distance(now.sizes, sizes) > _LARGEST_DRIFT:
            medians = (_shown(column, magnitudes.median(each)) for each in (now.sizes, sizes))
            yield Finding(
                "has drifted far: its values are around {}, and were {}.".format(*medians)
            )
        yield from map(Finding, filter(None, (missing, unknown)))

    def _has_gone_empty(self, column: Column, tally: Tally) -> bool:
        now, usual = tally.columns[column.name], self.columns[column.name].empty
        rows, empty = now.counts["rows"], now.counts["empty"]
        values, unknown, _ = tally.fields[column.field_names[0]]
        if unknown == values and _is_blank(now.cells):
            empty = rows
        if usual > 1 - _LEAST_DIFFERENCE or rows - empty > 0.05 * (1 - usual) * rows:
            return False
        if self._profile.missing[self._fields[column.field_names[0]]] > 1 - _LEAST_DIFFERENCE:
            return False  # It was already empty in the newest rows that the model was measured on.
        is_gap = rows <= min(usual * self._encoder.rows, _LONGEST_GAP)
        return not usual or not (is_gap or self._are_of_one_user(tally, column))

    def _are_of_one_user(self, tally: Tally, but: Column) -> bool:
        """One user's candidates share the user's gaps, and a value of a column that has many."""
        encoder = self._encoder
        for column, vocabularies in zip(encoder.columns, encoder.by_column, strict=True):
            cells = tally.columns[column.name].cells if column.name in tally.columns else set()
            is_constant = column is not but and len(cells) == 1 and not _is_blank(cells)
            if is_constant and column.role != "time" and len(vocabularies[0].counts) > _MANY_VALUES:
                return True
        return False

    def _shares(self, column: Column, tally: Tally) -> tuple[str, str]:
        """Describe the shares of missing and of unknown values, where they are unusual."""
        profile, now, name = self._profile, tally.columns[column.name], column.field_names[0]
        field, (values, unknown, missing) = self._fields[name], tally.fields[name]

        def compared(count: int, expected: float) -> str:
            if not _is_far(count / values, now.counts["rows"], expected, profile.rows):
                return ""
            before = f"{expected:.0%} in {self._reference}"
            return f"in {count / values:.0%} of its values, against {before}"

        of_missing = of_unknown = ""
        if shares := compared(missing, profile.missing[field]):
            cause = "A join or a field upstream may have broken."
            if missing / values < profile.missing[field]:
                cause = "Its gaps may have been filled with a default."
            of_missing = f"is missing {shares}. {cause}"
        is_one_newcomer = len(now.cells) == 1 and profile.unknown[field] > 0.01
        shares = compared(unknown, profile.unknown[field])
        if shares and unknown / values > profile.unknown[field] and not is_one_newcomer:
            cause = "Its values lie where no training row's did, so the model may need an update."
            if example := now.examples.get("unknown"):
                cause = (
                    f"Values such as {quoted(example)} may be spelt another way, come from another"
                    " column, or be new since training."
                )
            of_unknown = f"is unknown to the model {shares}. {cause}"
        return of_missing, of_unknown


def _is_blank(cells: set[str | None]) -> bool:
    return all(str(cell).lower() in BLANKS for cell in cells) and len(cells) == 1


def _is_far(share: float, rows: int, expected: float, expected_rows: int) -> bool:
    """Tell whether two shares differ by much, and by more than chance."""
    if abs(share - expected) < _LEAST_DIFFERENCE:
        return False
    effect = 2 * abs(math.asin(share**0.5) - math.asin(expected**0.5))
    return effect > max(_LEAST_EFFECT, _STANDARD_ERRORS * math.sqrt(1 / rows + 1 / expected_rows))


def _has_other_unit(column: Column, tally: ColumnTally, old: ColumnProfile, rows: int) -> bool:
    """A new unit scales all values alike. A counter, new ids or a part of the rows do not."""
    new, now, before = tally.profile(), tally.sizes, magnitudes.from_quantiles(old.quantiles)
    if not new.quantiles or (len(tally.cells) == 1 and column.role != "time"):
        return False
    factor, distance = magnitudes.best_shift(now, before)
    is_rescaled = abs(new.noughts - old.noughts) > 0.7 or abs(new.whole - old.whole) > 0.5
    are_whole = min(old.whole, new.whole) > 0.95
    may_count = factor > 1 and (are_whole or column.role == "time")
    if max(factor, 1 / factor) < (_LEAST_GROWTH if may_count else _LEAST_FACTOR):
        return False
    is_varied = np.count_nonzero(now) >= 3
    if any(view.role == "category" for view in column.views):
        # Ids are spread evenly up to the greatest, in any range. Quantities have a long tail.
        is_quantity = column.inferred and magnitudes.decades(before, 0.75, 0.99) > 0.25
        is_quantity &= factor < 1 or not old.is_partial
        if not (is_rescaled or (is_varied and is_quantity)):
            return False
    elif is_varied and not may_count and magnitudes.share_beyond(now, before, 10) > 0.9:
        return True
    count = now.sum()
    is_part = magnitudes.largest_part(now, before) > np.clip(count / (4 * rows), 2e-4, 0.03)
    return bool(
        distance < _SAME_SHAPE + 1 / math.sqrt(min(count, rows))
        and abs(new.zeros - old.zeros) < _SAME_SHAPE + 1 / math.sqrt(tally.counts["numbers"])
        and (is_rescaled or not is_part)
    )


def _shown(column: Column, value: float) -> str:
    if column.role == "time" and abs(value) < 1e14:
        return str(np.datetime64(int(value), "s").astype("M8[D]"))
    return f"{value:,.6g}"
