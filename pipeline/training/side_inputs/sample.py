"""The training rows that target statistics count."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.modules.schema import UNKNOWN
from prectr.modules.side_inputs.statistics import FOLDS
from prectr.modules.side_inputs.tally_table import packed
from prectr.pipeline.data.dataset import MOMENT, Dataset

MAX_ROWS = 1 << 20
_MAX_CELLS = 1 << 26


class RowSample(NamedTuple):
    """The first rows of a split. Training rows are stored shuffled, so any will do."""

    ids: NDArray[np.int32]
    """The ids have the shape [fields of one id, rows]."""
    clicks: NDArray[np.float64]
    """The [labels, rows] weights of the clicked rows, with 0 for the others."""
    weights: NDArray[np.float64]
    """The [labels, rows] weights, with 0 where a label is missing."""
    moments: NDArray[np.float64] | None = None
    is_grouped: bool = False
    """Whether rows with one moment share an outcome."""
    may_be_scored: bool = False

    @classmethod
    def of(cls, train: Dataset) -> Self:
        fields = train.schema.single_valued
        rows = train.share(min(1, min(MAX_ROWS, _MAX_CELLS // len(fields)) / len(train)))
        ids = np.empty((len(fields), len(rows)), np.int32)
        clicks, weights = np.empty((2, len(train.schema.labels) or 1, len(rows)))
        moments = np.empty(len(rows)) if rows.order else None
        parts = rows.read_ahead(partial(rows.read, extra_targets=True), rows.groups)
        for read, end in zip(parts, rows.sizes.cumsum(), strict=True):
            span = slice(end - len(read), end)
            labels, given, _ = rows.weighting.targets(read)
            ids[:, span] = [read.column(field).to_numpy() for field in fields]
            if (lacking := rows.lacking_in(read)) is not None:
                ids[:, span][lacking.T[fields]] = UNKNOWN
            weights[:, span] = (labels.T >= 0) * (1 if given is None else given / train.copies)
            clicks[:, span] = weights[:, span] * (labels.T > 0)
            if moments is not None:
                moments[span] = read[MOMENT].to_numpy()
        return cls(ids, clicks, weights, moments, train.splitting.is_grouped)

    @classmethod
    def after(cls, rows: Dataset, skipped: int) -> "RowSample":
        """Return the rows that follow the first `skipped`, without their labels."""
        group = int(rows.firsts.searchsorted(skipped, "right")) - 1
        read = cls.of(replace(rows, groups=rows.groups[group:]))
        start = skipped - rows.firsts[group]
        nothing = np.zeros_like(read.weights[:, start:])
        moments = None if read.moments is None else read.moments[start:]
        return RowSample(read.ids[:, start:], nothing, nothing, moments)

    def spread(self, most: int) -> "RowSample":
        """Return `most` evenly spaced rows, or all if there are no more."""
        size = self.ids.shape[1]
        return self.take(np.linspace(0, size, min(most, size), endpoint=False).astype(np.intp))

    def take(self, rows: NDArray[np.intp]) -> "RowSample":
        clicks, weights = self.clicks.take(rows, 1), self.weights.take(rows, 1)
        moments = None if self.moments is None else self.moments[rows]
        return RowSample(self.ids.take(rows, 1), clicks, weights, moments, self.is_grouped)

    def folds(self, edges: NDArray[np.float64] | None) -> NDArray[np.intp]:
        """Return each row's fold, as `TargetStatistics.folds` does."""
        if edges is None or self.moments is None:
            return np.arange(self.ids.shape[1]) % FOLDS
        return edges.searchsorted(self.moments, "right") % FOLDS

    def keys(
        self, number: int, cross: tuple[int, int]
    ) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
        """Return the keys of a cross, and the rows that have one.

        An out-of-vocabulary id has none, so no score changes when its value joins the vocabulary.
        """
        left, right = self.ids[cross[0]], self.ids[cross[1]]
        rows = np.flatnonzero((left != UNKNOWN) & (right != UNKNOWN))
        return packed(number, left[rows].astype(np.int64), right[rows]), rows


def numbered(keys: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """Return the distinct keys, and each key's place among them."""
    encoded = pa.array(keys).dictionary_encode()
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy().astype(np.intp)


def rate_of(clicks: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the click rate of these sums, which is never quite 0 or 1."""
    return (clicks + 0.5) / (weights + 1)
