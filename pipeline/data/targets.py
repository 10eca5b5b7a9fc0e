"""A row's targets are its labels and its weight. This is how they are stored, counted and read."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

LABEL, WEIGHT = "label", "weight"
NO_LABEL = -1


def extra_columns(labels: int, weighted: bool) -> dict[str, pa.DataType]:
    """Return the stored columns of every label but the first, and of the weight."""
    types = {f"{LABEL}{number}": pa.int8() for number in range(1, labels)}
    return types | ({WEIGHT: pa.float64()} if weighted else {})


def label_matrix(rows: pa.RecordBatch) -> NDArray[np.int8]:
    """Return the [rows, labels] labels of stored rows, with NO_LABEL for a missing one."""
    names = [name for name in rows.schema.names if name.startswith(LABEL)]
    return np.stack([rows[name].fill_null(NO_LABEL).to_numpy() for name in names], 1)


class ClassWeights(BaseModel):
    """The summed weights of each label's negatives and positives, and of all rows."""

    classes: list[tuple[float, float]]
    weight: float | None
    """None where rows have no weights, and the classes then have their counts."""

    @classmethod
    def of(cls, rows: pa.RecordBatch) -> Self:
        weighted = WEIGHT in rows.schema.names
        weights = rows[WEIGHT].fill_null(0).to_numpy() if weighted else np.ones(len(rows))
        classes = [
            (weights[values == 0].sum(), weights[values == 1].sum())
            for values in label_matrix(rows).T
        ]
        return cls(classes=classes, weight=weights.sum() if weighted else None)

    @classmethod
    def total(cls, tallies: Sequence[Self]) -> Self:
        classes = np.sum([tally.classes for tally in tallies], axis=0).tolist()
        weights = [tally.weight for tally in tallies if tally.weight is not None]
        return cls(classes=classes, weight=sum(weights) if weights else None)


class Targets(NamedTuple):
    """The targets of some rows. Weights of None are all equal."""

    labels: NDArray[np.int8]
    """The [rows, labels] labels are 1, 0 or NO_LABEL."""
    weights: NDArray[np.float64] | None
    """The sample weights have a mean of 1 over their split."""
    traffic_weights: NDArray[np.float64] | None
    """Weights that also make up for negatives that were dropped, and have a mean of 1 too."""


class Weighting(NamedTuple):
    """Turn a split's stored weights into those of the loss and of the metrics.

    They are divided by the split's mean, and not by a batch's. So the gradient is unbiased, no
    rank waits for another's sum, and the scale of the weights does not matter.
    """

    mean: float | None = None
    """The mean of the stored weights, if there are any."""
    negative_rate: float | None = None
    """The split kept this share of the first label's negatives."""
    negative_share: float = 0.0
    """Those negatives have this share of the split's weight."""

    @property
    def is_uniform(self) -> bool:
        return self.mean is None and self.negative_rate is None

    def targets(self, rows: pa.RecordBatch) -> Targets:
        labels = label_matrix(rows)
        weights = None if self.mean is None else rows[WEIGHT].fill_null(0).to_numpy() / self.mean
        if self.negative_rate is None:
            return Targets(labels, weights, weights)
        stands_for = 1 / self.negative_rate
        mean = 1 + self.negative_share * (stands_for - 1)
        factors = np.where(labels[:, 0] == 0, stands_for / mean, 1 / mean)
        return Targets(labels, weights, factors if weights is None else factors * weights)
