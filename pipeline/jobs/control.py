"""What a blend gained over its own model alone, which was trained from scratch."""

from collections.abc import Sequence

from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.jobs.review import Finished
from prectr.pipeline.metrics.paired import auc_gain
from prectr.pipeline.metrics.score_sample import ScoreSample, ScoreSampler
from prectr.pipeline.metrics.scored import Metrics, by_label, joined


def gain_of_reuse(
    model: Finished, test: Dataset, blended: Sequence[ScoreSample], weights: Weights
) -> Metrics:
    """Return each label's figures. The interval is paired, and covers the choice of test rows."""
    sampler, context = ScoreSampler(test), model.trainer.context
    metrics = by_label(model.trainer.evaluate(test, sampler.add))
    figures = []
    for label, (ours, own) in enumerate(zip(blended, sampler.gathered(context), strict=True)):
        gain = auc_gain(ours.logit, own.logit, own.clicked, own.weight)
        figures.append({"scratch_auc": metrics[label].get("auc"), "gain": gain and gain.as_json()})
        if weights.shares:
            figures[-1]["shares"] = weights.shares[label].model_dump()
    return joined(figures, test.schema.labels)
