"""Measuring a finished model, at the end of its run or with `prectr evaluate`."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from prectr.modules.batch import Batch
from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.run_dir import RESULT, RESULT_VERSION, SAMPLE, RunDir
from prectr.pipeline.checkpoint.tensor_files import verify
from prectr.pipeline.checkpoint.weights import load_weights
from prectr.pipeline.config.labels import label_names
from prectr.pipeline.config.loading import over_earlier_run
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.config.schema import Config
from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.data.dataset import open_splits
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.sources import encoded_sources
from prectr.pipeline.data.learnt import RowRecord
from prectr.pipeline.data.prepare.preparation import Preparation
from prectr.pipeline.data.prepare.splits.layout import Numbers
from prectr.pipeline.data.prepare.splits.rows import Earlier
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.distributed.group import SINGLE_PROCESS
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.jobs.calibrate import clicks_of
from prectr.pipeline.jobs.control import gain_of_reuse
from prectr.pipeline.jobs.inputs import check_labelled, load_prepared, prepared_folder
from prectr.pipeline.jobs.learnt_rows import check_unlearnt
from prectr.pipeline.jobs.review import Finished, importance, sliced
from prectr.pipeline.jobs.setup import Job
from prectr.pipeline.jobs.side_by_side import Measured, beside, common_splits, log_table, partners
from prectr.pipeline.jobs.sources import sources_of
from prectr.pipeline.metrics.calibration import shortcomings
from prectr.pipeline.metrics.gauc import GroupedAuc, find_grouping
from prectr.pipeline.metrics.review.columns import Slicing, cuts_of_a_run, find_cuts
from prectr.pipeline.metrics.review.rows import SampledRows
from prectr.pipeline.metrics.review.stored import Review
from prectr.pipeline.metrics.score_sample import ScoreSample, ScoreSampler, save_samples
from prectr.pipeline.metrics.scored import Metrics, Scored, by_label, joined
from prectr.pipeline.training.blending.sources import Blend, Sources
from prectr.pipeline.training.side_inputs.fitting import stored
from prectr.pipeline.training.trainer import new_trainer

logger = logging.getLogger(__name__)

_HELD_OUT = ("valid", "test")
_WEIGHTING = ("data.weight", "data.negative_rate")
_ADVICE = (
    "Do not rely on its scores. It may need more rows or epochs, or these rows may differ from"
    " those that it was trained on."
)
_ADVICE_AFTER_REFIT = (
    "The refit has learnt these rows since. Do not rely on its scores for long: update it often,"
    " and evaluate it on new rows."
)

Result = dict[str, Any]
"""The metrics of each split, as result.json holds them."""


class _Outcome(NamedTuple):
    """What one model did on one split, by label."""

    metrics: list[Metrics]
    samples: list[ScoreSample]


class _Files(NamedTuple):
    """The files to evaluate on, and how to prepare them."""

    rows: Sequence[str]
    events: Sequence[str]
    allow_skew: bool
    keeps_order: bool
    """Two runs are compared row by row."""


class _Opened(NamedTuple):
    job: Job
    weights: str
    """The folder of the weights to measure."""
    left_out: Numbers
    """The numbers of the files' rows that count in no metric."""


def evaluate(
    folder: str,
    files: Sequence[str],
    overrides: Mapping[str, Any],
    context: DistributedContext,
    against: str | None = None,
    allow_skew: bool = False,
    events: Sequence[str] = (),
) -> Result:
    """Measure a finished run on labelled files, or else on its validation and test rows.

    Those are measured with the weights from before any refit, and files with the model that the
    run hands over. The run's `data.negative_rate` corrects the scores. The files are whole
    traffic, unless the overrides give their rate. The run `against` is measured on the same rows.
    Slices, periods and importance are given if the overrides ask for them. A run that was
    trained with `--by` takes the files' histories from any `events`.
    """
    for run in filter(None, (folder, against)):
        RunDir(run).require(FINETUNE)
    runs_by = [make_config(RunDir(run).settings).data.by for run in filter(None, (folder, against))]
    if events and not (files and any(runs_by) and not prepared_folder({"train": files})):
        raise UserError(
            "--events needs raw files to evaluate, and a run that was trained with --by."
        )
    given = _Files(files, events, allow_skew, keeps_order=bool(against))
    with ExitStack() as stack:

        def opened(run: str, left_out: Numbers, judge: Config | None = None) -> _Opened:
            return stack.enter_context(_opened(run, given, overrides, context, left_out, judge))

        job, weights, left_out = opened(folder, np.empty(0, np.int64))
        asked, labels = make_config(overrides).metrics, job.splits["test"].schema.labels
        cuts = context.on_rank0(
            lambda: find_cuts(job.splits["test"], asked.slice_by or (), asked.time)
        )
        runs, others = (folder, against or ""), {}
        if against:
            rival = opened(against, left_out, job.config)
            # Neither is judged on a row that one has learnt.
            if len(rival.left_out) > len(left_out):
                job = opened(folder, rival.left_out).job
            others = _rival_outcomes(job, rival, runs, are_same_rows=bool(files))
        model, result = _load(job, weights), {}
        outcomes = _measure(job, model, _HELD_OUT if against else ["test"])
        for split, (metrics, samples) in outcomes.items():
            bases: list[ScoreSample | None] = [None] * len(samples)
            for label, theirs in others.get(split, {}).items():
                ours, bases[label] = Measured(metrics[label], samples[label]), theirs.sample
                metrics[label] |= context.on_rank0(partial(beside, ours, theirs, runs))
                log_table(" ".join([split, *labels[label : label + 1]]), metrics[label], runs)
            if split == "test" and (any(cuts) or asked.importance_rows):
                found = _review(job, model if asked.importance_rows else None, cuts, samples, bases)
                metrics = [own | more for own, more in zip(metrics, found, strict=True)]
            result[split] = joined(metrics, labels)
        for warning in context.on_rank0(lambda: list(_warnings(result, job, weights))):
            logger.warning(warning)
        return result


@contextmanager
def _opened(
    folder: str,
    given: _Files,
    overrides: Mapping[str, Any],
    context: DistributedContext,
    left_out: Numbers,
    judge: Config | None,
) -> Iterator[_Opened]:
    """Encode the files for a run. A second run takes the metrics and weights of the `judge`."""
    run, files = RunDir(folder), given.rows
    asked = resolve(over_earlier_run(folder, run.settings, overrides)).config
    trained = resolve(run.settings).config
    config = asked.model_copy(update={"data": trained.data, "metrics": (judge or asked).metrics})
    labels = context.on_rank0(lambda: Weights.load(run.stage_path(FINETUNE)).labels)

    def job_on(data: str) -> Job:
        splits = open_splits(data)
        _check_labels(splits["test"].schema.labels, labels, folder)
        schema = replace(splits["test"].schema, labels=labels)
        named = {name: replace(rows, schema=schema) for name, rows in splits.items()}
        return Job(run, config, named, context)

    if not files or prepared_folder({"train": files}):
        data = files[0] if files else run.data
        check_labelled(data)
        load_prepared(data, {key: overrides[key] for key in _WEIGHTING if key in overrides})
        weights = run.stage_path(FINETUNE)
        if files and encoded_sources(folder) and not storage.is_same_file(data, run.data):
            raise UserError(f"{folder} also needs the rows in its source's ids. Give raw files.")
        if files:
            context.on_rank0(lambda: check_unlearnt(data, RowRecord.load(weights), _HELD_OUT))
        yield _Opened(job_on(data), weights, left_out)
        return
    if labels:
        _check_labels(label_names(asked.data.label, labels.__contains__), labels, folder)
    rate = asked.data.negative_rate if "data.negative_rate" in overrides else None
    weight = (asked if "data.weight" in overrides else judge or asked).data.weight
    settings = asked.data.model_copy(
        update={"split_by": None, "split_group": None, "negative_rate": rate, "weight": weight}
    )
    if trained.data.negative_rate and not rate:
        logger.info(
            "The files are taken for whole traffic. If they are down-sampled too, give their"
            " data.negative_rate."
        )
    with tempfile.TemporaryDirectory(prefix="prectr-") as scratch:

        def encode() -> tuple[str, Numbers]:
            encoder, columns = Encoder.load(folder, group=SINGLE_PROCESS), config.metrics.columns
            preparation = Preparation(
                {"test": files, "events": given.events if settings.by else ()},
                settings,
                True,
                encoder,
                for_metrics=columns,
                allow_skew=given.allow_skew,
                keeps_order=given.keeps_order,
                earlier=Earlier(RowRecord.load(weights), left_out=left_out),
                sources=[
                    one.data(SINGLE_PROCESS, number in encoded_sources(folder))
                    for number, one in enumerate(sources_of(run))
                ],
            )
            return scratch, preparation.write(scratch)

        weights = context.on_rank0(lambda: run.model_path)
        data, lacking = context.on_rank0(encode, per_host=True)
        yield _Opened(job_on(data), weights, lacking)


def _rival_outcomes(
    job: Job, opened: _Opened, runs: tuple[str, str], are_same_rows: bool
) -> dict[str, dict[int, Measured]]:
    """Measure the second run on the splits that both have, by the numbers of the first's labels."""
    rival, weights, _ = opened
    ours, theirs = job.splits["test"], rival.splits["test"]
    if not are_same_rows:
        common = job.context.on_rank0(lambda: common_splits(ours.folder, theirs.folder, runs))
        rival = rival._replace(splits={split: rival.splits[split] for split in common})
    pairs = list(enumerate(partners(ours.schema.labels, theirs.schema.labels)))
    outcomes = _measure(rival, _load(rival, weights), _HELD_OUT)
    return {
        split: {own: Measured(metrics[n], samples[n]) for own, n in pairs if n is not None}
        for split, (metrics, samples) in outcomes.items()
    }


def _check_labels(found: Sequence[str], labels: Sequence[str], folder: str) -> None:
    """Refuse columns that are not one for each of the run's labels, in their order."""
    places = {same_name(label): place for place, label in enumerate(labels)}
    is_in_order = all(places.get(same_name(name), at) == at for at, name in enumerate(found))
    if len(found) != len(labels) or not is_in_order:
        raise UserError(
            f"{folder} predicts {', '.join(labels) or 'one label'}. Give one column for each of its"
            " labels with --label, in their order."
        )


def final_result(job: Job) -> Result:
    """Return a run's result, which is measured and stored the first time."""
    run, context = job.run, job.context
    path = run.path(RESULT)
    if not context.on_rank0(lambda: storage.exists(path)):
        folder = run.stage_path(FINETUNE)
        weights, splitting = Weights.load(folder), job.splits["test"].splitting
        model, labels = _load(job, folder), job.splits["test"].schema.labels
        outcomes = _measure(job, model, sampled=["test"])
        metrics = {split: joined(outcome.metrics, labels) for split, outcome in outcomes.items()}
        poor = context.on_rank0(lambda: list(_warnings(metrics, job, folder)))
        measured = {
            "format_version": RESULT_VERSION,
            **metrics,
            "best_epoch": weights.epoch,
            "split": splitting.description,
            "refitted": list(splitting.refitted) if weights.is_refitted else [],
            "warnings": [*weights.warnings, *poor],
        }
        samples = outcomes["test"].samples
        if model.blended:
            measured["reuse"] = gain_of_reuse(model, job.splits["test"], samples, weights)
        cuts = context.on_rank0(lambda: cuts_of_a_run(job.splits["test"], job.config))
        review = Review(labels=_review(job, model, cuts, samples, [None] * len(samples)))
        context.on_rank0(lambda: save_samples(samples, run.path(SAMPLE)))
        context.on_rank0(lambda: review.save(run.folder))
        context.on_rank0(lambda: storage.write_json(path, measured))
    result = context.on_rank0(lambda: run.result)
    for warning in result["warnings"]:
        logger.warning(warning)
    return result


def _load(job: Job, folder: str) -> Finished:
    """Read the weights back from the run, so that the saved model is the one measured."""
    _, config, splits, context = job
    # A run saves its backbone and its click head, whatever objective trained them.
    saved = resolve(config.flat() | {"finetune.objective": "click"}).config
    weights = context.on_rank0(lambda: Weights.load(folder))
    verify(folder, weights, context)
    side = stored(folder, weights, context)
    trainer = new_trainer(saved, FINETUNE, splits["test"], context, side)
    load_weights(trainer.model, folder, weights, splits["test"].schema.fingerprint, context)
    blend = context.on_rank0(lambda: Blend.load(folder))
    blended = blend and (Sources(job.run, config, splits["test"].schema, context), blend)
    return Finished(trainer, weights.calibrations, blended)


def _measure(job: Job, model: Finished, sampled: Collection[str]) -> dict[str, _Outcome]:
    """Measure each held-out split, and keep a sample of the scores of those that are `sampled`."""
    _, config, splits, context = job
    test = splits["test"]
    grouping = context.on_rank0(lambda: find_grouping(config, test.schema, test.folder))

    def measure(split: str) -> _Outcome:
        sampler = ScoreSampler(splits[split].before_refit())
        with closing(GroupedAuc(grouping, split, context)) as grouped:

            def watch(batch: Batch, scored: Sequence[Scored]) -> None:
                grouped.add(batch, scored)
                if split in sampled:
                    sampler.add(batch, scored)

            found = by_label(model.evaluate(splits[split], watch))
            found = [metrics | grouped.result(label) for label, metrics in enumerate(found)]
            return _Outcome(found, sampler.gathered(context))

    return {split: measure(split) for split in _HELD_OUT if split in splits}


def _review(
    job: Job,
    model: Finished | None,
    cuts: Slicing,
    samples: Sequence[ScoreSample],
    others: Sequence[ScoreSample | None],
) -> list[Metrics]:
    """Return each label's slices of the test rows, and with a `model` the fields' importance."""
    rows = SampledRows.read(job.splits["test"], samples, job.context)
    found = job.context.on_rank0(lambda: sliced(job, cuts, rows, samples, others))
    if model:
        found[0]["importance"] = importance(job, model, rows, samples[0])
    return found


def _warnings(result: Result, job: Job, weights: str) -> Iterator[str]:
    """Say where the model with these weights is unfit for use."""
    is_refitted = Weights.load(weights).is_refitted
    for split in filter(job.splits.__contains__, _HELD_OUT):
        rows, advice = job.splits[split], _ADVICE
        if is_refitted and split in rows.splitting.refitted:
            advice = _ADVICE_AFTER_REFIT
        whose = [f"the model of {label}" for label in rows.schema.labels] or ["the model"]
        counts = clicks_of(rows, split, job.config)
        for model, metrics, clicks in zip(whose, by_label(result[split]), counts, strict=True):
            if "auc" in metrics and (faults := list(shortcomings(metrics, clicks))):
                yield f"On the {split} rows, {model} {', and '.join(faults)}. {advice}"
