"""Noticing that the rows being scored are far from those that the model was validated on."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from prectr.modules.schema import FIRST_VALUE
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.encoder import Encoded, Encoder, owners
from prectr.pipeline.data.encoding.profile import Profile, tally
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.errors import quoted

FEWEST_ROWS = 30
"""Fewer rows say little about a share, so they wait for those of later calls."""
_LEAST_DIFFERENCE = 0.1
_LEAST_EFFECT = 0.6
"""This is Cohen's h. It takes 0% to 9%, 30% to 59%, and 80% to 97%."""
_STANDARD_ERRORS = 4
_FAR_SHARE = 0.1
_LARGEST_SHIFT = 0.5
"""This is the most by which the cumulative shares of a number's buckets may differ."""
_FEWEST_DISTINCT = 10
"""The candidates of one request all have one user, whose values alone show no skew."""


def is_far(share: float, rows: int, expected: float, expected_rows: int) -> bool:
    """Tell whether two shares differ by much, and by more than chance."""
    if abs(share - expected) < _LEAST_DIFFERENCE:
        return False
    effect = 2 * abs(math.asin(share**0.5) - math.asin(expected**0.5))
    return effect > max(_LEAST_EFFECT, _STANDARD_ERRORS * math.sqrt(1 / rows + 1 / expected_rows))


class SkewMonitor:
    """A monitor checks encoded chunks, and gathers small ones first. Threads may share one."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._profile = encoder.profile or Profile.of_training(encoder.schema)
        self._reference = "validation" if encoder.profile else "training"
        positions = {column.name: index for index, column in enumerate(encoder.columns)}
        self._column_of_field = [positions[column.name] for column in owners(encoder.columns)]
        self._waiting: list[Encoded] = []

    def add(self, chunk: Encoded) -> dict[str, str]:
        """Return a sentence on each column that is skewed, by the column's name."""
        chunks = [chunk]
        if chunk.ids.rows < FEWEST_ROWS:
            # A race between threads costs a few rows of evidence, where a lock could hang a fork.
            chunks = self._waiting
            chunks.append(chunk)
            if sum(waiting.ids.rows for waiting in chunks) < FEWEST_ROWS:
                return {}
            self._waiting = []
        found: dict[str, str] = {}
        for column, finding in self._findings(list(chunks)):
            found.setdefault(column.name, f"column {quoted(column.name)} {finding}")
        return found

    def _findings(self, chunks: Sequence[Encoded]) -> Iterator[tuple[Column, str]]:
        encoder, rows = self._encoder, sum(chunk.ids.rows for chunk in chunks)
        by_field = zip(*(chunk.ids.by_field(encoder.schema) for chunk in chunks), strict=True)
        for field, ids in enumerate(map(np.concatenate, by_field)):
            index, vocabulary = self._column_of_field[field], encoder.vocabularies[field]
            column = encoder.columns[index]
            if index in chunks[0].parsed and (
                not field or self._column_of_field[field - 1] < index
            ):
                parsed = np.concatenate([chunk.parsed[index] for chunk in chunks])
                if finding := _range(column, parsed) or _shift(column, parsed, ids, vocabulary):
                    yield column, finding
            examples = [token for chunk in chunks for token in chunk.unknown.get(index, ())]
            for finding in self._shares(field, ids, rows, examples):
                yield column, finding

    def _shares(
        self, field: int, ids: NDArray[np.int32], rows: int, examples: list[str]
    ) -> Iterator[str]:
        profile, known = self._profile, self._encoder.vocabularies[field].values
        values, unknown, missing = tally(ids)

        def compared(count: int, expected: float) -> str | None:
            if not is_far(count / values, rows, expected, profile.rows):
                return None
            before = f"{expected:.0%} in {self._reference}"
            return f"in {count / values:.0%} of its values, against {before}"

        if shares := compared(missing, profile.missing[field]):
            cause = "A join or a field upstream may have broken."
            if missing / values < profile.missing[field]:
                cause = "Its gaps may have been filled with a default."
            yield f"is missing {shares}. {cause}"
        is_one_newcomer = len(set(examples)) == 1 and profile.unknown[field] > 0.01
        shares = compared(unknown, profile.unknown[field])
        if shares and unknown / values > profile.unknown[field] and not is_one_newcomer:
            cause = "Its values lie where no training row's did, so the model may need an update."
            if examples and len(known):
                cause = (
                    f"It has {quoted(examples[0])} where training had values such as"
                    f" {quoted(known[len(known) // 2].as_py())}. They may be spelt another way,"
                    " come from another column, or be new since training."
                )
            yield f"is unknown to the model {shares}. {cause}"


def _range(column: Column, parsed: NDArray[np.float64]) -> str | None:
    """Describe values that lie far outside those of the training rows."""
    parsed = parsed[~np.isnan(parsed)]
    if column.count_far(parsed) < max(_FAR_SHARE * len(parsed), _STANDARD_ERRORS):
        return None
    low, high = column.plausible
    far = parsed[(parsed < low) | (parsed > high)]
    usual, example = (column.low or 0.0, column.high or 0.0), float(far[0])
    shown = [_shown(column, value) for value in (example, *usual)]
    return (
        f"has {len(far) / len(parsed):.0%} of its values far outside the range of training:"
        f" {shown[0]}, against {shown[1]} to {shown[2]}. Its unit may have changed, or a"
        " placeholder may stand for missing values."
    )


def _shown(column: Column, value: float) -> str:
    if column.role == "time" and abs(value) < 1e14:
        return str(np.datetime64(int(value), "s").astype("M8[D]"))
    return f"{value:.4g}"


def _shift(
    column: Column, parsed: NDArray[np.float64], ids: NDArray[np.int32], vocabulary: Vocabulary
) -> str | None:
    """Describe numbers that have moved within their range, as cents do when they become dollars."""
    if column.role == "time" or len(np.unique(parsed)) < _FEWEST_DISTINCT:
        return None
    tokens = enumerate(vocabulary.values.to_pylist(), FIRST_VALUE)
    buckets = sorted((int(token), i) for i, token in tokens if token.removeprefix("-").isdecimal())
    order = [i for _, i in buckets]
    now, before = (
        np.bincount(ids, minlength=len(vocabulary.counts))[order],
        vocabulary.counts[order],
    )
    if min(now.sum(), before.sum()) < FEWEST_ROWS:
        return None
    gaps = now.cumsum() / now.sum() - before.cumsum() / before.sum()
    if abs(gap := gaps[np.abs(gaps).argmax()]) <= _LARGEST_SHIFT:
        return None
    return (
        f"has far {'lower' if gap > 0 else 'higher'} values than in training, with a median of"
        f" {np.nanmedian(parsed):.4g}. Its unit or its scale may have changed."
    )
