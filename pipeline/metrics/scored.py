"""What every metric reads of an evaluated batch, and how the labels' metrics are laid out."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prectr.modules.batch import Batch
from prectr.pipeline.metrics.auc import RowWeights

Metrics = dict[str, Any]
"""The first label's metrics. With several labels, `labels` has each one's by name."""

BATCHES_PER_READ = {"cpu": 1, "cuda": 8}
"""A read makes the host wait for the GPU, which then idles until the host has caught up."""


class Scored(NamedTuple):
    """The rows of a batch that have one label, without the padding."""

    rows: NDArray[np.intp]
    """Each row's place in the batch."""
    logits: NDArray[np.float32]
    clicked: NDArray[np.bool_]
    weights: RowWeights


def read_back(logits: Iterator[Tensor | None], device: torch.device) -> Iterator[Tensor | None]:
    """Yield each batch's logits, if it has any, on the host. One read serves several batches."""
    while waiting := list(islice(logits, BATCHES_PER_READ[device.type])):
        if parts := [part for part in waiting if part is not None]:
            yield from torch.cat(parts).cpu().split([len(part) for part in parts])
        else:
            yield from waiting


def scored_by_label(batch: Batch, labels: Tensor, logits: Tensor) -> list[Scored]:
    """Take a batch's [B, labels] labels and logits apart, with the weights of the traffic."""
    real = batch.real.cpu().numpy()
    weights = None if batch.traffic_weights is None else batch.traffic_weights.cpu().numpy()
    scored = []
    for values, of_label in zip(labels.cpu().numpy().T, logits.cpu().numpy().T, strict=True):
        rows = np.flatnonzero(real & (values >= 0))
        of_rows = None if weights is None else weights[rows]
        scored.append(Scored(rows, of_label[rows], values[rows] > 0, of_rows))
    return scored


def joined(of_labels: Sequence[Mapping[str, Any]], names: Sequence[str]) -> Metrics:
    """Lay out each label's metrics as result.json does. A single label has no `names`."""
    labels = {name: dict(metrics) for name, metrics in zip(names, of_labels, strict=False)}
    return {**of_labels[0], **({"labels": labels} if labels else {})}


def by_label(metrics: Metrics) -> list[Metrics]:
    """Return each label's metrics, in the order of the labels."""
    return list(metrics["labels"].values()) if "labels" in metrics else [metrics]
