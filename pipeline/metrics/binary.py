"""Exact AUC and logloss over all ranks, in memory that does not grow with the rows.

AUC is the share of (positive, negative) pairs in the right order, with a tie as half, and a pair
weighs the product of its rows' weights. TorchRec's AUC covers a recent window and does not group
ties. Here each rank spills its logits to disk in sorted runs. The ranks then go through the logits
range by range, and only positives travel.
"""

import math
import tempfile
from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.metrics.auc import RowWeights

RUN_ROWS = 1 << 19
"""The rows of a sorted run, and roughly the distinct logits of a range."""
MARK_EVERY = 1 << 10

_TALLY = np.dtype([("logit", "f4"), ("positives", "f8"), ("negatives", "f8")])
Tallies = NDArray[np.void]
"""The weight of the positives and of the negatives that have one logit."""


def field_rates(
    tallies: Mapping[str, torch.Tensor], context: DistributedContext
) -> dict[str, float]:
    """Return an objective's hits over its cases, as `NAME/fN`, for each field that had a case."""
    return {
        f"{name}/f{field}": hits / cases
        for name, counts in tallies.items()
        for field, (hits, cases) in enumerate(context.all_reduce_sum(counts).T.tolist())
        if cases
    }


class ClickMetrics:
    """Accumulate a rank's logits and labels for the exact metrics of all ranks."""

    def __init__(self) -> None:
        self._logits = np.empty(RUN_ROWS, np.float32)
        self._clicked = np.empty(RUN_ROWS, np.bool_)
        self._weights = np.empty(RUN_ROWS, np.float64)
        self._waiting = self._rows = 0
        self._loss = self._expected_clicks = self._negatives = 0.0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._runs: list[tuple[int, int, NDArray[np.float32]]] = []
        """Each sorted run's offset and length, and every MARK_EVERY-th of its logits."""

    def add(
        self, logits: NDArray[np.float32], clicked: NDArray[np.bool_], weights: RowWeights = None
    ) -> None:
        weights = np.ones(len(logits)) if weights is None else weights
        while len(logits):
            count = min(len(logits), RUN_ROWS - self._waiting)
            self._logits[self._waiting : self._waiting + count] = logits[:count]
            self._clicked[self._waiting : self._waiting + count] = clicked[:count]
            self._weights[self._waiting : self._waiting + count] = weights[:count]
            self._waiting += count
            logits, clicked, weights = logits[count:], clicked[count:], weights[count:]
            if self._waiting == RUN_ROWS:
                self._spill()

    def close(self) -> None:
        self._file.close()

    def result(self, context: DistributedContext) -> dict[str, float]:
        """Compute the metrics over all ranks' rows. Every rank must call this.

        If a class has no weight, the result has only the number of rows.
        """
        self._spill()
        local_marks = np.concatenate([marks for *_, marks in self._runs])
        marks = np.sort(np.concatenate(context.all_gather(local_marks)))
        bounds = [-np.inf, *np.unique(marks[:: RUN_ROWS // MARK_EVERY][1:]), np.inf]
        # `wrong` is twice the pairs in the wrong order. `below` counts earlier ranges' positives.
        wrong = below = 0.0
        for low, high in pairwise(bounds):
            tallies = np.concatenate(list(self._between(low, high)))
            positives = np.concatenate(context.all_gather(tallies[tallies["positives"] > 0]))
            positives = positives[positives["logit"].argsort()]
            before = np.concatenate([[0], positives["positives"].cumsum()])
            for side in ("left", "right"):
                passed = before[positives["logit"].searchsorted(tallies["logit"], side)]
                wrong += float((tallies["negatives"] * (passed + below)).sum())
            below += float(before[-1])
        sums = [wrong, self._negatives, self._loss, self._expected_clicks, self._rows]
        totals = context.all_reduce_sum(torch.tensor(sums, dtype=torch.float64))
        wrong, negatives, loss, expected_clicks, rows = totals.tolist()
        if not (below and negatives):
            return {"rows": int(rows)}
        weight = below + negatives
        constant_loss = -sum(part * math.log(part / weight) for part in (below, negatives))
        return {
            "auc": 1 - wrong / (2 * below * negatives),
            "logloss": loss / weight,
            "normalised_entropy": loss / constant_loss,
            "calibration": expected_clicks / below,
            "rows": int(rows),
        }

    def _spill(self) -> None:
        logits, clicked = self._logits[: self._waiting], self._clicked[: self._waiting]
        weights = self._weights[: self._waiting]
        losses = np.logaddexp(0, np.where(clicked, -logits, logits), dtype=np.float64)
        self._loss += float((losses * weights).sum())
        scores = torch.from_numpy(logits).double().sigmoid()
        self._expected_clicks += (scores * torch.from_numpy(weights)).sum().item()
        self._negatives += float(weights[~clicked].sum())
        distinct, which = np.unique(logits, return_inverse=True)
        run = np.empty(len(distinct), _TALLY)
        run["logit"] = distinct
        run["positives"] = np.bincount(which[clicked], weights[clicked], len(distinct))
        run["negatives"] = np.bincount(which[~clicked], weights[~clicked], len(distinct))
        self._runs.append((self._file.tell(), len(run), distinct[::MARK_EVERY].copy()))
        self._file.write(run.data)
        self._rows, self._waiting = self._rows + self._waiting, 0

    def _between(self, low: float, high: float) -> Iterator[Tallies]:
        for place, length, marks in self._runs:
            first, last = marks.searchsorted([low, high]).tolist()
            start, stop = max(first - 1, 0) * MARK_EVERY, min(last * MARK_EVERY, length)
            self._file.seek(place + start * _TALLY.itemsize)
            block = np.frombuffer(self._file.read((stop - start) * _TALLY.itemsize), _TALLY)
            yield block[(block["logit"] >= low) & (block["logit"] < high)]
