"""The run folder: what it was asked to do, and which stages it has finished."""

import json
import platform
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any, ClassVar

import tomli_w
from pydantic import Field

from prectr.pipeline.checkpoint.weights import Weights
from prectr.pipeline.config.schema import STAGES, Config, first_difference, make_config
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.io.lock import locked
from prectr.pipeline.observability.metrics_logger import EVENTS, METRICS, logged_lines
from prectr.pipeline.training.build import resolve
from prectr.pipeline.training.checkpointer import checkpoints_in

DATA = "data"
RESULT = "result.json"
SAMPLE = "test-sample.parquet"
REPORTS = ("report.html", "report.json")
SETTINGS = "settings.toml"
_PACKAGES = ("prectr", "torch", "torchrec", "fbgemm-gpu", "duckdb", "pyarrow")
FREE = (
    *("log.", "checkpoint.", "tables.sharding", "tables.placement.", "tables.replicate_up_to"),
    *("tables.reserve", "tables.host_cache"),
)
"""Settings that do not change the arithmetic, and so may change between tries."""


class RunManifest(storage.Manifest):
    FILE: ClassVar[str] = "run.json"
    settings: dict[str, Any]
    inputs: dict[str, Any]
    """Digests of the data, and of any weights that the run starts from."""
    data: str
    """The prepared folder. A relative path lies inside the run."""
    versions: dict[str, str]
    defaults: dict[str, Any] = Field(default_factory=dict)
    """Those that followed from the data's size, also where the user's settings overruled them."""


class RunDir(ExitStack):
    """As a context, it releases the folder that `begin` took."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder

    def path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def finished(self, stage: str) -> bool:
        return Weights.is_in(self.path(stage))

    def require(self, stage: str) -> None:
        if not RunManifest.is_in(self.folder):
            raise UserError(f"{self.folder} is not a run folder: it has no {RunManifest.FILE}.")
        if not self.finished(stage):
            raise UserError(f"{self.folder} holds no finished {stage} stage.")

    @property
    def config(self) -> Config:
        return resolve(make_config(RunManifest.load(self.folder).settings))

    @property
    def data(self) -> str:
        path = RunManifest.load(self.folder).data
        return self.path(path) if path == DATA else path

    def _begun(self) -> list[str]:
        return [s for s in STAGES if self.finished(s) or checkpoints_in(self.path(s))]

    def settled(self) -> Sequence[str]:
        """The stages whose settings saved work depends on."""
        begun = self._begun()
        return STAGES if "finetune" in begun else begun

    def kept_defaults(self) -> dict[str, Any]:
        """Saved work goes on with the defaults it began with, whatever the rule is by now."""
        settled = self.settled()
        old = RunManifest.load(self.folder).defaults if settled else {}
        return {key: own for key, own in old.items() if key.partition(".")[0] in settled}

    def begin(self, config: Config, inputs: dict[str, Any], data: str) -> None:
        """Take the folder for this request, and clear what no checkpoint accounts for.

        Saved work is never replaced, so all that it depended on must be unchanged.
        """
        complete = self.finished("finetune") and storage.exists(self.path(RESULT))
        if not complete:
            self.enter_context(locked(self.folder))
        begun = self._begun()
        if begun:
            old = RunManifest.load(self.folder)
            free = FREE if "finetune" in begun else (*FREE, "finetune.", "metrics.")
            before, after = (
                {key: value for key, value in request.items() if not key.startswith(free)}
                for request in (self.config.flat() | old.inputs, config.flat() | inputs)
            )
            if changed := first_difference(before, after):
                last = self.path(begun[-1])
                held, way_out = ("checkpoints", last) if checkpoints_in(last) else ("result", "it")
                raise UserError(
                    f"{self.folder} holds the {held} of another command ({changed})."
                    f" Choose another --out, or delete {way_out}."
                )
        if self.finished("finetune"):
            return
        results = (RESULT, SAMPLE, *REPORTS)
        contents = (*STAGES, *results, DATA, SETTINGS, EVENTS, METRICS, "encoder", RunManifest.FILE)
        storage.claim(self.folder, contents, marker=".prectr-run")
        for name in results:
            storage.remove(self.path(name))
        storage.sweep(self.folder)
        for stage in set(STAGES).difference(begun):
            storage.remove(self.path(stage))
            storage.remove(storage.join(self.path(EVENTS), stage))
        kept = (line for line in logged_lines(self.folder) if line["stage"] in begun)
        storage.write_text(self.path(METRICS), "".join(json.dumps(line) + "\n" for line in kept))
        versions = {name: version(name) for name in _PACKAGES}
        versions["python"] = platform.python_version()
        record = RunManifest(settings={}, inputs=inputs, data=data, versions=versions)
        self._save(record, config, self.kept_defaults())

    def adopt(self, config: Config, defaults: dict[str, Any]) -> None:
        """The final settings, once the data's size is known."""
        if not self.finished("finetune"):
            self._save(RunManifest.load(self.folder), config, defaults)

    def _save(self, record: RunManifest, config: Config, defaults: dict[str, Any]) -> None:
        record.settings, record.defaults = config.flat(), defaults
        settings = config.model_dump(mode="json", exclude_none=True)
        storage.write_text(self.path(SETTINGS), tomli_w.dumps(settings))
        record.save(self.folder)
