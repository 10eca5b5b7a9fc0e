"""A model as one worker holds it."""

import numpy as np
from numpy.typing import NDArray

from prectr.pipeline.data.values.cells import FEW_ROWS
from prectr.pipeline.serving.server.batches import random_ids, scores_of
from prectr.pipeline.serving.server.candidates import Candidates, ColumnNames
from prectr.pipeline.serving.server.metrics import ModelCounts
from prectr.pipeline.serving.server.request_encoder import RequestEncoder
from prectr.pipeline.serving.server.snapshot import Snapshot


class ServedModel:
    """A served model is warm once it is built. Threads may share one."""

    def __init__(self, snapshot: Snapshot, worker: int) -> None:
        self.name, self.labels = snapshot.name, snapshot.labels
        self.outputs = {name: max(0, place - 1) for place, name in enumerate(snapshot.score_names)}
        """Each score that the model names is that of the label with this number."""
        self.encoder, self._engine = snapshot.open()
        self.platform, self.columns = self._engine.platform, ColumnNames(self.encoder.names)
        self.counts = ModelCounts(snapshot, self.encoder, worker)
        self._requests = RequestEncoder(self.encoder)
        for vocabulary in self.encoder.vocabularies:
            vocabulary.index()
        for rows in (FEW_ROWS + 1, 1):
            empty = {number: [None] * rows for number in range(len(self.encoder.columns))}
            self._requests.encode(Candidates(rows, empty, {}))
            scores_of(self._engine, random_ids(self.encoder.schema, rows))

    def score(self, candidates: Candidates) -> NDArray[np.float64]:
        """Return [rows, labels] probabilities, and count the rows for the metrics."""
        if not candidates.rows:
            return np.empty((0, len(self.labels)))
        ids = self._requests.encode(candidates)
        scores = scores_of(self._engine, ids)
        if np.isnan(scores.sum()):
            raise ArithmeticError(f"The model {self.name} gave a score that is no number.")
        self.counts.add(ids, scores)
        return scores
