"""The last step of finetuning, which checks the kept epoch's scores against the click rate."""

import logging
import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit

from prectr.pipeline.checkpoint.manifests import Calibration, Weights
from prectr.pipeline.checkpoint.weights import load_weights
from prectr.pipeline.config.registry import find_head
from prectr.pipeline.config.schema import Config
from prectr.pipeline.data.dataset import Dataset, Prepared
from prectr.pipeline.metrics.auc import weights_of
from prectr.pipeline.metrics.calibration import (
    RATE_TOLERANCE,
    Clicks,
    can_calibrate,
    class_sums,
    fit_calibration,
    needed_shift,
    target_rate,
)
from prectr.pipeline.metrics.score_sample import ScoreSample, ScoreSampler
from prectr.pipeline.training.trainer import Trainer

logger = logging.getLogger(__name__)

_TRAINING_SAMPLE_ROWS = 1 << 20
_DOWN_SAMPLED_TOLERANCE = 0.02
"""Down-sampled rows hold many clicks for their number, and so tell the rate more closely."""


def kept_scores(trainer: Trainer, valid: Dataset, folder: str, kept: Weights) -> list[ScoreSample]:
    """Return each label's validation scores under the kept weights. This ends the training."""
    context, sampler = trainer.context, ScoreSampler(valid)
    trainer.optimizer.fold_scale()
    load_weights(trainer.model, folder, kept, valid.schema.fingerprint, context)
    trainer.evaluate(valid, sampler.add)
    return sampler.gathered(context)


def calibrated(
    config: Config, train: Dataset, valid: Dataset, kept: Weights, scores: list[ScoreSample]
) -> Weights:
    """Return the kept weights with a calibration, if their validation scores need one.

    Where the rows are too few to tell, an update keeps the line that the weights came with.
    """
    # Training rows are stored shuffled, so their first ones are a random sample.
    in_train = _counted(train.share(_TRAINING_SAMPLE_ROWS / len(train)), config)
    pairs = zip(in_train, clicks_of(valid, "valid", config), strict=True)
    rates = [target_rate(*pair, valid.splitting.is_random) for pair in pairs]
    names = [f" {label}" for label in valid.schema.labels] or [""]
    lines = list(map(_fit, scores, rates, names, _negative_rates(config, len(names))))
    for label, (sample, line) in enumerate(zip(scores, kept.calibrations, strict=False)):
        if not can_calibrate(sample.clicked, sample.weight):
            lines[label] = line
    return kept.with_calibrations(lines)


def recentred(
    config: Config,
    measured: Weights,
    scores: list[ScoreSample],
    is_newest: NDArray[np.bool_],
    is_random_split: bool,
) -> list[Calibration | None]:
    """Return a refit's lines: the measured model's, shifted where they miss the click rate.

    The scores are of training rows, which cannot tell a slope. Where the click rate has drifted,
    only the newest rows count.
    """

    def line_of(
        sample: ScoreSample, line: Calibration | None, negative_rate: float | None
    ) -> Calibration | None:
        newest = sample.take(np.flatnonzero(is_newest[sample.number]))
        whole, latest = (
            Clicks.effective(class_sums(s.clicked, s.weight)) for s in (sample, newest)
        )
        if latest.rows and target_rate(whole, latest, is_random_split) == latest.rate:
            sample = newest
        slope, intercept = (line.slope, line.intercept) if line else (1.0, 0.0)
        correction = math.log(negative_rate or 1)
        logits = slope * (sample.logit.astype(np.float64) - correction) + intercept + correction
        shift = needed_shift(logits, sample.clicked, sample.weight, _tolerance(negative_rate))
        return Calibration(slope=slope, intercept=intercept + shift) if shift else line

    lines = [*measured.calibrations, *[None] * len(scores)]
    return list(map(line_of, scores, lines, _negative_rates(config, len(scores))))


def _negative_rates(config: Config, labels: int) -> list[float | None]:
    return [config.data.negative_rate, *[None] * (labels - 1)]


def _tolerance(negative_rate: float | None) -> float:
    return _DOWN_SAMPLED_TOLERANCE if negative_rate else RATE_TOLERANCE


def _fit(
    sample: ScoreSample, rate: float, name: str, negative_rate: float | None
) -> Calibration | None:
    """Fit one label's line, which acts before the correction for any `negative_rate`.

    It is judged after the correction, on the traffic's weights. A mean score that is right for the
    down-sampled rows can still be wrong for the traffic.
    """
    logits = sample.logit.astype(np.float64)
    tolerance = _tolerance(negative_rate)
    if not (line := fit_calibration(logits, sample.clicked, rate, sample.weight, tolerance)):
        return None
    mean = np.average(expit(logits), weights=sample.weight)
    logger.info(
        f"finetune: calibrated{name} on validation rows, where the mean score was"
        f" {mean:.3g} for a click rate of {rate:.3g}: logits are now"
        f" {line.slope:.3g} x logit {line.intercept:+.3g}"
    )
    intercept = line.intercept + (line.slope - 1) * math.log(negative_rate or 1)
    return Calibration(slope=line.slope, intercept=intercept)


def carried_over(old: Weights, kept: Weights, shift: float) -> Weights:
    """Return weights that took no step with the calibration that keeps the old run's scores.

    Another negative rate has moved the first label's logits by `shift`, and its correction back.
    """
    first, *others = old.calibrations
    if first:
        intercept = first.intercept + (1 - first.slope) * shift
        first = Calibration(slope=first.slope, intercept=intercept)
    return kept.with_calibrations([first, *others])


def clicks_of(rows: Dataset, split: str, config: Config) -> list[Clicks]:
    """Return each label's clicks in a whole split. Its folder has counted those of plain rows."""
    if rows.schema.labels or not rows.weighting.is_uniform:
        return _counted(rows, config)
    counted = Prepared.load(rows.folder).splits[split]
    return [Clicks(counted.positives, counted.rows)]


def _counted(rows: Dataset, config: Config) -> list[Clicks]:
    """Count each label's clicks by the traffic's weights."""
    sums = np.zeros((len(rows.schema.labels) or 1, 2, 2))
    for stored, _, weights in rows.targets():
        labels = find_head(config).completed(torch.from_numpy(stored)).numpy()
        for number, values in enumerate(labels.T):
            sums[number] += class_sums(values[values >= 0] > 0, weights_of(values >= 0, weights))
    return list(map(Clicks.effective, sums))
