"""A model as one worker holds it."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prectr.pipeline.data.values.cells import FEW_ROWS
from prectr.pipeline.serving.batches import batches, random_ids
from prectr.pipeline.serving.encoding import ChunkEncoder
from prectr.pipeline.serving.server.candidates import Candidates, ColumnNames
from prectr.pipeline.serving.server.limits import check_values
from prectr.pipeline.serving.server.metrics import ModelCounts
from prectr.pipeline.serving.server.request_encoder import RequestEncoder
from prectr.pipeline.serving.server.snapshot import Snapshot
from prectr.pipeline.serving.server.tensors import blanks_of

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 300


class RequestScores(NamedTuple):
    scores: NDArray[np.float64]
    """[rows, labels] probabilities."""
    warnings: list[str]
    """A sentence on each column that had unreadable cells."""


class ServedModel:
    """A model that is warm once it is built. Threads may share one."""

    def __init__(self, snapshot: Snapshot, worker: int) -> None:
        self.snapshot, self.name, self.labels = snapshot, snapshot.name, snapshot.labels
        self.outputs = {name: max(0, place - 1) for place, name in enumerate(snapshot.score_names)}
        """The number of the label that each named score belongs to."""
        self.encoder, self._engine = snapshot.open()
        self.columns, self._watcher = ColumnNames(self.encoder.names), ChunkEncoder(self.encoder)
        self.counts = ModelCounts(snapshot, self.encoder, worker)
        self._requests = RequestEncoder(self.encoder)
        by_column = zip(self.encoder.columns, self.encoder.by_column, strict=True)
        self.blanks = [blanks_of(c, known) for c, known in by_column if not c.is_absent]
        self._quiet_until: dict[tuple[str, str], float] = {}
        self.encoder.index()
        for rows in (FEW_ROWS + 1, 1):
            empty = {number: [None] * rows for number in range(len(self.encoder.names))}
            self._requests.encode(Candidates(rows, empty, {}), {})
            self._engine(next(batches(random_ids(self.encoder.schema, rows), snapshot.footprint)))

    def score(
        self, candidates: Candidates, is_large: bool, check: Callable[[], None]
    ) -> RequestScores:
        """Score and count a request's rows. `check` raises once nobody waits for them."""
        if not candidates.rows:
            return RequestScores(np.empty((0, len(self.labels))), [])
        blocks, unreadable, parts, values = [], dict[str, str](), [], 0
        for block in candidates.blocks() if is_large else [candidates]:
            check()
            blocks.append(self._requests.encode(block, unreadable))
            values += blocks[-1].single.size + sum(
                len(bag.ids) * (block.rows // len(bag.lengths)) for bag in blocks[-1].bags
            )
            check_values(values)
        for ids in blocks:
            for batch in batches(ids, self.snapshot.footprint):
                parts.append((batch, self._engine(batch)))
                check()
        scores = parts[0][1] if len(parts) == 1 else np.concatenate([part for _, part in parts])
        if np.isnan(scores.sum()):
            raise ArithmeticError(f"The model {self.name} gave a score that is no number.")
        for batch, part in parts:
            self.counts.add(batch, part)
        for name, warning in unreadable.items():
            self._note(name, "unreadable", warning)
        for name, found in self._watcher.watch(candidates.columns(), candidates.rows).items():
            self._note(name, "changed" if found.is_change else "drifted", found.sentence)
        return RequestScores(scores, list(unreadable.values()))

    def _note(self, column: str, kind: str, sentence: str) -> None:
        self.counts.add_skew(column, kind)
        if (now := time.monotonic()) >= self._quiet_until.get((column, kind), 0):
            self._quiet_until[column, kind] = now + _QUIET_SECONDS
            logger.warning(f"Skew in the requests to {self.name}: {sentence}")
