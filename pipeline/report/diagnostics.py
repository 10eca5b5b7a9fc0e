"""What a report shows of a finished run, as plain values."""

import re
from typing import Any

import numpy as np
from scipy.special import expit

from prectr.pipeline.checkpoint.run_dir import SAMPLE, RunDir
from prectr.pipeline.config.stage import FINETUNE, PRETRAIN, Stage
from prectr.pipeline.data.features.encoder import load_schema
from prectr.pipeline.metrics.auc import auc
from prectr.pipeline.metrics.score_sample import ScoreSample
from prectr.pipeline.observability.metrics_file import logged_lines

CALIBRATION_BINS = 10
_CURVE_POINTS = 500


def calibration(sample: ScoreSample) -> list[dict[str, float]]:
    """Return predicted and observed click rates in equal bins by score. Ties share a bin."""
    edges = np.quantile(sample.logit, np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS)
    bins, scores = edges.searchsorted(sample.logit), expit(sample.logit.astype(np.float64))
    return [
        {
            "predicted": float(scores[in_bin].mean()),
            "observed": float(sample.clicked[in_bin].mean()),
            "rows": int(in_bin.sum()),
        }
        for in_bin in (bins == number for number in np.unique(bins))
    ]


def by_rarity(sample: ScoreSample) -> list[dict[str, float]]:
    """Return AUC by the training count of a row's rarest feature: 0, 1 to 3, 4 to 15, and so on."""
    starts = np.array([0, *(4**power for power in range(31))])
    bins, found = starts.searchsorted(sample.rarity, "right") - 1, []
    for number in np.unique(bins):
        clicked, logits = sample.clicked[bins == number], sample.logit[bins == number]
        if (bin_auc := auc(logits, clicked)) is not None:
            low, high = starts[number].item(), starts[number + 1].item() - 1
            found.append({"from": low, "to": high, "auc": bin_auc, "rows": len(clicked)})
    return found


def _curves(lines: list[dict[str, Any]]) -> dict[str, list[list[float]]]:
    """Return each curve as [epoch, value] pairs. A long one is thinned to means of stretches."""
    curves, steps_per_epoch = {}, lines[-1]["step"] / lines[-1]["epoch"]
    for name in ("loss", "valid_loss", "valid_logloss", "valid_auc"):
        points = [(line["step"] / steps_per_epoch, line[name]) for line in lines if name in line]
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
    sample = ScoreSample.load(run.path(SAMPLE))
    return {
        "curves": {stage: _curves(logged) for stage, logged in lines.items() if logged},
        "sampled_rows": len(sample.number),
        "calibration": calibration(sample),
        "rarity": by_rarity(sample),
        "detection": _detection(lines["pretrain"][-1], run) if lines["pretrain"] else [],
    }
