"""Measuring a finished model, at the end of its run or with `prectr evaluate`."""

import json
import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from prectr.modules.batch import Batch
from prectr.modules.objective import ObjectiveOutput
from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.run_dir import RESULT, SAMPLE, RunDir
from prectr.pipeline.checkpoint.weights import load_weights
from prectr.pipeline.config.loading import over_earlier_run
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.data.dataset import open_splits
from prectr.pipeline.data.features.encoder import Encoder
from prectr.pipeline.data.prepare.preparation import Preparation
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.io import storage
from prectr.pipeline.jobs.calibrate import clicks_of
from prectr.pipeline.jobs.inputs import Splits, check_labelled, prepared_folder
from prectr.pipeline.jobs.setup import Job
from prectr.pipeline.metrics.calibration import shortcomings
from prectr.pipeline.metrics.gauc import GroupedAuc, grouping_field
from prectr.pipeline.metrics.score_sample import ScoreSampler
from prectr.pipeline.training.trainer import new_trainer

logger = logging.getLogger(__name__)

Result = dict[str, Any]
"""The metrics of each split, as result.json holds them."""


def evaluate(
    folder: str, files: Sequence[str], overrides: Mapping[str, Any], context: DistributedContext
) -> Result:
    """Measure a finished run on labelled files, or else on its validation and test rows."""
    run = RunDir(folder)
    run.require(FINETUNE)
    config = resolve(over_earlier_run(folder, run.settings, overrides)).config
    if not files or prepared_folder({"train": files}):
        data = files[0] if files else run.data
        check_labelled(data)
        return _evaluate(Job(run, config, open_splits(data), context))
    settings = config.data.model_copy(update={"split_by": None})
    with tempfile.TemporaryDirectory(prefix="prectr-") as scratch:

        def encode() -> str:
            Preparation({"test": files}, settings, True, Encoder.load(folder)).write(scratch)
            return scratch

        splits = open_splits(context.on_rank0(encode, per_host=True))
        return _evaluate(Job(run, config, splits, context))


def final_result(job: Job) -> Result:
    """Return a run's result, which is measured and stored the first time."""
    run, context = job.run, job.context
    path = run.path(RESULT)
    if not context.on_rank0(lambda: storage.exists(path)):
        epoch = Weights.load(run.stage_path(FINETUNE)).epoch
        sampler = ScoreSampler(job.splits["test"])
        measured = {"format_version": 1, **_measure(job, sampler), "best_epoch": epoch}
        sampler.save(run.path(SAMPLE), context)
        context.on_rank0(lambda: storage.write_json(path, measured))
    result: Result = context.on_rank0(lambda: json.loads(storage.read_text(path)))
    context.on_rank0(lambda: _warn_if_poor(result, job.splits))
    return result


def _measure(job: Job, sampler: ScoreSampler | None = None) -> Result:
    """Read the weights back from the run, so that the saved model is the one measured."""
    run, config, splits, context = job
    schema = splits["test"].schema
    field = grouping_field(config, schema)
    # A run saves its backbone and its click head, whatever objective trained them.
    saved = resolve(config.flat() | {"finetune.objective": "click"}).config
    folder = run.stage_path(FINETUNE)
    weights = context.on_rank0(lambda: Weights.load(folder))
    trainer = new_trainer(saved, FINETUNE, splits["test"], context)
    load_weights(trainer.model, folder, weights, schema.fingerprint, context)

    def measure(split: str) -> dict[str, float]:
        with closing(GroupedAuc(field, context)) as grouped:

            def watch(batch: Batch, output: ObjectiveOutput) -> None:
                grouped.add(batch, output)
                if sampler and split == "test":
                    sampler.add(batch, output)

            return trainer.evaluate(splits[split], watch, weights.calibration) | grouped.result()

    return {split: measure(split) for split in ("valid", "test") if split in splits}


def _warn_if_poor(result: Result, splits: Splits) -> None:
    for split in filter(splits.__contains__, ("valid", "test")):
        if faults := list(shortcomings(result[split], clicks_of(splits[split], split))):
            logger.warning(
                f"On the {split} rows, the model {', and '.join(faults)}. Do not rely on its"
                " scores. It may need more rows or epochs, or these rows may differ from those that"
                " it was trained on."
            )


def _evaluate(job: Job) -> Result:
    result = _measure(job)
    job.context.on_rank0(lambda: _warn_if_poor(result, job.splits))
    return result
