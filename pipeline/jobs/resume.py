"""Taking a run folder for a command, which goes on from whatever work the folder has saved."""

import json
import logging
import os
import platform
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.metadata import version
from typing import Any

import tomli_w

from prectr.pipeline.checkpoint.manifests import CHECKPOINTS, EPOCH, BlendScore, Weights
from prectr.pipeline.checkpoint.run_dir import (
    REFIT,
    REPORTS,
    RESULT,
    REVIEW,
    RUN,
    SAMPLE,
    SETTINGS,
    TRIAL,
    RunDir,
    RunManifest,
)
from prectr.pipeline.config.changes import first_difference, on_resume
from prectr.pipeline.config.keys import nest
from prectr.pipeline.config.resolver import Resolution, resolve
from prectr.pipeline.config.schema import AUTO, OBJECTIVE, OnResume
from prectr.pipeline.config.stage import FINETUNE, STAGES, Stage
from prectr.pipeline.data import learnt
from prectr.pipeline.data.encoding.sources import SOURCES
from prectr.pipeline.data.prepare.parts import ENCODER_FILES
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import outputs, storage
from prectr.pipeline.io.lock import locked
from prectr.pipeline.io.record import Record
from prectr.pipeline.jobs.choice import kept_choice
from prectr.pipeline.migrations.adoption import adopt
from prectr.pipeline.observability.metrics_file import EVENTS, METRICS, logged_lines
from prectr.version import __version__

logger = logging.getLogger(__name__)

_STAGE_FOLDERS = (*(stage.name for stage in STAGES), REFIT)
_STAGE_FILES = (
    "plan.json",
    BlendScore.FILE,
    learnt.FILE,
    f"{EPOCH}*[0-9]/",
    f"{CHECKPOINTS}/step-*[0-9]/",
    f"{TRIAL}/",
)
_PACKAGES = ("torch", "torchrec", "fbgemm-gpu", "duckdb", "pyarrow")


def fixed_stages(run: RunDir) -> Sequence[Stage]:
    """List the stages whose settings the saved work depends on."""
    begun = run.begun_stages()
    return STAGES if FINETUNE in begun else begun


def kept_defaults(run: RunDir) -> dict[str, Any]:
    """Return the defaults that saved work began with, which it keeps whatever the rule is now."""
    sections = [stage.name for stage in fixed_stages(run)]
    stored = RunManifest.load(run.folder).defaults if sections else {}
    return {k: value for k, value in stored.items() if k.partition(".")[0] in ("model", *sections)}


def begin_run(
    run: RunDir,
    settings: Resolution,
    inputs: dict[str, Any],
    data: str,
    locks: ExitStack,
    raw_files: Sequence[str],
) -> list[str]:
    """Lock the folder for this command, and clear what no checkpoint accounts for.

    What may hold a model's files is returned instead, for all ranks to delete.
    """
    is_complete = run.finished(FINETUNE) and storage.exists(run.path(RESULT))
    if not is_complete:
        locks.enter_context(locked(run.folder))
    begun = run.begun_stages()
    if begun and RunManifest.is_in(run.folder):
        _check_unchanged(run, begun, settings.config.flat() | inputs)
    elif begun:
        raise Record(run.folder).in_the_way(run.stage_path(begun[0]))
    for stage in filter(run.finished, begun):
        Weights.load(run.stage_path(stage))  # A user's file of that name finishes no stage.
    if is_complete:
        _check_result(run)
        return []
    outputs.claim(run.folder, RUN, adopt, raw_files)
    _check_free(run)
    finished = filter(Weights.is_in, map(run.path, _STAGE_FOLDERS))
    stale = [storage.join(folder, CHECKPOINTS) for folder in finished]
    if not run.finished(FINETUNE):
        stale += _clear_unsaved_work(run, begun)
        versions = {"prectr": __version__} | {name: version(name) for name in _PACKAGES}
        versions["python"] = platform.python_version()
        manifest = RunManifest(settings={}, inputs=inputs, data=data, versions=versions)
        manifest.calibrates = RunManifest.load(run.folder).calibrates if begun else True
        manifest.exact_tallies = bool(begun) and RunManifest.load(run.folder).exact_tallies
        manifest.looks_back = RunManifest.load(run.folder).looks_back if begun else True
        manifest.sources = RunManifest.load(run.folder).sources if FINETUNE in begun else []
        manifest.choice = kept_choice(run, settings.overrides) if begun else None
        save_manifest(run, manifest, settings)
        if storage.is_foreign(path := run.path(SETTINGS)):
            logger.warning(f"{path} is not as prectr wrote it, so it is left as it is.")
    return stale


def record_settings(run: RunDir, settings: Resolution) -> None:
    """Store the final settings, once the data's size is known."""
    if not run.finished(FINETUNE):
        save_manifest(run, RunManifest.load(run.folder), settings)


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
        held, way_out = ("result", "it") if run.finished(begun[-1]) else ("checkpoints", last)
        raise UserError(
            f"{run.folder} holds the {held} of another command ({changed})."
            f" Choose another --out, or delete {way_out}."
        )


def _check_result(run: RunDir) -> None:
    """Refuse a result.json that is no result, which a user may have put beside the weights."""
    with suppress(ValueError, KeyError, TypeError):
        result = json.loads(storage.read_text(run.path(RESULT)))
        if result["valid"]["rows"] and result["test"]["rows"]:
            return
    raise Record(run.folder).in_the_way(run.path(RESULT))


def _check_free(run: RunDir) -> None:
    """Refuse a user's file that lies where the rest of the run will write."""
    record, result = Record(run.folder), run.path(RESULT)
    patterns = [RESULT, SAMPLE, REVIEW, *REPORTS]
    if not run.finished(FINETUNE):
        patterns += [RunManifest.FILE, METRICS, f"{SOURCES}/*[0-9]/"]
    if not any(map(run.finished, STAGES)):
        patterns += ENCODER_FILES
    for name in _STAGE_FOLDERS[-1:] if run.finished(FINETUNE) else _STAGE_FOLDERS:
        if not (Weights.is_in(run.path(name)) and (name != REFIT or run.finished(FINETUNE))):
            patterns += [f"{EVENTS}/{name}/", *(f"{name}/{pattern}" for pattern in _STAGE_FILES)]
    # The result of weights that are gone must not pass for that of the new ones.
    if storage.is_foreign(result) and not os.path.islink(result) and record.lists(result):
        outputs.check_free(record, run.folder, [name for name in patterns if name != RESULT])
        logger.warning(f"{result} was changed, and is kept as {record.set_aside(result)}.")
    outputs.check_free(record, run.folder, patterns)


def _clear_unsaved_work(run: RunDir, begun: Sequence[Stage]) -> list[str]:
    """Return the folders of the stages that start anew, and delete all else that is unsaved."""
    unbegun = [*(stage.name for stage in STAGES if stage not in begun), REFIT]
    unbegun += [SOURCES] * (FINETUNE not in begun)
    kept_names = {*RUN.names}.difference(unbegun, (RESULT, SAMPLE, REVIEW, *REPORTS))
    record, stages = Record(run.folder), []
    for name in storage.names_in(run.folder):
        if name in kept_names or name.startswith("."):
            continue
        # The user's folders here may be of any size, so they are not searched.
        if name in _STAGE_FOLDERS:
            stages.append(run.path(name))
        elif name in unbegun or record.lists(run.path(name)):
            storage.remove(run.path(name))
    for name in unbegun:
        storage.remove(storage.join(run.path(EVENTS), name))
    names = [stage.name for stage in begun]
    kept = (line for line in logged_lines(run.folder) if line["stage"] in names)
    storage.write_text(run.path(METRICS), "".join(json.dumps(line) + "\n" for line in kept))
    return stages


def save_manifest(run: RunDir, manifest: RunManifest, settings: Resolution) -> None:
    """Store the manifest with these settings, which also go to the file for --config."""
    manifest.settings, manifest.defaults = settings.config.flat(), dict(settings.data_defaults)
    nested = settings.config.model_dump(mode="json", exclude_none=True)
    if manifest.choice and not manifest.choice.objective:
        # The stages' defaults depend on the trial's outcome, so the file must not fix them yet.
        sections = tuple(f"{stage}." for stage in STAGES)
        given = {
            key: value
            for key, value in manifest.settings.items()
            if key in settings.overrides or not key.startswith(sections)
        }
        nested = nest(given | {OBJECTIVE: AUTO})
    if not storage.is_foreign(run.path(SETTINGS)):  # A user may edit it, to give it as --config.
        storage.write_text(run.path(SETTINGS), tomli_w.dumps(nested))
    manifest.save(run.folder)
