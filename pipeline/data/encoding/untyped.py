"""An encoder of version 1 tells types apart that Python's values do not. Here they are restored.

A file's float32 0.1 reaches Python as 0.10000000149011612, and its durations lose their unit. The
encoder's edges and vocabulary show which type the training files had. Version 2 needs none of this.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from prectr.modules.schema import UNKNOWN
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.data.values import numbers
from prectr.pipeline.data.values.text import LIST_MARK, PER_SECOND, text_of

_PLAIN = (str, int, bool, type(None))
_MOST_GUESSED = 4


def as_in_training(column: Column, vocabulary: Vocabulary, value: Any) -> Any:
    """Return the value in the type that the training files most likely had."""
    if type(value) in _PLAIN:
        return value
    if column.is_parsed:
        if type(value) is timedelta:  # Nothing shows the unit, so it is reported as unreadable.
            return f"{value} (no unit)"
        return value if type(value) is not float or value in column.edges else _narrowed(value)
    text = text_of(value) or ""
    if column.role == "bag" and text.startswith(LIST_MARK):
        return [as_in_training(column, vocabulary, item) for item in value]
    if column.hash_size:
        return _narrowed(value)
    for candidate in _candidates(value):
        if vocabulary.id_of(column.spelt(text_of(candidate) or "")) != UNKNOWN:
            return candidate
    return value


def _candidates(value: Any) -> Iterator[Any]:
    yield value
    yield from (_inside(value, _narrowed), _inside(value, _bare))
    yield from (_inside(value, partial(_in_unit, unit)) for unit in PER_SECOND)
    if isinstance(value, Mapping):
        # pandas makes floats of a struct's integers, if any of them is missing.
        whole = [key for key, item in value.items() if type(item) is float and item.is_integer()]
        for count in range(1, min(len(whole), _MOST_GUESSED) + 1):
            for keys in combinations(whole[:_MOST_GUESSED], count):
                mended = {**value, **{key: int(value[key]) for key in keys}}
                yield from (mended, _inside(mended, _narrowed))


def _inside(value: Any, retype: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _inside(item, retype) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_inside(item, retype) for item in value)
    return retype(value)


def _narrowed(value: Any) -> Any:
    is_widened = type(value) is float and numbers.as_float32(value) == value
    return np.float32(value) if is_widened else value


def _bare(value: Any) -> Any:
    is_fraction = isinstance(value, Decimal) and value.is_finite() and 0 < abs(value) < 1
    return (text_of(value) or "").replace("0.", ".", 1) if is_fraction else value


def _in_unit(unit: str, value: Any) -> Any:
    if type(value) is not timedelta:
        return value
    count, rest = divmod(value // timedelta(microseconds=1) * PER_SECOND[unit], 10**6)
    return value if rest else count
