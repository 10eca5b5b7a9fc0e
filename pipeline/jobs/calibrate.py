"""The last step of finetuning, which checks the kept epoch's scores against the click rate."""

import logging

import numpy as np
from scipy.special import expit

from prectr.pipeline.checkpoint.manifests import Calibration, Weights
from prectr.pipeline.checkpoint.weights import load_weights
from prectr.pipeline.data.dataset import Dataset, Prepared
from prectr.pipeline.metrics.calibration import Clicks, fit_calibration, target_rate
from prectr.pipeline.metrics.score_sample import ScoreSampler
from prectr.pipeline.training.trainer import Trainer

logger = logging.getLogger(__name__)

_TRAINING_SAMPLE_ROWS = 1 << 20


def calibrated(
    trainer: Trainer, train: Dataset, valid: Dataset, folder: str, kept: Weights
) -> Weights:
    """Return the kept weights with a calibration, if they need one. This ends the trainer's use."""
    context, sampler = trainer.context, ScoreSampler(valid)
    trainer.optimizer.fold_scale()
    load_weights(trainer.model, folder, kept, valid.schema.fingerprint, context)
    trainer.evaluate(valid, sampler.add)
    sample = sampler.gathered(context)

    def fit() -> Calibration | None:
        # Training rows are stored shuffled, so their first ones are a random sample.
        labels = np.concatenate(list(train.share(_TRAINING_SAMPLE_ROWS / len(train)).labels()))
        rate = target_rate(Clicks(int(labels.sum()), len(labels)), clicks_of(valid, "valid"))
        logits = sample.logit.astype(np.float64)
        if line := fit_calibration(logits, sample.clicked, rate):
            logger.info(
                f"finetune: calibrated on validation rows, where the mean score was"
                f" {expit(logits).mean():.3g} for a click rate of {rate:.3g}: logits are now"
                f" {line.slope:.3g} x logit {line.intercept:+.3g}"
            )
        return line

    return kept.model_copy(update={"calibration": context.on_rank0(fit)})


def clicks_of(rows: Dataset, split: str) -> Clicks:
    """Look up the clicks of a whole split, which its prepared folder has counted."""
    counted = Prepared.load(rows.folder).splits[split]
    return Clicks(counted.positives, counted.rows)
