"""The manifests of a stage: that of the weights it keeps, and those of its checkpoints."""

from typing import ClassVar

from pydantic import BaseModel

from prectr.pipeline.checkpoint.tensor_files import TensorIndex
from prectr.pipeline.io import storage
from prectr.pipeline.io.manifest import Manifest

EPOCH = "epoch-"


class Weights(Manifest, TensorIndex):
    FILE: ClassVar[str] = "weights.json"
    fingerprint: str
    epoch: int


CHECKPOINTS = "checkpoints"


class Progress(BaseModel):
    """The loop's own state. Rows, corruption and dropout follow from the seed and the step."""

    epoch: int = 1
    """It lasts until its evaluation is over."""
    epoch_loss: float = 0.0
    losses: list[float] = []
    """Of the steps since the last logged line."""
    lines: int = 0
    """Logged so far."""
    seconds: float = 0.0
    logged_at: float = 0.0
    best: float | None = None
    best_epoch: int = 0
    kept: Weights | None = None


class Checkpoint(Manifest, TensorIndex):
    FILE: ClassVar[str] = "checkpoint.json"
    step: int
    ranks: int
    plateau_level: float
    scales: dict[str, float]
    """A table's true rows are the stored ones times its scale. Folding it in would round them."""
    progress: Progress


def checkpoints_in(stage: str) -> list[str]:
    """The complete ones in a stage's folder, newest first."""
    folder = storage.join(stage, CHECKPOINTS)
    paths = (storage.join(folder, name) for name in reversed(storage.names_in(folder)))
    return list(filter(Checkpoint.is_in, paths))
