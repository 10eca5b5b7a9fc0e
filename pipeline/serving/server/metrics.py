"""Counts for Prometheus. Each worker adds to its own row of an array that all of them can read.

prometheus-client's own way across processes takes a call for each score and each field, which
would cost more than the model does. So it only formats the sums.
"""

import mmap
import os
import threading
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from prectr.modules.schema import FIRST_VALUE, MISSING, UNKNOWN
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.ids import Ids
from prectr.pipeline.data.encoding.profile import Profile
from prectr.pipeline.io import storage
from prectr.pipeline.serving.server.snapshot import Snapshot

ROUTES = ("predict", "infer")
SWAPS = ("done", "refused")
_SKEWS = ("changed", "drifted", "unreadable")
_STATUSES = (200, 400, 404, 408, 413, 415, 422, 499, 500, 503)
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
_SCORES = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.02, 0.05, *(n / 10 for n in range(1, 10)))
_COUNTS_FILE = "counts"
_KINDS = FIRST_VALUE + 1
"""A value is missing, unknown or known."""


def _shared_zeros(*shape: int) -> NDArray[np.float64]:
    """Return an array that processes forked later share."""
    return np.frombuffer(mmap.mmap(-1, 8 * int(np.prod(shape))), np.float64).reshape(shape)


class ServerCounts:
    """Counts that outlast every model and every worker."""

    def __init__(self, workers: int) -> None:
        self.swaps, self.restarts = _shared_zeros(len(SWAPS)), _shared_zeros(1)
        self._requests = _shared_zeros(workers, len(ROUTES), len(_STATUSES))
        self._seconds = _shared_zeros(workers, len(ROUTES), len(_SECONDS) + 2)
        self._rows = _shared_zeros(workers)

    def add(self, worker: int, route: str, status: int, seconds: float, rows: int) -> None:
        place = ROUTES.index(route)
        self._requests[worker, place, _STATUSES.index(status)] += 1
        self._seconds[worker, place, bisect_left(_SECONDS, seconds)] += 1
        self._seconds[worker, place, -1] += seconds
        self._rows[worker] += rows

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "prectr_requests", "Scoring requests.", labels=["route", "status"]
        )
        errors = CounterMetricFamily("prectr_errors", "Requests with no scores.", labels=["route"])
        for route, counts in zip(ROUTES, self._requests.sum(0), strict=True):
            errors.add_metric([route], counts[1:].sum())
            for status, count in zip(_STATUSES, counts, strict=True):
                requests.add_metric([route, str(status)], count)
        seconds = HistogramMetricFamily(
            "prectr_request_duration_seconds",
            "From a request's head to its answer.",
            labels=["route"],
        )
        for route, counts in zip(ROUTES, self._seconds.sum(0), strict=True):
            _add_histogram(seconds, [route], _SECONDS, counts)
        swaps = CounterMetricFamily("prectr_model_swaps", "New models.", labels=["outcome"])
        for outcome, count in zip(SWAPS, self.swaps, strict=True):
            swaps.add_metric([outcome], count)
        yield from (requests, errors, seconds, swaps)
        yield CounterMetricFamily("prectr_rows", "Rows that were scored.", self._rows.sum())
        yield CounterMetricFamily("prectr_worker_restarts", "Workers that died.", self.restarts[0])


def _record(snapshot: Snapshot) -> np.dtype[Any]:
    scores, values = (len(snapshot.labels), len(_SCORES) + 2), (len(snapshot.fields), _KINDS)
    shapes = {"scores": scores, "values": values, "skew": (len(snapshot.columns), len(_SKEWS))}
    return np.dtype([(name, np.float64, shape) for name, shape in shapes.items()])


class ModelCounts:
    """One model's counts, of its scores and of each field's values."""

    @staticmethod
    def create(snapshot: Snapshot, workers: int) -> None:
        """Write the file of zeros that the workers map."""
        np.zeros(workers, _record(snapshot)).tofile(storage.join(snapshot.folder, _COUNTS_FILE))

    def __init__(self, snapshot: Snapshot, encoder: Encoder, worker: int) -> None:
        self._snapshot, schema = snapshot, encoder.schema
        self._expected = encoder.profile or Profile.of_training(schema)
        path = os.path.join(snapshot.folder, _COUNTS_FILE)
        self._all = np.asarray(np.memmap(path, _record(snapshot), "r+"))
        self._scores, self._values = self._all["scores"][worker], self._all["values"][worker]
        self._skew = self._all["skew"][worker]
        self._starts = np.array(schema.single_valued, np.int32) * _KINDS
        self._jagged = [index for index, field in enumerate(schema.fields) if field.is_jagged]
        self._lock = threading.Lock()

    def add(self, ids: Ids, scores: NDArray[np.float64]) -> None:
        """Count scored rows. A shared value counts once for each of them."""
        places = np.minimum(ids.single.T, FIRST_VALUE) + self._starts
        values = np.bincount(places.ravel(), minlength=self._values.size).reshape(-1, _KINDS)
        for field, bag in zip(self._jagged, ids.bags, strict=False):
            kinds = np.bincount(np.minimum(bag.ids, FIRST_VALUE), minlength=_KINDS)
            values[field] = kinds * (len(scores) // len(bag.lengths))
        with self._lock:
            self._values += values
            for counts, column in zip(self._scores, scores.T, strict=True):
                if len(column) == 1:  # NumPy's calls would take a twentieth of the request's time.
                    counts[bisect_left(_SCORES, column[0])] += 1
                    counts[-1] += column[0]
                else:
                    counts += np.bincount(np.searchsorted(_SCORES, column), minlength=len(counts))
                    counts[-1] += column.sum()

    def add_skew(self, column: str, kind: str) -> None:
        with self._lock:
            self._skew[self._snapshot.columns.index(column), _SKEWS.index(kind)] += 1

    def collect(self) -> Iterator[Metric]:
        snapshot, values = self._snapshot, self._all["values"].sum(0)
        info = GaugeMetricFamily(
            "prectr_model_info", "The served model.", labels=["model", "engine"]
        )
        info.add_metric([snapshot.name, snapshot.engine], 1)
        scores = HistogramMetricFamily("prectr_score", "Scores.", labels=["model", "label"])
        for label, counts in zip(snapshot.labels, self._all["scores"].sum(0), strict=True):
            _add_histogram(scores, [snapshot.name, label], _SCORES, counts)
        skew = CounterMetricFamily(
            "prectr_skew", "Findings on a column.", labels=["model", "column", "kind"]
        )
        for (column, kind), count in np.ndenumerate(self._all["skew"].sum(0)):
            skew.add_metric([snapshot.name, snapshot.columns[column], _SKEWS[kind]], count)
        yield from (info, scores, skew)
        total = values.sum(1)
        yield self._by_field(CounterMetricFamily, "values", "Values of the field.", total)
        for kind, counts, expected in (
            ("unknown", values[:, UNKNOWN], self._expected.unknown),
            ("missing", values[:, MISSING], self._expected.missing),
        ):
            yield self._by_field(CounterMetricFamily, kind, f"Values that were {kind}.", counts)
            for name, when, shares in (
                ("ratio", "since the model was loaded", counts / total.clip(1)),
                ("validation_ratio", "in the model's validation rows", expected),
            ):
                text = f"The share of values that were {kind}, {when}."
                yield self._by_field(GaugeMetricFamily, f"{kind}_{name}", text, shares)

    def _by_field(
        self,
        kind: type[CounterMetricFamily] | type[GaugeMetricFamily],
        name: str,
        text: str,
        values: Iterable[float],
    ) -> Metric:
        family = kind(f"prectr_field_{name}", text, labels=["model", "field"])
        for field, value in zip(self._snapshot.fields, values, strict=True):
            family.add_metric([self._snapshot.name, field], value)
        return family


def _add_histogram(
    family: HistogramMetricFamily,
    labels: list[str],
    bounds: Sequence[float],
    counts: NDArray[np.float64],
) -> None:
    """`counts` has each bucket's count, the count above all bounds, and the values' sum."""
    buckets = zip([*map(str, bounds), "+Inf"], counts[:-1].cumsum(), strict=True)
    family.add_metric(labels, list(buckets), counts[-1])


class Metrics(Collector):
    """All the metrics, summed over the workers."""

    def __init__(self, server: ServerCounts, model: ModelCounts) -> None:
        self._parts = server, model

    def collect(self) -> Iterator[Metric]:
        for part in self._parts:
            yield from part.collect()

    def text(self) -> bytes:
        return generate_latest(self)
