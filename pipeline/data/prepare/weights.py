"""Parsing the text of sample weights."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.data.values import numbers
from prectr.pipeline.errors import UserError, quoted

MAX_WEIGHT = 1e100
"""Up to this weight, no sum over a split overflows."""


def parse_weights(
    cells: pa.DictionaryArray, labelled: NDArray[np.bool_], place_of: Callable[[int], str]
) -> pa.Array:
    """Return each labelled row's weight. `place_of` names a row's cell by the row's number."""
    distinct = numbers.read_plain(cells.dictionary)
    odd = np.flatnonzero(np.isnan(distinct))
    distinct[odd] = [numbers.read(text or "") for text in cells.dictionary.take(odd).to_pylist()]
    weights = distinct[cells.indices.to_numpy()]
    if len(bad := np.flatnonzero(labelled & ~((weights >= 0) & (weights <= MAX_WEIGHT)))):
        row = int(bad[0])
        raise UserError(
            f"{place_of(row)} {_fault(cells[row].as_py(), weights[row])}. Every labelled row needs"
            f" a weight from 0 to {MAX_WEIGHT:g}."
        )
    return pa.array(weights, mask=~labelled)


def _fault(text: str | None, weight: float) -> str:
    if not text:
        return "is empty"
    if weight < 0:
        cause = "is negative"
    elif np.isfinite(weight):
        cause = "is too large"
    elif np.isinf(weight) or text.lower() == "nan":
        cause = "is not finite"
    else:
        cause = "cannot be read as a number"
    return f"holds {quoted(text)}, which {cause}"
