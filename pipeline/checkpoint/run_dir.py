"""The run folder: what it was asked to do, and which stages it has finished."""

import json
from dataclasses import dataclass
from operator import not_
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from prectr.pipeline.checkpoint.manifests import Weights, checkpoints_in
from prectr.pipeline.checkpoint.sources import StoredSource
from prectr.pipeline.config.stage import FINETUNE, STAGES, Stage
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.io.manifest import Manifest
from prectr.pipeline.io.outputs import FolderKind
from prectr.pipeline.migrations.manifests import upgraded
from prectr.pipeline.observability.metrics_file import EVENTS, METRICS

DATA = "data"
RESULT, RESULT_VERSION = "result.json", 3
SAMPLE = "test-sample.parquet"
REVIEW = "review.json"
REPORTS = ("report.html", "report.json")
SETTINGS = "settings.toml"
TRIAL = "trial"
REFIT = "refit"


class Choice(BaseModel):
    """What `pretrain.objective=auto` decided, and why."""

    objective: str | None
    """None until the trial has ended."""
    reason: str
    pretraining: dict[str, Any]
    """Pretraining had these settings, or would have had them."""


class RunManifest(Manifest):
    """What a run was asked to do, which a resume compares with the new command."""

    FILE: ClassVar[str] = "run.json"
    VERSION: ClassVar[int] = 3
    settings: dict[str, Any]
    inputs: dict[str, Any]
    """The digests of the data, and of any weights that the run starts from."""
    data: str
    """The path of the prepared folder. A relative path lies inside the run."""
    versions: dict[str, str]
    defaults: dict[str, Any] = Field(default_factory=dict)
    """The defaults that followed from the data's size, also those that the user overruled."""
    calibrates: bool = True
    """Whether finetuning ends with a calibration."""
    looks_back: bool = False
    """Whether a row's statistics come from its past alone, where the log has times."""
    exact_tallies: bool = False
    """Whether finetuning keeps exact tallies, in place of coarse ones."""
    choice: Choice | None = Field(default=None, exclude_if=lambda value: value is None)
    sources: list[StoredSource] = Field(default_factory=list, exclude_if=not_)
    """The frozen models that finetuning blends with its own."""


RUN = FolderKind(
    ".prectr-run",
    (
        *(stage.name for stage in STAGES),
        *(REFIT, RESULT, SAMPLE, REVIEW, *REPORTS, DATA, SETTINGS, EVENTS, METRICS, "encoder"),
        *("sources", RunManifest.FILE),
    ),
)


@dataclass(frozen=True)
class RunDir:
    """A read-only view of a run folder, which need not exist yet."""

    folder: str

    def path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def stage_path(self, stage: Stage) -> str:
        return self.path(stage.name)

    def finished(self, stage: Stage) -> bool:
        return Weights.is_in(self.stage_path(stage))

    def begun_stages(self) -> list[Stage]:
        """List the stages that have saved work: their final weights, or a checkpoint."""
        arms = map(self.trial, storage.names_in(self.trial_path))
        in_trial = {stage for arm in arms for stage in arm.begun_stages()}
        return [
            stage
            for stage in STAGES
            if stage in in_trial or self.finished(stage) or checkpoints_in(self.stage_path(stage))
        ]

    @property
    def trial_path(self) -> str:
        return storage.join(self.stage_path(FINETUNE), TRIAL)

    def trial(self, objective: str) -> "RunDir":
        """Return the folder in which a trial finetunes after this objective."""
        return RunDir(storage.join(self.trial_path, objective))

    def require(self, stage: Stage) -> None:
        """Refuse a folder in which this stage has not finished."""
        if not RunManifest.is_in(self.folder):
            raise UserError(f"{self.folder} is not a run folder: it has no {RunManifest.FILE}.")
        if not self.finished(stage):
            raise UserError(f"{self.folder} holds no finished {stage} stage.")

    @property
    def model_path(self) -> str:
        """The folder of the weights that the run hands over."""
        self.require(FINETUNE)
        if not Weights.load(self.stage_path(FINETUNE)).is_refitted:
            return self.stage_path(FINETUNE)
        if not Weights.is_in(self.path(REFIT)):
            raise UserError(
                f"{self.folder} has not yet learnt its newest rows. Run its command again, which"
                " goes on from where it stopped."
            )
        return self.path(REFIT)

    @property
    def result(self) -> dict[str, Any]:
        """The figures of a finished run."""
        path = self.path(RESULT)
        return upgraded(path, json.loads(storage.read_text(path)), RESULT_VERSION)

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved settings as they were stored, by dotted key."""
        return RunManifest.load(self.folder).settings

    @property
    def data(self) -> str:
        """The prepared folder that the run trains on."""
        path = RunManifest.load(self.folder).data
        return self.path(path) if path == DATA else path
