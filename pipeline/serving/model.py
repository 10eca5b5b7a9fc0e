"""Ids and rows are scored in fp32. A `Model` stays on the CPU, and so may be forked."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prectr.modules.inference.backbone import Bag, Jagged
from prectr.modules.inference.model import InferenceModel
from prectr.pipeline.config.presets import PRESETS
from prectr.pipeline.data.encoding.ids import Ids
from prectr.pipeline.serving.encoding import RowEncoder
from prectr.pipeline.serving.loading import load_network, settings_of

_BATCH_ROWS = {"cpu": 1024, "cuda": 8192}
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


def _outputs(network: InferenceModel, rows: Ids) -> Iterator[tuple[Tensor, Tensor]]:
    ids, offsets = rows.single.T, [np.r_[0, bag.lengths.cumsum()] for bag in rows.bags]
    device = network.order.device
    size = _BATCH_ROWS[device.type]

    def tensor(ids: Any) -> Tensor:
        return torch.from_numpy(np.array(ids, np.int64, order="C")).to(device)

    for start in range(0, len(ids), size):
        stop = min(start + size, len(ids))
        others: list[Bag] = [
            Jagged(tensor(bag.ids[at[start] : at[stop]]), tensor(bag.lengths[start:stop]))
            for bag, at in zip(rows.bags, offsets, strict=True)
        ]
        if rows.dense is not None:
            others.append(torch.tensor(rows.dense[start:stop]).to(device))
        # The calling program may be inside an autocast block.
        with torch.inference_mode(), torch.autocast(device.type, enabled=False):
            outputs = network(tensor(ids[start:stop]), *others)
        yield outputs


def scores(network: InferenceModel, ids: Ids) -> NDArray[np.float64]:
    """Return [rows, labels] probabilities in float64. In float32, logits above 17 would tie."""
    logits = torch.cat([logits for logits, _ in _outputs(network, ids)])
    return logits.cpu().double().sigmoid().numpy()


def _embeddings(network: InferenceModel, ids: Ids) -> NDArray[np.float32]:
    return torch.cat([q for _, q in _outputs(network, ids)]).numpy()


class Model(RowEncoder):
    """This is a finetuned model with its vocabulary. Threads may share one.

    `rows` is an Arrow table, a pandas frame or a list of dicts, with the raw values.
    """

    @_fork_safe()
    def __init__(self, folder: str | os.PathLike[str], allow_import: bool = False) -> None:
        config = settings_of(os.fspath(folder), allow_import)
        super().__init__(folder)
        self._network = load_network(os.fspath(folder), config, self._encoder.schema)
        label = config.data.label or PRESETS[config.data.preset].label or "label"
        self._labels = self._network.labels or (label,)

    @property
    def labels(self) -> list[str]:
        """These are the labels that the model predicts."""
        return list(self._labels)

    def predict(self, rows: Any) -> NDArray[np.float64]:
        """Return each row's click probability, as [rows]. Of several labels, it is the first's."""
        return self.predict_labels(rows)[self._labels[0]]

    def predict_labels(self, rows: Any) -> dict[str, NDArray[np.float64]]:
        """Return each label's [rows] probabilities, by its name."""
        found = self._each(scores, rows, np.empty((0, len(self._labels))))
        return dict(zip(self._labels, np.ascontiguousarray(found.T), strict=True))

    def embed(self, rows: Any) -> NDArray[np.float32]:
        """Return what the click head sees of each row, as [rows, Q]."""
        empty = np.empty((0, self._network.interaction.output_dim), np.float32)
        return self._each(_embeddings, rows, empty)

    @_fork_safe()
    def _each(
        self, work: Callable[..., NDArray[Any]], rows: Any, empty: NDArray[Any]
    ) -> NDArray[Any]:
        return np.concatenate([empty, *(work(self._network, ids) for ids in self._chunks(rows))])
