"""Several comparisons as one Markdown table, and one plot of their gains."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.report.charts import STYLE

Groups = Mapping[str, Sequence[Mapping[str, Any]]]
"""Map each title to its arms, of which the first is training from scratch."""


def read(studies: Sequence[str]) -> Groups:
    groups = {}
    for study in studies:
        title, _, folder = study.rpartition("=")
        found = json.loads(storage.read_text(storage.join(folder, "report.json")))["groups"]
        for group in found:
            suffix = f", {group['model']}, {group['label_fraction']:.0%}" * (len(found) > 1)
            groups[(title or folder) + suffix] = group["arms"]
    return groups


def table(groups: Groups) -> Iterator[str]:
    yield "| Data | Arm | Test AUC | Gain | Interval | Verdict |"
    yield "|---|---|---|---|---|---|"
    for title, arms in groups.items():
        for arm in arms:
            auc, gain = "{mean:.4f} ({std:.4f})".format(**arm["test_auc"]), arm["gain"]
            gained = "{mean:+.4f} | {low:+.4f} to {high:+.4f}".format(**gain) if gain else " | "
            name = f"{'' if gain else title} | `{arm['objective']}`"
            yield f"| {name} | {auc} | {gained} | {arm['verdict'] or ''} |"


def plot(groups: Groups, path: str) -> None:
    """Plot each group on a separate axis, since their intervals differ a hundredfold in width."""
    names = list(dict.fromkeys(arm["objective"] for arms in groups.values() for arm in arms[1:]))
    columns = min(3, len(groups))
    rows = -(-len(groups) // columns)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(3 * columns, 1.35 * rows + 0.3), layout="constrained")
        for number, (title, arms) in enumerate(groups.items(), 1):
            axes = figure.add_subplot(rows, columns, number)
            axes.axvline(0, color="grey", linestyle=":")
            for place, arm in enumerate(arms[1:]):
                gain, colour = arm["gain"], f"C{names.index(arm['objective'])}"
                reach = gain["high"] - gain["mean"]
                axes.errorbar(gain["mean"], place, xerr=reach, fmt="o", capsize=3, color=colour)
            axes.set_yticks(range(len(arms) - 1), [arm["objective"] for arm in arms[1:]])
            axes.set(ylim=(len(arms) - 1.5, -0.5), title=title)
            axes.locator_params(axis="x", nbins=4)
        figure.supxlabel("Test AUC, less that from scratch, with its 95% interval", fontsize=10)
        figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", metavar="TITLE=STUDY_FOLDER")
    parser.add_argument("--plot", metavar="PNG")
    arguments = parser.parse_args()
    try:
        groups = read(arguments.studies)
    except UserError as error:
        parser.exit(2, f"prectr: {error}\n")
    print("\n".join(table(groups)))
    if arguments.plot:
        plot(groups, arguments.plot)


if __name__ == "__main__":
    main()
