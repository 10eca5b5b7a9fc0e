"""Cutting prepared rows into one rank's batches.

An epoch shuffles the row groups, and the rows within each. That sequence is cut into windows of
at least 128 batches in training, and a window is laid out as a [batch rows, steps] matrix whose
columns are the batches. A batch so draws on every group in its window, and is the same on any
number of ranks. A rank's part of those batches is one run of the sequence, so it reads only that.

Rows with events are stored by user and time. Short runs of them then move as one, through the
shuffle and the matrix, so that a batch's neighbouring rows share their events.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from prectr.modules.batch import Batch, BatchPosition
from prectr.modules.pretraining.sampling import derive_seed
from prectr.pipeline.data.dataset import MOMENT, Dataset
from prectr.pipeline.data.events.batching import LONGEST_RUN, EventColumns, run_length
from prectr.pipeline.data.events.histories import EVENTS
from prectr.pipeline.data.jagged import IdColumns

WINDOW_STEPS = 128
WINDOW_ROWS = 1 << 19
"""Small batches get longer windows, since a rank also reads the groups at its run's two ends."""


@dataclass(frozen=True)
class _Window:
    start: int
    rows: int
    steps: int
    first_step: int

    @property
    def batch_rows(self) -> int:
        """A short last window has equal, smaller batches, and so never one of a few rows."""
        return math.ceil(self.rows / self.steps)

    def real_rows(self, step: int) -> int:
        return math.ceil((self.rows - step) / self.steps)

    def runs(
        self, rows: NDArray[np.int64], length: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the first row and the length of the run that each of a batch's `rows` is in.

        A last row that some steps lack is a run by itself, as is each row of padding.
        """
        whole = self.rows // self.steps
        firsts = np.where(rows < whole, rows - rows % length, rows)
        return firsts, np.clip(whole - firsts, 1, length)


class _GroupSlice(NamedTuple):
    """A slice of one row group's shuffled rows."""

    group: int
    rows: slice


class _Part(NamedTuple):
    """A piece as it was read. Its rows are moved only once, when the window is whole."""

    group: pa.RecordBatch
    picked: NDArray[np.int64]


class _Block(NamedTuple):
    """This rank's rows of one window, in the form that batches are sliced from."""

    ids: IdColumns
    columns: dict[str, NDArray[Any]]
    """The other arrays, by their names in a `Batch`."""
    events: EventColumns | None


@dataclass(frozen=True)
class BatchLoader:
    """Yield one rank's part of each global batch of `batch_size` rows."""

    rows: Dataset
    batch_size: int
    seed: int
    rank: int = 0
    ranks: int = 1
    window_rows: int | None = None
    """A window has at least this many rows. If unset, that follows from the batch size."""
    all_gather: Callable[[Any], list[Any]] = lambda own: [own]
    """Gives every rank's value. Only rows with events need it."""
    mixes_users: bool = True
    """Whether a batch must hold many users, as batch norm needs in training."""

    def for_evaluation(self, batch_size: int) -> "BatchLoader":
        """Return a loader of larger batches, whose rows need no mixing, and so shorter windows."""
        return replace(self, batch_size=batch_size, window_rows=self._span // 4, mixes_users=False)

    @property
    def _span(self) -> int:
        if self.window_rows:
            return math.ceil(self.window_rows / self.batch_size) * self.batch_size
        return max(WINDOW_STEPS, WINDOW_ROWS // self.batch_size) * self.batch_size

    @property
    def _run_length(self) -> int:
        if not self.rows.schema.events:
            return 1
        return run_length(self.batch_size) if self.mixes_users else LONGEST_RUN

    @property
    def steps(self) -> int:
        """Every rank takes this many steps in one epoch."""
        return math.ceil(len(self.rows) / self.batch_size)

    def epoch(self, number: int, skip: int = 0) -> Iterator[Batch]:
        """Yield every row once, but for the first `skip` batches. The next window is read ahead."""
        total, span, windows = len(self.rows), self._span, []
        for start in range(0, total, span):
            rows = min(span, total - start)
            window = _Window(
                start, rows, math.ceil(rows / self.batch_size), start // self.batch_size
            )
            if window.first_step + window.steps > skip:
                windows.append(window)
        if not windows:
            return
        order = self._shuffle(len(self.rows.groups), number)
        # After a group that ends within a run, every run would be cut in two.
        order = order[(self.rows.sizes[order] % self._run_length > 0).argsort(stable=True)]
        ends = self.rows.sizes[order].cumsum()
        # One stream of row groups serves all windows, so that a remote one is read past their ends.
        pieces = (piece for window in windows for piece in self._pieces(window, order, ends))
        parts = self.rows.read_ahead(partial(self._read, epoch=number), pieces)
        with closing(parts), ThreadPoolExecutor(1) as reader:
            loading = reader.submit(self._load, windows[0], parts)
            for window, following in zip(windows, [*windows[1:], None], strict=True):
                block = loading.result()
                if block.events:
                    block.events.most = np.max(self.all_gather(block.events.most), axis=0)
                if following:
                    loading = reader.submit(self._load, following, parts)
                for step in range(max(0, skip - window.first_step), window.steps):
                    yield self._batch(block, window, step, number)

    def _rank_rows(self, window: _Window) -> int:
        # Batch norm cannot train on one row.
        return max(2, math.ceil(window.batch_rows / self.ranks))

    def _run(self, window: _Window) -> tuple[int, int]:
        """Return where this rank's rows of the window start and stop in the epoch's sequence."""
        places = self._places(window, np.array([0, window.steps - 1]))
        # A rank that has only padding still needs a real row to pad with.
        start = window.start + min(int(places.min()), window.rows - 1)
        return start, window.start + min(int(places.max()) + 1, window.rows)

    def _places(self, window: _Window, steps: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the place in the window of each of this rank's rows, for these steps in turn."""
        size = self._rank_rows(window)
        rows = np.arange(size) + self.rank * size
        firsts, lengths = window.runs(rows, self._run_length)
        return (firsts * window.steps + steps[:, None] * lengths + rows - firsts).flatten()

    def _pieces(
        self, window: _Window, order: NDArray[np.int64], ends: NDArray[np.int64]
    ) -> Iterator[_GroupSlice]:
        start, stop = self._run(window)
        for place in range(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1):
            index = int(order[place])
            begins = ends[place] - self.rows.sizes[index]
            yield _GroupSlice(index, slice(max(start - begins, 0), stop - begins))

    def _read(self, piece: _GroupSlice, epoch: int) -> _Part:
        group = self.rows.groups[piece.group]
        rows, length = self.rows.read(group, extra_targets=True), self._run_length
        runs = self._shuffle(group.rows // length, epoch, piece.group)[:, None] * length
        picked = np.r_[(runs + np.arange(length)).flatten(), runs.size * length : group.rows]
        picked = picked[piece.rows]
        if self.rows.schema.events:  # A model that is compared with another keeps the files' order.
            picked = rows[EVENTS].offsets.to_numpy().argsort(stable=True)[picked]
        if hide := self.rows.hiding:
            rows = hide(rows, derive_seed(self.seed, "hiding", epoch, piece.group))
        numbers = np.arange(group.rows) + self.rows.firsts[piece.group]
        return _Part(rows.append_column("number", pa.array(numbers)), picked)

    def _load(self, window: _Window, parts: Iterator[_Part]) -> _Block:
        """Return this rank's rows of the window's first batch, then of its second, and so on."""
        start, stop = self._run(window)
        groups, places, missing, first = [], [], stop - start, 0
        while missing:
            group, picked = next(parts)
            groups.append(group)
            places.append(picked + first)
            missing, first = missing - len(picked), first + len(group)
        length = self._rank_rows(window) * window.steps
        # Padding repeats real rows, which keeps batch statistics realistic.
        by_step = self._places(window, np.arange(window.steps))
        by_step = (by_step - by_step.min()) % (stop - start)
        rows = pa.concat_batches(groups).take(np.concatenate(places)[by_step])
        schema = self.rows.schema
        labels, weights, traffic_weights = self.rows.weighting.targets(rows)
        columns = {
            "labels": labels.astype(np.float32),
            "numbers": rows["number"].to_numpy(),
            "moments": rows[MOMENT].to_numpy() if self.rows.order else None,
            "lacking": self.rows.lacking_in(rows),
            "weights": weights,
            "traffic_weights": traffic_weights,
        }
        if schema.dense_width:
            columns["dense"] = rows["dense"].flatten().to_numpy().reshape(length, -1)
        present = {name: column for name, column in columns.items() if column is not None}
        events = EventColumns(rows[EVENTS], self._rank_rows(window)) if schema.events else None
        return _Block(IdColumns(schema, rows.columns[: len(schema.fields)]), present, events)

    def _shuffle(self, size: int, *key: int) -> NDArray[np.int64]:
        return np.random.default_rng(derive_seed(self.seed, "order", *key)).permutation(size)

    def _batch(self, block: _Block, window: _Window, step: int, epoch: int) -> Batch:
        size, real = self._rank_rows(window), window.real_rows(step)
        start, first = step * size, self.rank * size
        shares = np.zeros(size, np.float32)
        shares[: max(0, real - first)] = self.ranks / real
        seed = derive_seed(self.seed, "batch", epoch, window.first_step + step)
        # Copies let go of the block, which a batch that is kept would otherwise hold.
        parts: dict[str, Any] = {
            name: torch.from_numpy(column[start : start + size].copy())
            for name, column in block.columns.items()
        }
        return Batch(
            features=block.ids.features(start, start + size),
            shares=torch.from_numpy(shares),
            position=BatchPosition(seed, first, real),
            events=block.events.of_step(step) if block.events else None,
            seats=block.ids.seats(start, start + size),
            **parts,
        )
