"""The manifests of a stage: that of the weights it keeps, and those of its checkpoints."""

import math
from collections.abc import Sequence
from operator import not_
from typing import ClassVar

from pydantic import BaseModel, Field, PositiveFloat

from prectr.pipeline.checkpoint.tensor_files import TensorIndex
from prectr.pipeline.io import storage
from prectr.pipeline.io.manifest import Manifest

EPOCH = "epoch-"


class Calibration(BaseModel, allow_inf_nan=False):
    """A strictly increasing line through the click logits, which so keeps the order of rows."""

    slope: PositiveFloat
    intercept: float


class Shares(BaseModel, allow_inf_nan=False):
    """The weight of each model's logit in one label's blend."""

    own: float
    probe: float
    known: list[float]
    """Those of the source's labels, or in an update those of the old probes."""
    intercept: float


class BlendScore(Manifest):
    """How a blend validated, by which a study ranks it. The logged lines are its own model's."""

    FILE: ClassVar[str] = "blend.json"
    auc: float | None
    logloss: float
    seconds: float
    """The time that blending added to finetuning."""


class Weights(Manifest, TensorIndex):
    """The weights that a stage keeps, with their vocabulary and epoch."""

    FILE: ClassVar[str] = "weights.json"
    VERSION: ClassVar[int] = 3
    fingerprint: str
    epoch: int
    calibration: Calibration | None = Field(default=None, exclude_if=lambda value: value is None)
    """The correction that every way of scoring applies, if validation showed a need for one."""
    labels: tuple[str, ...] = Field(default=(), exclude_if=not_)
    """The names of the head's labels, if it has several. `calibration` is the first one's."""
    other_calibrations: tuple[Calibration | None, ...] = Field(default=(), exclude_if=not_)
    is_refitted: bool = Field(default=False, exclude_if=not_)
    """Whether these weights are only measured, and the run hands over those of a refit."""
    warnings: Sequence[str] = Field(default=(), exclude_if=not_)
    shares: tuple[Shares, ...] = Field(default=(), exclude_if=not_)
    """How each label's blend was weighed, which a refit repeats."""

    @property
    def calibrations(self) -> list[Calibration | None]:
        return [self.calibration, *self.other_calibrations]

    def with_calibrations(self, lines: Sequence[Calibration | None]) -> "Weights":
        first, *others = lines
        return self.model_copy(update={"calibration": first, "other_calibrations": tuple(others)})


def score_lines(
    calibrations: Sequence[Calibration | None], labels: int, negative_rate: float | None
) -> list[list[float]] | None:
    """Return the slopes and the intercepts that make scores of the logits, unless none is needed.

    The first label is calibrated first, and then corrected for the rate of its negatives
    (He et al., 2014, section 6.3).
    """
    if not (any(calibrations) or negative_rate):
        return None
    slopes, intercepts = [1.0] * labels, [0.0] * labels
    for label, line in enumerate(calibrations):
        if line:
            slopes[label], intercepts[label] = line.slope, line.intercept
    intercepts[0] += math.log(negative_rate or 1)
    return [slopes, intercepts]


CHECKPOINTS = "checkpoints"


class Progress(BaseModel):
    """The training loop's state. Rows, corruption and dropout follow from seed and step."""

    epoch: int = 1
    """The current epoch, which lasts until its evaluation is over."""
    epoch_loss: float = 0.0
    losses: list[float] = []
    """The losses of the steps since the last logged line."""
    lines: int = 0
    """The number of lines logged so far."""
    seconds: float = 0.0
    logged_at: float = 0.0
    best: float | None = None
    best_epoch: int = 0
    kept: Weights | None = None


class Checkpoint(Manifest, TensorIndex):
    """A checkpoint's tensors, and the rest of what a resume needs."""

    FILE: ClassVar[str] = "checkpoint.json"
    step: int
    ranks: int
    plateau_level: float
    scales: dict[str, float]
    """A table's true rows are the stored ones times its scale. Folding it in would round them."""
    progress: Progress


def checkpoints_in(stage: str) -> list[str]:
    """Return the paths of the complete checkpoints in a stage's folder, newest first."""
    folder = storage.join(stage, CHECKPOINTS)
    paths = (storage.join(folder, name) for name in reversed(storage.names_in(folder)))
    return list(filter(Checkpoint.is_in, paths))
