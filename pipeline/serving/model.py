"""Scoring rows in Python. A `Model` stays on the CPU, and so may be forked."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from prectr.modules.inference.backbone import InferenceBackbone
from prectr.modules.inference.model import InferenceModel
from prectr.pipeline.data.encoding.ids import Ids
from prectr.pipeline.data.readers.dataframes import names_of
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.serving.encoding import RowEncoder
from prectr.pipeline.serving.engines import scores, vectors
from prectr.pipeline.serving.loading import last_stage, load_backbone, settings_of
from prectr.pipeline.serving.masked_columns import MaskedColumns

_FIRST_PROCESS = os.getpid()


@contextmanager
def _fork_safe() -> Iterator[None]:
    """Compute on one thread in a forked child, where OpenMP would wait for its parent's threads."""
    if os.getpid() == _FIRST_PROCESS or (threads := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _embeddings(network: InferenceBackbone, ids: Ids) -> NDArray[np.float32]:
    return np.concatenate(list(vectors(network, ids)))


class Model(RowEncoder):
    """A model with its vocabulary. One that was only pretrained embeds, and does not score.

    Threads may share one. `rows` is an Arrow table, a pandas frame or a list of dicts, with the raw
    values.
    """

    @_fork_safe()
    def __init__(
        self, folder: str | os.PathLike[str], allow_import: bool = False, allow_skew: bool = False
    ) -> None:
        path = os.fspath(folder)
        config = settings_of(path, allow_import, stage := last_stage(path))
        super().__init__(folder, allow_skew)
        self._network = load_backbone(path, config, self._encoder.schema, stage)
        self._folder = path if storage.is_remote(path) else os.path.abspath(path)
        self._masked = MaskedColumns(self._folder, stage, self._chunk_encoder)
        self._labels: tuple[str, ...] = ()
        if isinstance(self._network, InferenceModel):
            self._labels = self._network.labels or (config.data.label_or_preset or "label",)

    @property
    def labels(self) -> list[str]:
        """The labels that the model predicts."""
        return list(self._labels)

    def predict(self, rows: Any) -> NDArray[np.float64]:
        """Return each row's click probability, as [rows]. Of several labels, it is the first's."""
        return self.predict_labels(rows)[self._labels[0]]

    def predict_labels(self, rows: Any) -> dict[str, NDArray[np.float64]]:
        """Return each label's [rows] probabilities, by its name."""
        if not self._labels:
            raise UserError(f"{self._folder} was only pretrained, so finetune it before it scores.")
        found = self._each(scores, rows, np.empty((0, len(self._labels))))
        return dict(zip(self._labels, np.ascontiguousarray(found.T), strict=True))

    def embed(self, rows: Any) -> NDArray[np.float32]:
        """Return what the head sees of each row, as [rows, Q]."""
        empty = np.empty((0, self._network.vector_width), np.float32)
        suited, encoder = copy.copy(self), self._masked.encoder_for(names_of(rows))
        suited._chunk_encoder, suited._names = encoder, tuple(encoder.encoder.names)
        suited._network = self._masked.network_for(encoder, self._network)
        return suited._each(_embeddings, rows, empty)

    @_fork_safe()
    def embed_field(self, name: str) -> pa.Table:
        """Return a `vector` for each `value` of a field. This reads the run's folder again."""
        from prectr.pipeline.serving.vectors.field import field_vectors

        return pa.Table.from_batches(field_vectors(self._folder, name))

    @_fork_safe()
    def _each(
        self, work: Callable[..., NDArray[Any]], rows: Any, empty: NDArray[Any]
    ) -> NDArray[Any]:
        return np.concatenate([empty, *(work(self._network, ids) for ids in self._chunks(rows))])
