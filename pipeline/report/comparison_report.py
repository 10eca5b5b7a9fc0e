"""A comparison in words, in tables and as a report."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prectr.pipeline.config.keys import typed
from prectr.pipeline.io import storage
from prectr.pipeline.observability.console import aligned, duration
from prectr.pipeline.report import charts
from prectr.pipeline.report.page import Section, TextTable, write_report

Figures = Mapping[str, Any]


def verdict(arms: Sequence[Figures]) -> str:
    """Say whether pretraining pays, among arms that share a model and their labels.

    The first arm is training from scratch.
    """
    scratch, *others = arms
    others = [
        arm for arm in others if arm.get("settings", {}).get("pretrain.epochs") != 0
    ] or others
    winners = [arm for arm in others if arm["verdict"] == "gain"]
    losers = [arm["objective"] for arm in others if arm["verdict"] == "loss"]
    harm = f" Training from scratch beats {' and '.join(losers)}." if losers else ""
    if winners:
        best = max(winners, key=lambda arm: arm["gain"]["mean"])
        also = [arm["objective"] for arm in winners if arm is not best]
        control = best.get("over_control")
        what = "The blend" if control and control["low"] <= 0 else "It"
        return (
            f"{what} pays: {best['objective']} gains {best['gain']['mean']:.4f} AUC"
            f" ({_interval(best)}) over training from scratch, in"
            f" {best['seconds'] / scratch['seconds']:.1f} times the time."
            + (_over_control(control) if control else "")
            + (f" There is also a gain from {' and '.join(also)}." if also else "")
            + harm
        )
    most = max(arm["gain"]["high"] for arm in others)
    bound = f" One of up to {most:.4f} AUC is not ruled out." * (most > 0)
    return f"There is no detectable gain over training from scratch.{bound}{harm}"


def _over_control(gain: Figures) -> str:
    return (
        " Pretraining itself adds {mean:+.4f} ({low:+.4f} to {high:+.4f}) to a blend with an"
        " untrained backbone."
    ).format(**gain)


def _interval(arm: Figures) -> str:
    return "{low:+.4f} to {high:+.4f}".format(**arm["gain"])


def _heading(group: Figures) -> str:
    return f"{group['model']}, with {group['label_fraction'] * 100:g}% of the labels"


def _table(group: Figures) -> TextTable:
    return [["Arm", "Test AUC", "Spread", "Gain", "Interval", "Time of a run", "Verdict"]] + [
        [
            arm["objective"],
            f"{arm['test_auc']['mean']:.4f}",
            f"{arm['test_auc']['std']:.4f}",
            f"{arm['gain']['mean']:+.4f}" if arm["gain"] else "",
            _interval(arm) if arm["gain"] else "",
            duration(arm["seconds"]),
            arm["verdict"] or "",
        ]
        for arm in group["arms"]
    ]


def _other_labels(group: Figures) -> Iterator[tuple[str, Figures]]:
    """Yield each label but the first, with a group whose arms have that label's figures."""
    for name in list(group["arms"][0].get("labels", ()))[1:]:
        arms = [{**arm, **arm["labels"][name]} for arm in group["arms"]]
        if arms[-1]["gain"]:  # A label with too few rows of a class has none.
            yield name, {"arms": arms}


def as_text(comparison: Figures) -> Iterator[str]:
    for group in comparison["groups"]:
        yield f"\n{_heading(group)}\n"
        yield from aligned(_table(group))
        yield f"\n{group['verdict']}"
        for name, of_label in _other_labels(group):
            yield f"\nLabel {name}\n"
            yield from aligned(_table(of_label))


def _over_label_counts(groups: Sequence[Figures]) -> Iterator[Section]:
    """Yield a section with a chart for each model, if several shares of the labels were tried."""
    models: dict[str, charts.Curves] = {}
    for group in groups:
        for arm in group["arms"][1:]:
            curve = models.setdefault(group["model"], {}).setdefault(arm["objective"], {})
            curve[group["labelled_rows"]] = arm["gain"]
    if len(groups) > len(models):
        drawn = [charts.of_label_counts(*pair) for pair in models.items()]
        summary = "Each arm's gain over training from scratch, against the count of labels."
        yield Section("When pretraining pays", summary, [], drawn, [])


def report_comparison(folder: str, comparison: Figures) -> None:
    """Write a comparison's report, with a section for each model and share of the labels."""
    sections = list(_over_label_counts(comparison["groups"]))
    for group in comparison["groups"]:
        arms = group["arms"]
        keys = dict.fromkeys(key for arm in arms for key in arm["settings"])
        settings = [["Key", *(arm["objective"] for arm in arms)]] + [
            [key, *(typed(arm["settings"].get(key, "")) for arm in arms)] for key in keys
        ]
        runs = {arm["objective"]: arm["first_seed"] for arm in arms}
        summary = (
            f"{group['verdict']} Each arm had {comparison['trials']} trials on validation rows, and"
            f" then {len(comparison['seeds'])} seeds on {comparison['test_rows']:,} test rows."
            " Curves are the first seed's."
        )
        shown = [*charts.of_arms(arms), *charts.of_runs(runs)]
        sections.append(Section(_heading(group), summary, _table(group), shown, settings))
        for name, of_label in _other_labels(group):
            summary = f"{verdict(of_label['arms'])} The arms were tuned for the first label."
            shown, heading = list(charts.of_arms(of_label["arms"])), f"{_heading(group)}: {name}"
            sections.append(Section(heading, summary, _table(of_label), shown, []))
    title = f"Does pretraining pay? {os.path.basename(storage.absolute(folder))}"
    write_report(folder, title, sections, comparison)
