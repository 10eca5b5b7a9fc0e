"""Exact AUC and logloss over all ranks."""

import numpy as np
import torch
from numpy.typing import NDArray

from prectr.pipeline.world import World


def click_metrics(
    logits: NDArray[np.float32], clicked: NDArray[np.bool_], world: World
) -> dict[str, float]:
    """From each rank's own rows. Only the positives' logits travel.

    AUC is the share of (positive, negative) pairs in the right order, with a tie as half.
    TorchRec's own AUC covers a recent window and does not group ties.
    """
    positives = np.sort(np.concatenate(world.gather(logits[clicked])))
    negatives = np.sort(logits[~clicked])
    # Twice the count of positives below each negative, plus the count of those level with it.
    wrong = sum(int(positives.searchsorted(negatives, side).sum()) for side in ("left", "right"))
    loss = np.logaddexp(0, np.where(clicked, -logits, logits), dtype=np.float64).sum()
    wrong, rows = world.sum(torch.tensor([wrong, len(logits)])).tolist()
    pairs = len(positives) * (rows - len(positives))
    return {
        "auc": 1 - wrong / (2 * pairs),
        "logloss": world.sum(torch.tensor(loss)).item() / rows,
        "rows": rows,
    }
