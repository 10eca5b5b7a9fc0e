"""AUC of rows that fit in memory."""

import numpy as np
from numpy.typing import NDArray

FEWEST_OF_A_CLASS = 10
"""With fewer clicks, or fewer other rows, an AUC says nothing."""


def placements(logits: NDArray[np.floating], clicked: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return the share of the other class with which each row is in the right order.

    A tie counts as half. The mean of these shares over either class is the AUC.
    """
    shares = np.empty(len(logits))
    for in_class, signed in ((clicked, logits), (~clicked, -logits)):
        others = np.sort(signed[~in_class])
        passed = sum(others.searchsorted(signed[in_class], side) for side in ("left", "right"))
        shares[in_class] = passed / (2 * len(others))
    return shares


def auc(logits: NDArray[np.floating], clicked: NDArray[np.bool_]) -> float | None:
    """Return the AUC, or None if either class has too few rows for it to mean anything."""
    if min(clicked.sum(), (~clicked).sum()) < FEWEST_OF_A_CLASS:
        return None
    return float(placements(logits, clicked)[clicked].mean())
