"""The verbs that train. Every rank runs them, and a stage that has finished is not run again."""

import logging
from collections.abc import Mapping
from typing import Any

from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.run_dir import RunDir, RunManifest
from prectr.pipeline.config.stage import FINETUNE, PRETRAIN, STAGES, Stage
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.errors import UserError
from prectr.pipeline.jobs.calibrate import calibrated, carried_over
from prectr.pipeline.jobs.evaluate import Result, final_result
from prectr.pipeline.jobs.inputs import Paths
from prectr.pipeline.jobs.setup import Job, set_up
from prectr.pipeline.training.loop import run_stage
from prectr.pipeline.training.trainer import new_trainer
from prectr.pipeline.training.warm_start import (
    WarmStart,
    inherited_settings,
    rate_shift,
    source_to_update,
    start_from,
)

logger = logging.getLogger(__name__)


def fit(
    paths: Paths,
    overrides: Mapping[str, Any],
    out: str,
    context: DistributedContext,
    tests: bool = True,
) -> Result:
    """Prepare, pretrain, finetune and test."""
    with set_up(out, paths, overrides, context, STAGES) as job:
        if job.config.pretrains and not context.on_rank0(lambda: job.run.finished(FINETUNE)):
            _pretrain(job)
        _finetune(job, WarmStart(job.run, PRETRAIN) if job.config.pretrains else None)
        return final_result(job) if tests else {}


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
) -> Result:
    """Finetune and test another run's backbone, on new data or on the data of that run."""
    source = WarmStart(RunDir(pretrained), PRETRAIN)
    context.on_rank0(lambda: source.run.require(PRETRAIN))
    paths = paths if paths.get("train") else {**paths, "train": [source.run.data]}
    return _fit_from(source, paths, overrides, out, context, tests)


def update(
    paths: Paths,
    overrides: Mapping[str, Any],
    init_from: str,
    out: str,
    context: DistributedContext,
) -> Result:
    """Go on from another run on new data, whose new values join its vocabulary."""
    source = context.on_rank0(lambda: source_to_update(init_from, overrides))
    kept = "model and optimizer" if source.continues else "backbone, under a new head"
    logger.info(f"Starting from {source.folder}, with its {kept}.")
    return _fit_from(source, paths, overrides, out, context, tests=True)


def _fit_from(
    source: WarmStart,
    paths: Paths,
    overrides: Mapping[str, Any],
    out: str,
    context: DistributedContext,
    tests: bool,
) -> Result:
    inherited = context.on_rank0(lambda: inherited_settings(source, overrides, out))
    with set_up(out, paths, inherited, context, [FINETUNE], source) as job:
        _finetune(job, source)
        return final_result(job) if tests else {}


def _is_finished(job: Job, stage: Stage) -> bool:
    finished = job.context.on_rank0(lambda: job.run.finished(stage))
    if finished:
        logger.info(f"{stage}: already finished in {job.run.folder}")
    return finished


def _pretrain(job: Job) -> None:
    if _is_finished(job, PRETRAIN):
        return
    splits = job.splits
    rows = splits["train"] + splits["unlabelled"] if "unlabelled" in splits else splits["train"]
    trainer = new_trainer(job.config, PRETRAIN, rows, job.context)
    run_stage(trainer, rows, splits.get("valid"), job.run.folder)


def _finetune(job: Job, source: WarmStart | None) -> None:
    if _is_finished(job, FINETUNE):
        return
    settings, valid = job.config.finetune, job.splits["valid"]
    train = job.splits["train"].share(settings.label_fraction)
    trainer = new_trainer(job.config, FINETUNE, train, job.context)
    if source:
        start_from(source, trainer, job.run.folder, train.schema)
    if source and source.continues:
        before = trainer.evaluate(valid)["auc"]
        logger.info(f"finetune: valid_auc {before:.4f} before the first step")

    def finish(kept: Weights) -> Weights:
        if source and not settings.epochs:  # The vocabulary has grown, and no score may change.
            old = job.context.on_rank0(lambda: Weights.load(source.folder))
            return carried_over(old, kept, rate_shift(source, trainer))
        if not job.context.on_rank0(lambda: RunManifest.load(job.run.folder).calibrates):
            return kept
        return calibrated(trainer, train, valid, job.run.stage_path(FINETUNE), kept)

    run_stage(trainer, train, valid, job.run.folder, settings.patience, finish)
