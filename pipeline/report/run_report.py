"""The report of one run."""

import os
from collections.abc import Mapping
from typing import Any

from prectr.pipeline.checkpoint.run_dir import REPORTS, RESULT_VERSION, RunDir
from prectr.pipeline.config.keys import typed
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.config.stage import PRETRAIN
from prectr.pipeline.io import storage
from prectr.pipeline.metrics.review.stored import Review
from prectr.pipeline.report import charts
from prectr.pipeline.report.diagnostics import diagnose, diagnose_labels
from prectr.pipeline.report.page import Section, TextTable, write_report
from prectr.pipeline.report.review_sections import review_sections

_SPLITS = ("valid", "test")
_METRICS = {
    "auc": "AUC",
    "logloss": "Logloss",
    "normalised_entropy": "Normalised entropy",
    "calibration": "Calibration ratio",
    "grouped_auc": "Grouped AUC",
    "ndcg": "NDCG at k",
    "recall": "Recall at k",
}


def report_run(folder: str, pretrained: str | None) -> None:
    """Write a finished run's report, unless it has one already."""
    run = RunDir(folder)
    if all(storage.exists(run.path(name)) for name in REPORTS):
        return
    config, result = resolve(run.settings).config, run.result
    found = diagnose(run, RunDir(pretrained) if pretrained and not run.finished(PRETRAIN) else None)
    names = list(result["test"].get("labels", ()))
    labels = diagnose_labels(run, names)
    whose = f" for {names[0]}" if names else ""
    summary = (
        f"Epoch {result['best_epoch']} has a test AUC of {result['test']['auc']:.4f}{whose}, and"
        f" predicts {result['test']['calibration']:.2f} clicks for each real one."
        f"{_weighting(config.data)}"
    )
    paid = reuse_sentences(result) or [
        "One run cannot tell whether pretraining pays: prectr compare does."
    ]
    summary = " ".join(
        filter(None, [summary, *paid, result["split"], _refit(result), *result["warnings"]])
    )
    stages = f"pretraining: {config.pretrain.objective}, finetuning: {config.finetune.objective}"
    heading = f"{config.model.name} ({stages})"
    settings = [["Key", "Value"], *([key, typed(value)] for key, value in config.flat().items())]
    drawn = list(charts.of_runs({"": found}))
    sections = [Section(heading, summary, _table(result), drawn, settings)]
    first, *others = (
        Review.load(folder).labels if Review.is_in(folder) else [{}] * (len(names) or 1)
    )
    sections += review_sections(first, whose)
    for name, review in zip(names[1:], others, strict=True):
        sections += [
            _label_section(name, result, labels[name]),
            *review_sections(review, f" for {name}"),
        ]
    for name, review in zip(names, (first, *others), strict=False):
        labels[name] |= review
    figures = {
        "format_version": RESULT_VERSION,
        "result": result,
        "settings": config.flat(),
        **found,
        **first,
    }
    if labels:
        figures["labels"] = labels
    title = f"prectr run {os.path.basename(storage.absolute(folder))}"
    write_report(folder, title, sections, figures)


def reuse_sentences(result: Mapping[str, Any]) -> list[str]:
    """Say for each label what a blend gained over training from scratch."""
    reuse, sentences = result.get("reuse", {}), []
    for name, figures in reuse.get("labels", {"": reuse}).items():
        whose, gain = f" for {name}" * bool(name), figures.get("gain")
        if gain:
            sentences.append(
                f"Reuse changed the test AUC{whose} by {gain['mean']:+.4f} (95% interval"
                f" {gain['low']:+.4f} to {gain['high']:+.4f}) from {figures['scratch_auc']:.4f},"
                f" that of training from scratch. Verdict: {gain['verdict']}."
            )
        elif figures:
            sentences.append(f"The test rows are too few to tell what reuse gained{whose}.")
    return sentences


def _table(result: Mapping[str, Any]) -> TextTable:
    shown = [key for key in _METRICS if None not in (result[s].get(key) for s in _SPLITS)]
    return [["", "Rows", *map(_METRICS.__getitem__, shown)]] + [
        [split.title(), f"{result[split]['rows']:,}", *(f"{result[split][k]:.4f}" for k in shown)]
        for split in _SPLITS
    ]


def _refit(result: Mapping[str, Any]) -> str:
    if not result["refitted"]:
        return ""
    return (
        "All figures are from before the refit. The model that is handed over was then trained"
        f" again, and has learnt the {' and '.join(result['refitted'])} rows too."
    )


def _weighting(data: DataSettings) -> str:
    """Say how the rows are weighted in all metrics and charts, if they are."""
    weighted = f" Rows are weighted by {data.weight}." if data.weight else ""
    if data.negative_rate:
        weighted += f" Figures are for the traffic before {data.negative_rate:g} of its negatives"
        weighted += " were kept."
    return weighted


def _label_section(name: str, result: Mapping[str, Any], diagnostics: Mapping[str, Any]) -> Section:
    of_label = {split: result[split]["labels"][name] for split in _SPLITS}
    summary = (
        f"The test AUC for {name} is {of_label['test']['auc']:.4f}, and the model predicts"
        f" {of_label['test']['calibration']:.2f} positives for each real one."
    )
    drawn = list(charts.of_label(diagnostics))
    return Section(f"Label {name}", summary, _table(of_label), drawn, [])
