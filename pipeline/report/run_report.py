"""The report of one run."""

import json
import os

from prectr.pipeline.checkpoint.run_dir import REPORTS, RESULT, RunDir
from prectr.pipeline.config.keys import typed
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.io import storage
from prectr.pipeline.report import charts
from prectr.pipeline.report.diagnostics import diagnose
from prectr.pipeline.report.page import Section, write_report

_METRICS = {
    "auc": "AUC",
    "logloss": "Logloss",
    "normalised_entropy": "Normalised entropy",
    "calibration": "Calibration ratio",
    "grouped_auc": "Grouped AUC",
}


def report_run(folder: str, pretrained: str | None) -> None:
    """Write a finished run's report, unless it has one already."""
    run = RunDir(folder)
    if all(storage.exists(run.path(name)) for name in REPORTS):
        return
    config, result = resolve(run.settings).config, json.loads(storage.read_text(run.path(RESULT)))
    found = diagnose(run, RunDir(pretrained) if pretrained else None)
    shown = [key for key in _METRICS if None not in (result[s].get(key) for s in ("valid", "test"))]
    table = [["", "Rows", *map(_METRICS.__getitem__, shown)]] + [
        [split.title(), f"{result[split]['rows']:,}", *(f"{result[split][k]:.4f}" for k in shown)]
        for split in ("valid", "test")
    ]
    summary = (
        f"Epoch {result['best_epoch']} has a test AUC of {result['test']['auc']:.4f}, and predicts"
        f" {result['test']['calibration']:.2f} clicks for each real one. One run cannot tell"
        " whether pretraining pays: prectr compare does."
    )
    stages = f"pretraining: {config.pretrain.objective}, finetuning: {config.finetune.objective}"
    heading = f"{config.model.name} ({stages})"
    settings = [["Key", "Value"], *([key, typed(value)] for key, value in config.flat().items())]
    write_report(
        folder,
        f"prectr run {os.path.basename(storage.absolute(folder))}",
        [Section(heading, summary, table, list(charts.of_runs({"": found})), settings)],
        {"result": result, "settings": config.flat(), **found},
    )
