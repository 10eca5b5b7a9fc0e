"""AUC of rows that fit in memory."""

import numpy as np
from numpy.typing import NDArray

FEWEST_OF_A_CLASS = 10
"""With fewer clicks, or fewer other rows, an AUC says nothing."""


def placements(logits: NDArray[np.floating], clicked: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Each row's share of the other class that it is in the right order with, a tie as half.

    The mean over either class is the AUC.
    """
    shares = np.empty(len(logits))
    for own, signed in ((clicked, logits), (~clicked, -logits)):
        others = np.sort(signed[~own])
        passed = sum(others.searchsorted(signed[own], side) for side in ("left", "right"))
        shares[own] = passed / (2 * len(others))
    return shares


def auc(logits: NDArray[np.floating], clicked: NDArray[np.bool_]) -> float | None:
    if min(clicked.sum(), (~clicked).sum()) < FEWEST_OF_A_CLASS:
        return None
    return float(placements(logits, clicked)[clicked].mean())
