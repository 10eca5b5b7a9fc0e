"""Measuring a finished model, at the end of its run or with `prectr evaluate`."""

import json
import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from prectr.modules.batch import Batch
from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.run_dir import RESULT, SAMPLE, RunDir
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
from prectr.pipeline.data.prepare.preparation import Preparation
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.distributed.group import SINGLE_PROCESS
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.jobs.calibrate import clicks_of
from prectr.pipeline.jobs.inputs import check_labelled, load_prepared, prepared_folder
from prectr.pipeline.jobs.review import Finished, importance, sliced
from prectr.pipeline.jobs.setup import Job
from prectr.pipeline.jobs.side_by_side import Measured, beside, common_splits, log_table, partners
from prectr.pipeline.metrics.calibration import shortcomings
from prectr.pipeline.metrics.gauc import GroupedAuc, find_grouping
from prectr.pipeline.metrics.review.columns import Cuts, cuts_of_a_run, find_cuts
from prectr.pipeline.metrics.review.rows import SampledRows
from prectr.pipeline.metrics.review.stored import Review
from prectr.pipeline.metrics.score_sample import ScoreSample, ScoreSampler, save_samples
from prectr.pipeline.metrics.scored import Metrics, Scored, by_label, joined
from prectr.pipeline.training.side_inputs.fitting import stored
from prectr.pipeline.training.trainer import new_trainer

logger = logging.getLogger(__name__)

_HELD_OUT = ("valid", "test")
_WEIGHTING = ("data.weight", "data.negative_rate")

Result = dict[str, Any]
"""The metrics of each split, as result.json holds them."""


class _Outcome(NamedTuple):
    """This is what one model did on one split, by label."""

    metrics: list[Metrics]
    samples: list[ScoreSample]


def evaluate(
    folder: str,
    files: Sequence[str],
    overrides: Mapping[str, Any],
    context: DistributedContext,
    against: str | None = None,
    allow_skew: bool = False,
) -> Result:
    """Measure a finished run on labelled files, or else on its validation and test rows.

    The run's `data.negative_rate` corrects the scores. The files are whole traffic, unless the
    overrides give their rate. The run `against` is measured on the same rows. Slices, periods and
    importance are given if the overrides ask for them.
    """
    for run in filter(None, (folder, against)):
        RunDir(run).require(FINETUNE)
    with ExitStack() as stack:
        job = stack.enter_context(_opened(folder, files, overrides, context, allow_skew))
        asked, labels = make_config(overrides).metrics, job.splits["test"].schema.labels
        cuts = context.on_rank0(
            lambda: find_cuts(job.splits["test"], asked.slice_by or (), asked.time)
        )
        runs, others = (folder, against or ""), {}
        if against:
            rival = stack.enter_context(
                _opened(against, files, overrides, context, allow_skew, job.config)
            )
            others = _rival_outcomes(job, rival, runs, are_same_rows=bool(files))
        model, result = _load(job), {}
        for split, (metrics, samples) in _measure(
            job, model, _HELD_OUT if against else ["test"]
        ).items():
            bases: list[ScoreSample | None] = [None] * len(samples)
            for label, theirs in others.get(split, {}).items():
                ours, bases[label] = Measured(metrics[label], samples[label]), theirs.sample
                metrics[label] |= context.on_rank0(partial(beside, ours, theirs, runs))
                log_table(" ".join([split, *labels[label : label + 1]]), metrics[label], runs)
            if split == "test" and (any(cuts) or asked.importance_rows):
                found = _review(job, model if asked.importance_rows else None, cuts, samples, bases)
                metrics = [own | more for own, more in zip(metrics, found, strict=True)]
            result[split] = joined(metrics, labels)
        context.on_rank0(lambda: _warn_if_poor(result, job))
        return result


@contextmanager
def _opened(
    folder: str,
    files: Sequence[str],
    overrides: Mapping[str, Any],
    context: DistributedContext,
    allow_skew: bool,
    judge: Config | None = None,
) -> Iterator[Job]:
    """Encode the files for a run. A second run takes the metrics and weights of the `judge`."""
    run = RunDir(folder)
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
        yield job_on(data)
        return
    if labels:
        _check_labels(label_names(asked.data.label, labels.__contains__), labels, folder)
    rate = asked.data.negative_rate if "data.negative_rate" in overrides else None
    weight = (asked if "data.weight" in overrides else judge or asked).data.weight
    settings = asked.data.model_copy(
        update={"split_by": None, "negative_rate": rate, "weight": weight}
    )
    if trained.data.negative_rate and not rate:
        logger.info(
            "The files are taken for whole traffic. If they are down-sampled too, give their"
            " data.negative_rate."
        )
    with tempfile.TemporaryDirectory(prefix="prectr-") as scratch:

        def encode() -> str:
            encoder, columns = Encoder.load(folder, group=SINGLE_PROCESS), config.metrics.columns
            Preparation(
                {"test": files}, settings, True, encoder, for_metrics=columns, allow_skew=allow_skew
            ).write(scratch)
            return scratch

        yield job_on(context.on_rank0(encode, per_host=True))


def _rival_outcomes(
    job: Job, rival: Job, runs: tuple[str, str], are_same_rows: bool
) -> dict[str, dict[int, Measured]]:
    """Measure the second run on the splits that both have, by the numbers of the first's labels."""
    ours, theirs = job.splits["test"], rival.splits["test"]
    if not are_same_rows:
        common = job.context.on_rank0(lambda: common_splits(ours.folder, theirs.folder, runs))
        rival = rival._replace(splits={split: rival.splits[split] for split in common})
    pairs = list(enumerate(partners(ours.schema.labels, theirs.schema.labels)))
    return {
        split: {own: Measured(metrics[n], samples[n]) for own, n in pairs if n is not None}
        for split, (metrics, samples) in _measure(rival, _load(rival), _HELD_OUT).items()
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
        epoch = Weights.load(run.stage_path(FINETUNE)).epoch
        version = 2 if job.splits["test"].schema.labels else 1
        model, labels = _load(job), job.splits["test"].schema.labels
        outcomes = _measure(job, model, sampled=["test"])
        metrics = {split: joined(outcome.metrics, labels) for split, outcome in outcomes.items()}
        measured = {"format_version": version, **metrics, "best_epoch": epoch}
        samples = outcomes["test"].samples
        cuts = context.on_rank0(lambda: cuts_of_a_run(job.splits["test"], job.config))
        review = Review(labels=_review(job, model, cuts, samples, [None] * len(samples)))
        context.on_rank0(lambda: save_samples(samples, run.path(SAMPLE)))
        context.on_rank0(lambda: review.save(run.folder))
        context.on_rank0(lambda: storage.write_json(path, measured))
    result: Result = context.on_rank0(lambda: json.loads(storage.read_text(path)))
    context.on_rank0(lambda: _warn_if_poor(result, job))
    return result


def _load(job: Job) -> Finished:
    """Read the weights back from the run, so that the saved model is the one measured."""
    run, config, splits, context = job
    # A run saves its backbone and its click head, whatever objective trained them.
    saved = resolve(config.flat() | {"finetune.objective": "click"}).config
    folder = run.stage_path(FINETUNE)
    weights = context.on_rank0(lambda: Weights.load(folder))
    verify(folder, weights, context)
    side = context.on_rank0(lambda: stored(folder, weights))
    trainer = new_trainer(saved, FINETUNE, splits["test"], context, side)
    load_weights(trainer.model, folder, weights, splits["test"].schema.fingerprint, context)
    return Finished(trainer, weights.calibrations)


def _measure(job: Job, model: Finished, sampled: Collection[str]) -> dict[str, _Outcome]:
    """Measure each held-out split, and keep a sample of the scores of those that are `sampled`."""
    _, config, splits, context = job
    test = splits["test"]
    grouping = context.on_rank0(lambda: find_grouping(config, test.schema, test.folder))

    def measure(split: str) -> _Outcome:
        sampler = ScoreSampler(splits[split])
        with closing(GroupedAuc(grouping, split, context)) as grouped:

            def watch(batch: Batch, scored: Sequence[Scored]) -> None:
                grouped.add(batch, scored)
                if split in sampled:
                    sampler.add(batch, scored)

            found = by_label(model.trainer.evaluate(splits[split], watch, model.calibrations))
            found = [metrics | grouped.result(label) for label, metrics in enumerate(found)]
            return _Outcome(found, sampler.gathered(context))

    return {split: measure(split) for split in _HELD_OUT if split in splits}


def _review(
    job: Job,
    model: Finished | None,
    cuts: Cuts,
    samples: Sequence[ScoreSample],
    others: Sequence[ScoreSample | None],
) -> list[Metrics]:
    """Return each label's slices of the test rows, and with a `model` the fields' importance."""
    rows = SampledRows.read(job.splits["test"], samples, job.context)
    found = job.context.on_rank0(lambda: sliced(job, cuts, rows, samples, others))
    if model:
        found[0]["importance"] = importance(job, model, rows, samples[0])
    return found


def _warn_if_poor(result: Result, job: Job) -> None:
    for split in filter(job.splits.__contains__, _HELD_OUT):
        rows = job.splits[split]
        whose = [f"the model of {label}" for label in rows.schema.labels] or ["the model"]
        counts = clicks_of(rows, split, job.config)
        for model, metrics, clicks in zip(whose, by_label(result[split]), counts, strict=True):
            if "auc" in metrics and (faults := list(shortcomings(metrics, clicks))):
                logger.warning(
                    f"On the {split} rows, {model} {', and '.join(faults)}. Do not rely on its"
                    " scores. It may need more rows or epochs, or these rows may differ from those"
                    " that it was trained on."
                )
