"""Reviewing a finished model on its test rows: by slice, over time and by permutation."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prectr.modules.batch import Batch
from prectr.pipeline.checkpoint.manifests import Calibration
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.sources import own_fields
from prectr.pipeline.jobs.setup import Job
from prectr.pipeline.metrics.review.columns import Slicing, by_column, over_time
from prectr.pipeline.metrics.review.figures import Figures, of_slices
from prectr.pipeline.metrics.review.importance import budget_of, importances
from prectr.pipeline.metrics.review.permuted import Twin
from prectr.pipeline.metrics.review.rows import SampledRows
from prectr.pipeline.metrics.score_sample import ScoreSample
from prectr.pipeline.metrics.scored import Metrics, Scored
from prectr.pipeline.training.blending.sources import Blend, Sources
from prectr.pipeline.training.trainer import Trainer

_COST_OF_A_ROW_ALONE = 8
"""A row that shares no window of events costs about as much to score as so many that do."""


class Finished(NamedTuple):
    """A run's saved model, loaded on all ranks."""

    trainer: Trainer
    calibrations: Sequence[Calibration | None]
    blended: tuple[Sources, Blend] | None = None

    def evaluate(self, rows: Dataset, watch: Callable[[Batch, Sequence[Scored]], None]) -> Metrics:
        blended = None
        if self.blended:
            sources, blend = self.blended
            blended = blend.scale, sources.probed(rows, blend.probes) + blend.bias
        return self.trainer.evaluate(rows, watch, self.calibrations, blended)

    def logits(self, rows: Dataset) -> NDArray[np.float32]:
        """Return the first label's logits on every rank. Each row must have that label."""
        trainer, parts = self.trainer, []

        def keep(batch: Batch, scored: Sequence[Scored]) -> None:
            assert batch.numbers is not None
            parts.append((batch.numbers.cpu().numpy()[scored[0].rows], scored[0].logits))

        self.evaluate(rows, keep)
        found = np.empty(len(rows), np.float32)
        for of_rank in trainer.context.all_gather(parts):
            for numbers, logits in of_rank:
                found[numbers] = logits
        return found


def importance(job: Job, model: Finished, rows: SampledRows, first: ScoreSample) -> list[Figures]:
    """Return the importance of each field for the first label. Every rank must call this."""
    finetune, each = job.config.finetune, job.config.metrics.importance_rows
    if each == 0:
        return []
    trained = len(job.splits.get("train", ())) * finetune.label_fraction * finetune.epochs
    if job.splits["test"].schema.events:
        trained /= _COST_OF_A_ROW_ALONE
    budget = budget_of(round(trained))
    test, twins = job.splits["test"], {}
    for number, schema in model.blended[0].schemas.items() if model.blended else ():
        its = test.of_source(number, schema)
        stored = SampledRows.of(its, rows.numbers, job.context).stored
        twins[number] = Twin(its, stored, own_fields(job.run.folder, number))
    return importances(test, rows, first, model.logits, budget, each, twins)


def sliced(
    job: Job,
    cuts: Slicing,
    rows: SampledRows,
    samples: Sequence[ScoreSample],
    others: Sequence[ScoreSample | None],
) -> list[Figures]:
    """Return each label's `slices` and `over_time`, beside another model's sample if it has one."""
    columns = by_column(job.splits["test"], rows, cuts)
    periods = over_time(job.splits["test"], rows, cuts.time, job.config) if cuts.time else []
    found: list[Figures] = []
    for pair in zip(samples, others, strict=True):
        found.append({})
        if columns:
            found[-1]["slices"] = {name: of_slices(s, rows, *pair) for name, s in columns.items()}
        if periods:
            found[-1]["over_time"] = {
                "column": cuts.time,
                "periods": of_slices(periods, rows, *pair),
            }
    return found
