"""What a report shows of a finished run, as plain values."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from prectr.pipeline.checkpoint.run_dir import SAMPLE, RunDir
from prectr.pipeline.config.stage import FINETUNE, PRETRAIN, Stage
from prectr.pipeline.data.encoding.encoder import load_schema
from prectr.pipeline.metrics.auc import auc, weights_of
from prectr.pipeline.metrics.score_sample import ScoreSample
from prectr.pipeline.observability.metrics_file import logged_lines

CALIBRATION_BINS = 10
_CURVE_POINTS = 500


def calibration(sample: ScoreSample) -> list[dict[str, float]]:
    """Return predicted and observed click rates in bins of equal weight. Ties share a bin."""
    shares, weights = np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS, sample.weight
    if not (len(sample.logit) if weights is None else weights.any()):
        return []
    if weights is None:
        edges = np.quantile(sample.logit, shares)
    else:
        edges = np.quantile(sample.logit, shares, weights=weights, method="inverted_cdf")
    bins, scores = edges.searchsorted(sample.logit), expit(sample.logit.astype(np.float64))
    filled = np.flatnonzero(np.bincount(bins, weights))
    return [
        {
            "predicted": float(np.average(scores[rows], weights=weights_of(rows, weights))),
            "observed": float(np.average(sample.clicked[rows], weights=weights_of(rows, weights))),
            "rows": int(rows.sum()),
        }
        for rows in (bins == number for number in filled)
    ]


def by_rarity(sample: ScoreSample) -> list[dict[str, float]]:
    """Return AUC by the training count of a row's rarest feature: 0, 1 to 3, 4 to 15, and so on."""
    starts = np.array([0, *(4**power for power in range(31))])
    bins, found = starts.searchsorted(sample.rarity, "right") - 1, []
    for number in np.unique(bins):
        clicked, logits = sample.clicked[bins == number], sample.logit[bins == number]
        if (bin_auc := auc(logits, clicked, weights_of(bins == number, sample.weight))) is not None:
            low, high = starts[number].item(), starts[number + 1].item() - 1
            found.append({"from": low, "to": high, "auc": bin_auc, "rows": len(clicked)})
    return found


def _curves(lines: list[dict[str, Any]], suffix: str = "") -> dict[str, list[list[float]]]:
    """Return each curve as [epoch, value] pairs. A long one is thinned to means of stretches.

    The lines hold one label's curves under names with a `suffix`.
    """
    curves, steps_per_epoch = {}, lines[-1]["step"] / lines[-1]["epoch"]
    for name in ("loss", "valid_loss", "valid_logloss", "valid_auc"):
        key = name + suffix
        points = [(line["step"] / steps_per_epoch, line[key]) for line in lines if key in line]
        if points:
            stretches = np.array_split(np.array(points), min(len(points), _CURVE_POINTS))
            curves[name] = [stretch.mean(0).tolist() for stretch in stretches]
    return curves


def _detection(last_line: dict[str, Any], run: RunDir) -> list[dict[str, Any]]:
    found = [re.fullmatch(r"valid_detected/f(\d+)", key) for key in last_line]
    fields = load_schema(run.folder).fields if any(found) else ()
    return [
        {
            "field": fields[int(match[1])].name,
            "detected": last_line[match[0]],
            "false_alarms": last_line.get(f"valid_false_alarms/f{match[1]}", 0.0),
        }
        for match in filter(None, found)
    ]


def stage_lines(run: RunDir, stage: Stage) -> list[dict[str, Any]]:
    return [line for line in logged_lines(run.folder) if line["stage"] == stage.name]


def diagnose(run: RunDir, pretrained: RunDir | None) -> dict[str, Any]:
    """Collect a run's learning curves, calibration, AUC by rarity and detection rates."""
    lines = {
        "pretrain": stage_lines(pretrained or run, PRETRAIN),
        "finetune": stage_lines(run, FINETUNE),
    }
    return {
        "curves": {stage: _curves(logged) for stage, logged in lines.items() if logged},
        **_of_sample(ScoreSample.load(run.path(SAMPLE))),
        "detection": _detection(lines["pretrain"][-1], run) if lines["pretrain"] else [],
    }


def diagnose_labels(run: RunDir, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Collect the validation curves, calibration and AUC by rarity of each of several labels."""
    lines = stage_lines(run, FINETUNE)
    return {
        name: {
            "curves": {"finetune": _curves(lines, f"/{number}")} if lines else {},
            **_of_sample(ScoreSample.load(run.path(SAMPLE), number)),
        }
        for number, name in enumerate(names)
    }


def _of_sample(sample: ScoreSample) -> dict[str, Any]:
    return {
        "sampled_rows": len(sample.number),
        "calibration": calibration(sample),
        "rarity": by_rarity(sample),
    }
