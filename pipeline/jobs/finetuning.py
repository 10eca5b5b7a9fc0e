"""The finetuning stage of a job: its start, its training, and the weights that it ends with."""

import logging
from dataclasses import replace

from scipy.special import logit

from prectr.modules.click import Click
from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.run_dir import RunDir, RunManifest
from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.data.cold_start import hiding_for
from prectr.pipeline.data.dataset import Dataset, Prepared
from prectr.pipeline.errors import quoted
from prectr.pipeline.jobs.calibrate import calibrated, carried_over, kept_scores
from prectr.pipeline.jobs.setup import Job
from prectr.pipeline.metrics.paired import auc_gain
from prectr.pipeline.metrics.score_sample import ScoreSample, ScoreSampler
from prectr.pipeline.training.loop import keep_weights, run_stage
from prectr.pipeline.training.side_inputs import fitting
from prectr.pipeline.training.trainer import Trainer, new_trainer
from prectr.pipeline.training.warm_start import (
    IdMaps,
    WarmStart,
    carried_side,
    lazy_id_maps,
    rate_shift,
    start_from,
)

logger = logging.getLogger(__name__)


def run_finetuning(job: Job, source: WarmStart | None) -> None:
    train = job.splits["train"].share(job.config.finetune.label_fraction)
    train = replace(train, order=job.context.on_rank0(lambda: Prepared.load(train.folder).order))
    if source and source.continues:
        _update(job, source, train)
    else:
        _with_new_head(job, source, train)


def _with_hiding(job: Job, train: Dataset, maps: IdMaps = list) -> Dataset:
    if not (job.config.finetune.hide_values and train.order):
        return train
    hiding = job.context.on_rank0(lambda: hiding_for(train, job.splits["valid"], maps()))
    rates = {field: youth.rate for field, youth in hiding.fields.items()}
    names = [field.name for field in train.schema.fields]
    if often := [f"{quoted(names[n])} in {rate:.0%}" for n, rate in rates.items() if rate >= 0.05]:
        logger.info(
            "finetune: validation rows hold many new values, so training hides"
            f" {', '.join(often)} of its rows."
        )
    return replace(train, hiding=hiding)


def _with_new_head(job: Job, source: WarmStart | None, train: Dataset) -> None:
    run, config, splits, context = job
    train = _with_hiding(job, train)
    wanted, valid = config.finetune.side_inputs or (), splits["valid"]
    side = context.on_rank0(lambda: fitting.fitted(wanted, train, splits, _is_coarse(run)))
    trainer = new_trainer(config, FINETUNE, train, context, side)
    if source:
        start_from(source, trainer, lazy_id_maps(source, run.folder), train.schema)
    if trainer.side_inputs and trainer.side_inputs.statistics:
        # A short run would spend many of its steps on finding the click rate.
        objective = trainer.model.objective
        assert isinstance(objective, Click)
        objective.shift_first_label(logit(trainer.side_inputs.statistics.rates[0].item()))

    def finish(kept: Weights) -> Weights:
        scores = kept_scores(trainer, valid, run.stage_path(FINETUNE), kept)
        return _calibrated(job, train, kept, scores)

    run_stage(trainer, train, valid, run.folder, config.finetune.patience, finish)


def _update(job: Job, source: WarmStart, train: Dataset) -> None:
    """Go on training a finished model, and keep it as it was if that does clear harm."""
    run, config, splits, context = job
    folder, valid, settings = run.stage_path(FINETUNE), splits["valid"], config.finetune
    old = context.on_rank0(lambda: Weights.load(source.folder))
    maps = lazy_id_maps(source, run.folder)
    train = _with_hiding(job, train, maps)
    side = carried_side(source, old, maps, train.schema, context)
    trainer = new_trainer(config, FINETUNE, train, context, side)
    start_from(source, trainer, maps, train.schema)
    before = _scores_at_start(trainer, valid)
    if trainer.side_inputs and settings.epochs:
        seen = context.on_rank0(lambda: _share_files(run, source.run))
        trainer.side_inputs.take(
            context.on_rank0(lambda: fitting.updated(side, train, splits, seen, _is_coarse(run)))
        )

    def finish(kept: Weights) -> Weights:
        if settings.epochs:
            after = kept_scores(trainer, valid, folder, kept)
            gain = auc_gain(after[0].logit, before.logit, before.clicked, before.weight)
            if not gain or gain.verdict != "loss":
                return _calibrated(job, train, kept, after)
            logger.warning(
                f"The update lowers the validation AUC by {-gain.mean:.4f} (95% interval"
                f" {-gain.high:.4f} to {-gain.low:.4f}), so {run.folder} keeps the weights of"
                f" {source.run.folder}. Check the new rows, or lower finetune.lr."
            )
            if trainer.side_inputs:
                trainer.side_inputs.take(side)
            start_from(source, trainer, maps, train.schema)
            kept = keep_weights(trainer, train.schema, folder, 0)
        return carried_over(old, kept, rate_shift(source, trainer))

    run_stage(trainer, train, valid, run.folder, settings.patience, finish)


def _scores_at_start(trainer: Trainer, valid: Dataset) -> ScoreSample:
    sampler = ScoreSampler(valid)
    auc = trainer.evaluate(valid, sampler.add)["auc"]
    logger.info(f"finetune: valid_auc {auc:.4f} before the first step")
    return sampler.gathered(trainer.context)[0]


def _is_coarse(run: RunDir) -> bool:
    return not RunManifest.load(run.folder).exact_tallies


def _share_files(*runs: RunDir) -> bool:
    new, old = (set(RunManifest.load(run.folder).inputs.get("train files", ())) for run in runs)
    return bool(new & old)


def _calibrated(job: Job, train: Dataset, kept: Weights, scores: list[ScoreSample]) -> Weights:
    def calibrate() -> Weights:
        if not RunManifest.load(job.run.folder).calibrates:
            return kept
        return calibrated(job.config, train, job.splits["valid"], kept, scores)

    return job.context.on_rank0(calibrate)
