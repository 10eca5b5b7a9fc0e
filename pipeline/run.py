"""The run folder: what it was asked to do, and which stages it has finished."""

import json
import platform
from importlib.metadata import version
from typing import Any, ClassVar

import tomli_w

from prectr.pipeline import storage
from prectr.pipeline.config import Config, first_difference, make_config
from prectr.pipeline.errors import UserError
from prectr.pipeline.models import resolve
from prectr.pipeline.reporting import EVENTS, METRICS
from prectr.pipeline.weights import Weights

STAGES = ("pretrain", "finetune")
DATA = "data"
RESULT = "result.json"
SETTINGS = "settings.toml"
_PACKAGES = ("prectr", "torch", "torchrec", "fbgemm-gpu", "duckdb", "pyarrow")


class Record(storage.Manifest):
    FILE: ClassVar[str] = "run.json"
    settings: dict[str, Any]
    inputs: dict[str, Any]
    """Digests of the data, and of any weights that the run starts from."""
    data: str
    """The prepared folder. A relative path lies inside the run."""
    versions: dict[str, str]


class Run:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def finished(self, stage: str) -> bool:
        return Weights.is_in(self.path(stage))

    def require(self, stage: str) -> None:
        if not Record.is_in(self.folder):
            raise UserError(f"{self.folder} is not a run folder: it has no {Record.FILE}.")
        if not self.finished(stage):
            raise UserError(f"{self.folder} holds no finished {stage} stage.")

    @property
    def config(self) -> Config:
        return resolve(make_config(Record.load(self.folder).settings))

    @property
    def data(self) -> str:
        path = Record.load(self.folder).data
        return path if "://" in path else self.path(path)

    def begin(self, config: Config, inputs: dict[str, Any], data: str) -> None:
        """Take the folder for this request, and clear what an unfinished stage left.

        A finished stage is never replaced, so all that it depended on must be unchanged.
        """
        done = [stage for stage in STAGES if self.finished(stage)]
        if done:
            old = Record.load(self.folder)
            free = ("log.",) if "finetune" in done else ("log.", "finetune.")
            before, after = (
                {key: value for key, value in request.items() if not key.startswith(free)}
                for request in (self.config.flat() | old.inputs, config.flat() | inputs)
            )
            if changed := first_difference(before, after):
                raise UserError(
                    f"{self.folder} holds the result of another command ({changed})."
                    " Choose another --out, or delete it."
                )
        if "finetune" in done:
            return
        contents = (*STAGES, DATA, RESULT, SETTINGS, EVENTS, METRICS, "encoder", Record.FILE)
        storage.claim(self.folder, contents, marker=".prectr-run")
        storage.remove(self.path(RESULT))
        for stage in set(STAGES).difference(done):
            storage.remove(self.path(stage))
            storage.remove(storage.join(self.path(EVENTS), stage))
        metrics = self.path(METRICS)
        lines = storage.read_text(metrics).splitlines(True) if storage.exists(metrics) else []
        kept = [line for line in lines if line.endswith("\n") and json.loads(line)["stage"] in done]
        storage.write_text(metrics, "".join(kept))
        settings = config.model_dump(mode="json", exclude_none=True)
        storage.write_text(self.path(SETTINGS), tomli_w.dumps(settings))
        versions = {name: version(name) for name in _PACKAGES}
        versions["python"] = platform.python_version()
        Record(settings=config.flat(), inputs=inputs, data=data, versions=versions).save(
            self.folder
        )
