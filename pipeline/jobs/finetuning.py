"""Finetuning: a model is trained and measured, and where rows were held out by time, refitted.

A refit trains the same model again from the same start, on the held-out rows too. It takes the
epochs and the calibration that validation chose, and is the model that the run hands over.
"""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from prectr.modules.click import Click
from prectr.modules.side_inputs.key_index import State
from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.run_dir import REFIT, RunManifest
from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.data.cold_start import Hiding, hiding_for, hiding_rates, unknown_shares
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.jobs.blending import Blender
from prectr.pipeline.jobs.calibrate import calibrated, carried_over, kept_scores, recentred
from prectr.pipeline.jobs.learnt_rows import save_record
from prectr.pipeline.jobs.setup import Job
from prectr.pipeline.metrics.paired import auc_gain
from prectr.pipeline.metrics.score_sample import ScoreSample, ScoreSampler
from prectr.pipeline.migrations.runs import repeats_unrecorded_rows
from prectr.pipeline.observability.metrics_file import logged_lines
from prectr.pipeline.training.blending import indicators
from prectr.pipeline.training.blending.sources import Blend
from prectr.pipeline.training.loop import Repeat, keep_weights, run_stage
from prectr.pipeline.training.side_inputs import fitting
from prectr.pipeline.training.side_inputs.crosses import Cross
from prectr.pipeline.training.side_inputs.keys import crosses_of
from prectr.pipeline.training.side_inputs.outlook import Outlook
from prectr.pipeline.training.trainer import Trainer, new_trainer
from prectr.pipeline.training.warm_start import (
    IdMaps,
    WarmStart,
    carried_side,
    fields_of,
    lazy_id_maps,
    rate_shift,
    start_from,
)

logger = logging.getLogger(__name__)

_REVERSED_AUC = 0.45
_RECENTRED_ROWS = 1 << 19


class _Start(NamedTuple):
    """A trainer before its first step."""

    trainer: Trainer
    train: Dataset
    restore: Callable[[], None]
    """Puts back the model of the run that is updated."""
    before: ScoreSample | None = None
    """That model's validation scores."""


def run_finetuning(job: Job, source: WarmStart | None) -> None:
    """Train without the held-out rows. An update that does clear harm keeps the old model."""
    run, config, _, context = job
    folder, rows, settings = run.stage_path(FINETUNE), _Rows.of(job), config.finetune
    trainer, train, restore, before = _started(job, source, rows, rows.train)

    def with_old_lines(kept: Weights) -> Weights:
        if not (source and source.continues):
            return kept
        old = context.on_rank0(lambda: Weights.load(source.folder))
        return carried_over(old, kept, rate_shift(source, trainer))

    def unchanged(kept: Weights, *warnings: str) -> Weights:
        context.on_rank0(lambda: save_record(folder, train, source, []))
        if source and (blend := _blend_before(job, source)):
            bias = blend.bias.clone()
            bias[0] += (1 - blend.scale[0]) * rate_shift(source, trainer)
            kept = blend._replace(bias=bias).saved(folder, kept, context)
        return with_old_lines(kept).model_copy(update={"warnings": warnings})

    def finish(kept: Weights) -> Weights:
        if not settings.epochs:
            return unchanged(kept)
        scores = kept_scores(trainer, rows.valid, folder, kept)
        if source and before and (harm := _harm(before, scores[0])):
            warning = (
                f"{harm}, so {run.folder} keeps the weights of {source.run.folder}. Check the new"
                " rows, or lower finetune.lr."
            )
            restore()
            return unchanged(keep_weights(trainer, train, folder, 0), warning)
        kept = with_old_lines(kept)
        if _has_sources(job):
            blender = Blender(job, train, _blend_before(job, source))
            again = partial(_trained_again, job, trainer, rows.valid, kept.epoch)
            shares = blender.shares(rows.valid, scores, again)
            kept, scores = blender.finished(folder, kept, shares, rows.valid, scores)
            blender.save_score(folder, scores[0])
        context.on_rank0(lambda: save_record(folder, train, source, ["train"]))
        if context.on_rank0(lambda: RunManifest.load(run.folder).calibrates):
            kept = context.on_rank0(lambda: calibrated(config, train, rows.valid, kept, scores))
        refits = bool(train.splitting.refitted) and settings.refit is not False
        return kept.model_copy(update={"is_refitted": refits})

    run_stage(trainer, train, rows.valid, run.folder, settings.patience, finish)


def run_refit(job: Job, source: WarmStart | None) -> None:
    """Learn the held-out rows too, if the finetuned model is to be refitted and is not yet."""
    run, config, splits, context = job
    measured = context.on_rank0(lambda: Weights.load(run.stage_path(FINETUNE)))
    if not measured.is_refitted or context.on_rank0(lambda: Weights.is_in(run.path(REFIT))):
        return
    names = ["train", *splits["train"].splitting.refitted]
    first, *others = (splits[name].share(config.finetune.label_fraction) for name in names)
    everything = first.interleaved(others).for_training().with_moments()
    logger.info(
        f"{REFIT}: the model is measured, and now learns the {' and '.join(names[1:])} rows too."
    )
    trainer, train, _, _ = _started(job, source, _Rows.of(job), everything)
    lines = context.on_rank0(lambda: logged_lines(run.folder))
    aucs = [
        line["valid_auc"]
        for line in lines
        if line["stage"] == FINETUNE.name and "valid_auc" in line
    ]

    def finish(kept: Weights) -> Weights:
        sample = train.share(min(1, _RECENTRED_ROWS / len(train)))
        if trainer.side_inputs:
            trainer.side_inputs.scores_out_of_fold = True
        scores = kept_scores(trainer, sample, run.path(REFIT), kept)
        if measured.shares:
            blender = Blender(job, train, _blend_before(job, source))
            kept, scores = blender.finished(run.path(REFIT), kept, measured.shares, sample, scores)
        is_newest = np.array([group.file.startswith(names[-1]) for group in sample.groups])
        context.on_rank0(lambda: save_record(run.path(REFIT), train, source, names))
        lines = recentred(
            config, measured, scores, is_newest.repeat(sample.sizes), train.splitting.is_random
        )
        return kept.with_calibrations(lines)

    run_stage(trainer, train, None, run.folder, None, finish, Repeat(REFIT, aucs, measured.epoch))


def _has_sources(job: Job) -> bool:
    return job.context.on_rank0(lambda: bool(RunManifest.load(job.run.folder).sources))


def _blend_before(job: Job, source: WarmStart | None) -> Blend | None:
    """Return the blend of the run that is updated, for the ids of the new vocabulary."""

    def load() -> Blend | None:
        if not (source and source.continues and (blend := Blend.load(source.folder))):
            return None
        if len(blend.probes) == len(RunManifest.load(job.run.folder).sources):
            return blend
        maps, schema = lazy_id_maps(source, job.run.folder)(), job.splits["train"].schema
        own = indicators.remapped(blend.probes[-1], maps, schema)
        return blend._replace(probes=[*blend.probes[:-1], own])

    return job.context.on_rank0(load)


def _trained_again(job: Job, first: Trainer, valid: Dataset, epochs: int, part: Dataset) -> Trainer:
    """Train a model as the `first` was, on three quarters of its rows, and store nothing."""
    config, context, crosses = job.config, job.context, list[Cross]()
    if first.side_inputs and (statistics := first.side_inputs.statistics):
        crosses = crosses_of({"crosses": statistics.crosses})
    outlook = Outlook(part, valid, {**job.splits, "train": part}, is_refit=False)
    wanted = config.finetune.side_inputs or ()
    side = fitting.fitted(wanted, part, outlook, crosses, True, context)
    # With fewer steps too, it would understate the first model still more.
    smaller = config.finetune.model_copy(update={"batch_size": max(2, first.batch_size * 3 // 4)})
    trainer = new_trainer(
        config.model_copy(update={"finetune": smaller}), FINETUNE, part, context, side
    )
    _start_at_click_rate(trainer)
    for epoch in range(1, epochs + 1):
        deque(trainer.train(trainer.loader(part).epoch(epoch)), maxlen=0)
    return trainer


def _start_at_click_rate(trainer: Trainer) -> None:
    """A short run would spend many of its steps on finding the click rate."""
    if trainer.side_inputs and trainer.side_inputs.statistics:
        objective = trainer.model.objective
        assert isinstance(objective, Click)
        objective.shift_first_label(logit(trainer.side_inputs.statistics.rates[0].item()))


class _Rows(NamedTuple):
    """The rows of the model that is measured."""

    train: Dataset
    valid: Dataset

    @classmethod
    def of(cls, job: Job) -> "_Rows":
        train = job.splits["train"].before_refit().share(job.config.finetune.label_fraction)
        return cls(
            train.with_moments(), replace(job.splits["valid"], schema=train.schema, late=train.late)
        )


def _started(job: Job, source: WarmStart | None, rows: _Rows, train: Dataset) -> _Start:
    """Build the trainer of `train`, which is `rows.train` or else all the rows of a refit."""
    run, config, splits, context = job
    maps: IdMaps = lazy_id_maps(source, run.folder) if source else list
    updated, is_refit = source if source and source.continues else None, train is not rows.train
    manifest = context.on_rank0(lambda: RunManifest.load(run.folder))
    outlook = Outlook(rows.train, rows.valid, splits, is_refit, manifest.looks_back)
    train = _with_hiding(job, train, outlook, maps if updated else list)
    is_coarse, wanted = not manifest.exact_tallies, config.finetune.side_inputs or ()
    side: State
    if updated:
        old = context.on_rank0(lambda: Weights.load(updated.folder))
        side = carried_side(updated, old, maps, train.schema, context)
        first = context.on_rank0(lambda: fields_of(updated))
        side = fitting.widened(side, wanted, train, outlook, first, context)
    else:
        folder = run.path(REFIT) if is_refit else run.stage_path(FINETUNE)
        crosses = context.on_rank0(lambda: fitting.resumed_crosses(folder))
        side = fitting.fitted(wanted, train, outlook, crosses, is_coarse, context)
    trainer = new_trainer(config, FINETUNE, train, context, side)

    def restore() -> None:
        if trainer.side_inputs:
            trainer.side_inputs.take(side)
        if source:
            start_from(source, trainer, maps, train.schema)

    if source:
        start_from(source, trainer, maps, train.schema)
    if not updated:
        _start_at_click_rate(trainer)
        return _Start(trainer, train, restore)
    before = None if is_refit else _scores_at_start(trainer, rows.valid, updated)
    if trainer.side_inputs and config.finetune.epochs:
        anew = context.on_rank0(lambda: repeats_unrecorded_rows(updated.run, manifest.inputs))
        trainer.side_inputs.take(fitting.updated(side, train, outlook, anew, is_coarse, context))
    return _Start(trainer, train, restore, before)


def _with_hiding(job: Job, train: Dataset, outlook: Outlook, maps: IdMaps) -> Dataset:
    splitting = train.splitting
    is_familiar = splitting.is_random and not splitting.is_grouped
    if is_familiar or not (job.config.finetune.hide_values and train.schema.single_valued):
        return train

    def plan() -> Hiding:
        old = maps()
        later = outlook.unknown_next_day(old) if outlook.is_refit else unknown_shares(outlook.valid)
        return hiding_for(train, hiding_rates(outlook.train, later), old)

    hiding = job.context.on_rank0(plan)
    rates = {field: youth.rate for field, youth in hiding.fields.items()}
    names = [field.name for field in train.schema.fields]
    if often := [f"{quoted(names[n])} in {rate:.0%}" for n, rate in rates.items() if rate >= 0.05]:
        stage = REFIT if outlook.is_refit else FINETUNE.name
        logger.info(
            f"{stage}: later rows hold many new values, so training hides"
            f" {', '.join(often)} of its rows."
        )
    return replace(train, hiding=hiding)


def _scores_at_start(trainer: Trainer, valid: Dataset, source: WarmStart) -> ScoreSample:
    sampler = ScoreSampler(valid)
    auc = trainer.evaluate(valid, sampler.add)["auc"]
    logger.info(f"finetune: valid_auc {auc:.4f} before the first step")
    scores = sampler.gathered(trainer.context)[0]
    gain = auc_gain(scores.logit, np.zeros_like(scores.logit), scores.clicked, scores.weight)
    if gain and 0.5 + gain.high < _REVERSED_AUC:
        raise UserError(
            f"{source.run.folder} ranks the new rows in reverse, with an AUC of {auc:.2f}, so their"
            " label has changed its meaning. Name the values that mean a click in data.positive, or"
            " train without --init-from."
        )
    return scores


def _harm(before: ScoreSample, after: ScoreSample) -> str | None:
    gain = auc_gain(after.logit, before.logit, before.clicked, before.weight)
    if not gain or gain.verdict != "loss":
        return None
    return (
        f"The update lowers the validation AUC by {-gain.mean:.4f} (95% interval"
        f" {-gain.high:.4f} to {-gain.low:.4f})"
    )
