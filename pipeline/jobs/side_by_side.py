"""Setting two runs side by side, which `evaluate --against` does on the same rows."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prectr.pipeline.data.dataset import Prepared
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import UserError
from prectr.pipeline.metrics.paired import Gain, auc_gain, logloss_gain
from prectr.pipeline.metrics.score_sample import ScoreSample
from prectr.pipeline.metrics.scored import Metrics
from prectr.pipeline.observability.console import format_table

logger = logging.getLogger(__name__)

_WAY_OUT = "Give raw files that neither was trained on, and both are measured on those."


class Measured(NamedTuple):
    """What one model did on one label of one split."""

    metrics: Metrics
    sample: ScoreSample


def common_splits(folder: str, other: str, runs: tuple[str, str]) -> list[str]:
    """Return the held-out splits that two prepared folders cut from the same files alike."""

    def origin(prepared: Prepared, split: str) -> object:
        request = prepared.request
        if split not in prepared.splits:
            return None
        how = ("data.split_by", "data.split_group", "data.split_seed", "train files", "learnt rows")
        cut = [prepared.splitting.has_moments, *map(request.get, how)]
        # With --by, these decide the order in which the rows are stored.
        order = request.get("data.by") and [
            request[f"data.{n}"] for n in ("by", "order", "split_seed")
        ]
        return prepared.splits[split].rows, request.get(f"{split} files") or cut, order

    first, second = Prepared.load(folder), Prepared.load(other)
    common: list[str] = [
        s for s in ("valid", "test") if s in first.splits and origin(first, s) == origin(second, s)
    ]
    if "test" not in common:
        raise UserError(f"{runs[0]} and {runs[1]} have different test rows. {_WAY_OUT}")
    return common


def partners(labels: Sequence[str], others: Sequence[str]) -> list[int | None]:
    """Return, for each label of a run, the number of the other run's label to set beside it."""
    numbers = {same_name(name): number for number, name in enumerate(others)}
    return [0, *(numbers.get(same_name(name)) for name in labels[1:])]


def beside(ours: Measured, theirs: Measured, runs: tuple[str, str]) -> Metrics:
    """Return the other model's metrics, and the first one's gains over it."""
    (metrics, sample), (others, base) = ours, theirs
    weights = [np.ones(len(s.number)) if s.weight is None else s.weight for s in (sample, base)]
    is_same = np.array_equal(sample.number, base.number) and np.array_equal(
        sample.clicked, base.clicked
    )
    if not (is_same and np.allclose(weights[0], weights[1])):
        raise UserError(
            f"{runs[0]} and {runs[1]} have different rows, labels or weights. Give raw files, and"
            " the columns to judge both by with --label and data.positive."
        )
    found: Metrics = {"against": others}
    if "auc" not in metrics:
        return found
    compared = sample.logit, base.logit, sample.clicked, sample.weight
    auc = auc_gain(*compared)
    estimates = {
        "auc_gain": (auc, metrics["auc"] - others["auc"]),
        "logloss_gain": (auc and logloss_gain(*compared), others["logloss"] - metrics["logloss"]),
    }
    # The gains are those of all rows. The sample tells only the variance that one row adds.
    narrowing = (len(sample.number) / metrics["rows"]) ** 0.5
    for name, (gain, mean) in estimates.items():
        reach = (gain.high - gain.mean) * narrowing if gain else 0
        found[name] = Gain(mean, mean - reach, mean + reach).as_json() if gain else None
    return found


def log_table(heading: str, metrics: Metrics, runs: tuple[str, str]) -> None:
    """Show the metrics of both models, and the gains, as a table."""
    lines = []
    for key, name in (
        ("auc", "AUC"),
        ("logloss", "Logloss"),
        ("calibration", "Calibration"),
        ("grouped_auc", "GAUC"),
        ("ndcg", "NDCG"),
        ("recall", "Recall"),
    ):
        if None not in (pair := (metrics.get(key), metrics["against"].get(key))):
            gain = metrics.get(f"{key}_gain")
            texts = ("{mean:+.4f}", "{low:+.4f} to {high:+.4f}", "{verdict}")
            shown = [text.format(**gain) if gain else "" for text in texts]
            lines.append([name, *(f"{value:.4f}" for value in pair), *shown])
    headings = [heading, *runs, "Gain", "95% interval", "Verdict"]
    logger.info(format_table(headings, lines))
