"""The verbs that train. Every rank runs them, and a stage that has finished is not run again."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.run_dir import Choice, RunDir, RunManifest
from prectr.pipeline.config.defaults import blends
from prectr.pipeline.config.loading import Overrides
from prectr.pipeline.config.resolver import pretrains_on_labels
from prectr.pipeline.config.schema import BLEND, NO_PRETRAINING, REUSE
from prectr.pipeline.config.stage import FINETUNE, PRETRAIN, STAGES, Stage
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.data.dataset import Prepared, open_splits
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.distributed.removal import remove_all
from prectr.pipeline.errors import AllLearnt, UserError
from prectr.pipeline.io.outputs import check_apart
from prectr.pipeline.jobs.choice import is_automatic, stored_choice
from prectr.pipeline.jobs.evaluate import Result, final_result
from prectr.pipeline.jobs.finetuning import run_finetuning, run_refit
from prectr.pipeline.jobs.inputs import Paths, Splits
from prectr.pipeline.jobs.learnt_rows import save_record
from prectr.pipeline.jobs.reuse import candidates, is_blended, task_settings
from prectr.pipeline.jobs.setup import Job, set_up
from prectr.pipeline.jobs.sources import Reused, as_source, attach, sources_of
from prectr.pipeline.jobs.trial import adopt_winner, hold_trial
from prectr.pipeline.training.loop import run_stage
from prectr.pipeline.training.trainer import new_trainer
from prectr.pipeline.training.warm_start import (
    WarmStart,
    has_other_label,
    inherited_settings,
    source_to_update,
)

logger = logging.getLogger(__name__)


def fit(
    paths: Paths,
    overrides: Mapping[str, Any],
    out: str,
    context: DistributedContext,
    tests: bool = True,
) -> Result:
    """Prepare, pretrain if that is asked for or pays, finetune and test."""
    chooses = is_automatic(overrides)
    with set_up(out, paths, overrides, context, STAGES, chooses=chooses) as job:
        run = job.run
        if not _is_finished(job, FINETUNE):
            if job.config.pretrains:
                _pretrain(job)
            choice = context.on_rank0(lambda: stored_choice(run))
            if chooses and choice and not choice.objective:
                job = hold_trial(job, overrides, choice, _finetune)
            winner = run.trial(job.config.pretrain.objective)
            if context.on_rank0(lambda: winner.finished(FINETUNE)):
                adopt_winner(run, winner, context)
            else:
                _finetune(job, _own_backbone(job))
        remove_all([run.trial_path], context)
        return _concluded(job, _own_backbone(job), tests)


def pretrain(
    paths: Paths, overrides: Mapping[str, Any], out: str, context: DistributedContext
) -> None:
    """Prepare and pretrain, which needs no label."""
    if not make_config(overrides).pretrains:
        raise UserError("With pretrain.objective=none there is nothing to pretrain.")
    with set_up(out, paths, overrides, context, [PRETRAIN]) as job:
        _pretrain(job)
    logger.info(f"The pretrained backbone is in {out}.")


def finetune(
    paths: Paths,
    overrides: Mapping[str, Any],
    pretrained: str,
    out: str,
    context: DistributedContext,
    tests: bool = True,
    allow_skew: bool = False,
    as_fit: bool = False,
) -> Result:
    """Reuse another run, on new data or on its own. `as_fit`, that goes the way it would there."""
    source = WarmStart(RunDir(pretrained), PRETRAIN)
    blended = context.on_rank0(lambda: is_blended(source, overrides, out, as_fit))
    if blended and context.on_rank0(lambda: has_other_label(source.run, overrides)):
        paths = paths if paths.get("train") else {**paths, "train": [source.run.data]}
        return _reuse(WarmStart(source.run, FINETUNE), paths, overrides, out, context, tests)
    choice = context.on_rank0(lambda: stored_choice(source.run))
    declined = choice if choice and choice.objective == NO_PRETRAINING else None
    if declined and not context.on_rank0(lambda: source.run.finished(PRETRAIN)):
        source = WarmStart(source.run, FINETUNE)
    context.on_rank0(lambda: source.run.require(source.stage))
    paths = paths if paths.get("train") else {**paths, "train": [source.run.data]}
    if blended and not source.stage.supervised:
        return _reuse(source, paths, overrides, out, context, tests)
    if not declined:
        return _fit_from(source, paths, overrides, out, context, tests, allow_skew)
    inherited = context.on_rank0(lambda: _as_if_pretrained(source, declined, overrides, out))
    inherited |= {REUSE: BLEND} if blended else {}
    stages = STAGES if source.stage.supervised else [FINETUNE]
    with set_up(out, paths, inherited, context, stages, source, allow_skew=allow_skew) as job:
        if source.stage.supervised:
            # The finetuned backbone has seen labels that this run may hide, so it is of no use.
            logger.info(f"{pretrained} chose not to pretrain, so that is done now, in {out}.")
            _pretrain(job._replace(splits=_rows_of(source.run, job)))
        start = _own_backbone(job, blended) if source.stage.supervised else source
        _finetune(job, start)
        return _concluded(job, start, tests)


def _as_if_pretrained(
    source: WarmStart, choice: Choice, overrides: Mapping[str, Any], out: str
) -> Overrides:
    """Inherit the settings of a run that chose none, with those that its pretraining would have."""
    kept = Overrides(overrides).without(lambda key: key.startswith("pretrain."))
    if len(kept) < len(overrides):
        logger.info(f"{source.run.folder} fixes the pretrain settings, so yours are left aside.")
    return inherited_settings(source, kept, out) | choice.pretraining


def _rows_of(run: RunDir, job: Job) -> Splits:
    """Return the rows that a run trained on, or the job's if those are no longer there."""
    if Prepared.holds(run.data, job.splits["train"].schema.fingerprint):
        return open_splits(run.data)
    logger.warning(f"The rows of {run.folder} are gone, so only the new ones are pretrained on.")
    return job.splits


def update(
    paths: Paths,
    overrides: Mapping[str, Any],
    init_from: str,
    out: str,
    context: DistributedContext,
    allow_skew: bool = False,
) -> Result:
    """Go on from another run on new data, whose new values join its vocabulary."""
    source = context.on_rank0(lambda: source_to_update(init_from, overrides))
    if not source.continues and context.on_rank0(lambda: is_blended(source, overrides, out, False)):
        stage = FINETUNE if context.on_rank0(lambda: source.run.finished(FINETUNE)) else PRETRAIN
        return _reuse(WarmStart(source.run, stage), paths, overrides, out, context, tests=True)
    kept = "model and optimizer" if source.continues else "backbone, under a new head"
    logger.info(f"Starting from {source.folder}, with its {kept}.")
    return _fit_from(source, paths, overrides, out, context, tests=True, allow_skew=allow_skew)


def _reuse(
    source: WarmStart,
    paths: Paths,
    overrides: Mapping[str, Any],
    out: str,
    context: DistributedContext,
    tests: bool,
) -> Result:
    """Train a new model on the task, and blend it with the frozen source."""
    context.on_rank0(lambda: check_apart(out, source.run.folder))
    *first, last = context.on_rank0(lambda: candidates(source, out))
    settings = task_settings(source, paths, overrides, context)

    def with_sources(reused: list[Reused]) -> Result:
        with set_up(out, paths, settings, context, [FINETUNE], reused=reused) as job:
            _finetune(job, None)
            return _concluded(job, None, tests)

    for reused in first:
        with suppress(AllLearnt):
            return with_sources(reused)
        logger.info(f"{source.run.folder} has learnt these rows, so it is taken before its refit.")
    return with_sources(last)


def _fit_from(
    source: WarmStart,
    paths: Paths,
    overrides: Mapping[str, Any],
    out: str,
    context: DistributedContext,
    tests: bool,
    allow_skew: bool,
) -> Result:
    inherited = context.on_rank0(lambda: inherited_settings(source, overrides, out))
    reused = context.on_rank0(lambda: sources_of(source.run)) if source.continues else []
    with set_up(
        out, paths, inherited, context, [FINETUNE], source, False, allow_skew, reused
    ) as job:
        _finetune(job, source)
        return _concluded(job, source, tests)


def _own_backbone(job: Job, is_source: bool | None = None) -> WarmStart | None:
    """Return the pretrained backbone to start from, unless it becomes the run's frozen source."""
    run = job.run

    def is_frozen() -> bool:
        if blends(job.config, is_source):
            attach(run, [Reused(as_source(run, run.stage_path(PRETRAIN)), run.folder)], False)
        return bool(RunManifest.load(run.folder).sources)

    if not job.config.pretrains or job.context.on_rank0(is_frozen):
        return None
    return WarmStart(run, PRETRAIN)


def _concluded(job: Job, source: WarmStart | None, tests: bool) -> Result:
    run_refit(job, source)
    return final_result(job) if tests else {}


def _is_finished(job: Job, stage: Stage) -> bool:
    finished = job.context.on_rank0(lambda: job.run.finished(stage))
    if finished:
        logger.info(f"{stage}: already finished in {job.run.folder}")
    return finished


def _pretrain(job: Job) -> None:
    if _is_finished(job, PRETRAIN):
        return
    splits, folder = job.splits, job.run.stage_path(PRETRAIN)
    rows = splits["train"] + splits["unlabelled"] if "unlabelled" in splits else splits["train"]
    rows, valid = rows.before_refit().masked(), splits.get("valid")
    trainer = new_trainer(job.config, PRETRAIN, rows, job.context)

    def finish(kept: Weights) -> Weights:
        learns = ["train"] if pretrains_on_labels(job.config) else []
        job.context.on_rank0(lambda: save_record(folder, rows, None, learns))
        return kept

    valid = valid and replace(valid, schema=rows.schema, late=rows.late)
    run_stage(trainer, rows, valid, job.run.folder, finish=finish)


def _finetune(job: Job, source: WarmStart | None) -> None:
    if not _is_finished(job, FINETUNE):
        run_finetuning(job, source)
