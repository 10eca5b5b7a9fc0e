"""AUC of rows that fit in memory."""

import numpy as np
from numpy.typing import NDArray

FEWEST_OF_A_CLASS = 10
"""With fewer clicks, or fewer other rows, an AUC says nothing."""

RowWeights = NDArray[np.float64] | None
"""The weights of some rows. None means that all weigh the same."""


def placements(
    logits: NDArray[np.floating], clicked: NDArray[np.bool_], weights: RowWeights = None
) -> NDArray[np.float64]:
    """Return the share of the other class's weight with which each row is in the right order.

    A tie counts as half. The weighted mean of these shares over either class is the AUC.
    """
    shares, weights = np.empty(len(logits)), np.ones(len(logits)) if weights is None else weights
    for in_class, signed in ((clicked, logits), (~clicked, -logits)):
        order = signed[~in_class].argsort()
        others, below = signed[~in_class][order], np.r_[0, weights[~in_class][order].cumsum()]
        left, right = (others.searchsorted(signed[in_class], side) for side in ("left", "right"))
        shares[in_class] = (below[left] + below[right]) / (2 * below[-1])
    return shares


def has_both_classes(clicked: NDArray[np.bool_], weights: RowWeights = None) -> bool:
    """Tell whether each class has enough rows that weigh anything for a metric to be of use."""
    counted = clicked if weights is None else clicked[weights > 0]
    return bool(min(counted.sum(), (~counted).sum()) >= FEWEST_OF_A_CLASS)


def weights_of(rows: NDArray[np.bool_], weights: RowWeights) -> RowWeights:
    """Return the weights of the chosen rows."""
    return None if weights is None else weights[rows]


def auc(
    logits: NDArray[np.floating], clicked: NDArray[np.bool_], weights: RowWeights = None
) -> float | None:
    """Return the AUC, or None if either class has too few rows for it to mean anything."""
    if not has_both_classes(clicked, weights):
        return None
    shares = placements(logits, clicked, weights)[clicked]
    return float(np.average(shares, weights=weights_of(clicked, weights)))
