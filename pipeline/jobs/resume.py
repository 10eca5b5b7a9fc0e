"""Taking a run folder for a command, which goes on from whatever work the folder has saved."""

import json
import platform
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import tomli_w

from prectr.pipeline.checkpoint.manifests import checkpoints_in
from prectr.pipeline.checkpoint.run_dir import (
    DATA,
    REPORTS,
    RESULT,
    SAMPLE,
    SETTINGS,
    RunDir,
    RunManifest,
)
from prectr.pipeline.config.changes import first_difference, on_resume
from prectr.pipeline.config.resolver import Resolution, resolve
from prectr.pipeline.config.schema import OnResume
from prectr.pipeline.config.stage import FINETUNE, STAGES, Stage
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.io.lock import locked
from prectr.pipeline.observability.metrics_file import EVENTS, METRICS, logged_lines

_PACKAGES = ("prectr", "torch", "torchrec", "fbgemm-gpu", "duckdb", "pyarrow")


def fixed_stages(run: RunDir) -> Sequence[Stage]:
    """List the stages whose settings the saved work depends on."""
    begun = run.begun_stages()
    return STAGES if FINETUNE in begun else begun


def kept_defaults(run: RunDir) -> dict[str, Any]:
    """Return the defaults that saved work began with, which it keeps whatever the rule is now."""
    sections = [stage.name for stage in fixed_stages(run)]
    stored = RunManifest.load(run.folder).defaults if sections else {}
    return {key: value for key, value in stored.items() if key.partition(".")[0] in sections}


def begin_run(
    run: RunDir, settings: Resolution, inputs: dict[str, Any], data: str, locks: ExitStack
) -> None:
    """Lock the folder for this command, and clear what no checkpoint accounts for."""
    if not (run.finished(FINETUNE) and storage.exists(run.path(RESULT))):
        locks.enter_context(locked(run.folder))
    begun = run.begun_stages()
    if begun:
        _check_unchanged(run, begun, settings.config.flat() | inputs)
    if not run.finished(FINETUNE):
        _clear_unsaved_work(run, begun)
        versions = {name: version(name) for name in _PACKAGES}
        versions["python"] = platform.python_version()
        _save(run, RunManifest(settings={}, inputs=inputs, data=data, versions=versions), settings)


def record_settings(run: RunDir, settings: Resolution) -> None:
    """Store the final settings, once the data's size is known."""
    if not run.finished(FINETUNE):
        _save(run, RunManifest.load(run.folder), settings)


def _check_unchanged(run: RunDir, begun: Sequence[Stage], request: dict[str, Any]) -> None:
    """Saved work is never replaced, so all that it depended on must be as it was."""
    free = {OnResume.FREE}
    if FINETUNE not in begun:
        free.add(OnResume.FREE_BEFORE_FINETUNING)
    stored = resolve(run.settings).config.flat() | RunManifest.load(run.folder).inputs
    before, after = (
        {key: value for key, value in values.items() if on_resume(key) not in free}
        for values in (stored, request)
    )
    if changed := first_difference(before, after):
        last = run.stage_path(begun[-1])
        held, way_out = ("checkpoints", last) if checkpoints_in(last) else ("result", "it")
        raise UserError(
            f"{run.folder} holds the {held} of another command ({changed})."
            f" Choose another --out, or delete {way_out}."
        )


def _clear_unsaved_work(run: RunDir, begun: Sequence[Stage]) -> None:
    results = (RESULT, SAMPLE, *REPORTS)
    stages = [stage.name for stage in STAGES]
    contents = (*stages, *results, DATA, SETTINGS, EVENTS, METRICS, "encoder", RunManifest.FILE)
    storage.claim(run.folder, contents, marker=".prectr-run")
    for name in results:
        storage.remove(run.path(name))
    storage.sweep(run.folder)
    for stage in set(STAGES).difference(begun):
        storage.remove(run.stage_path(stage))
        storage.remove(storage.join(run.path(EVENTS), stage.name))
    names = [stage.name for stage in begun]
    kept = (line for line in logged_lines(run.folder) if line["stage"] in names)
    storage.write_text(run.path(METRICS), "".join(json.dumps(line) + "\n" for line in kept))


def _save(run: RunDir, manifest: RunManifest, settings: Resolution) -> None:
    manifest.settings, manifest.defaults = settings.config.flat(), dict(settings.data_defaults)
    nested = settings.config.model_dump(mode="json", exclude_none=True)
    storage.write_text(run.path(SETTINGS), tomli_w.dumps(nested))
    manifest.save(run.folder)
