"""Drawing diagnostics as SVG charts. Each chart takes one or more named runs."""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Runs = Mapping[str, Mapping[str, Any]]
Curves = dict[str, dict[int, Mapping[str, Any]]]
"""Each arm's gain with its interval, by the count of labels."""

STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "prectr",
    "text.parse_math": False,  # A field may be named $x$.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "lines.markersize": 4,
}
_MOST_FIELDS = 50


class Chart(NamedTuple):
    title: str
    caption: str
    svg: str


def as_svg(draw: Callable[[Axes], None], height: float = 3.2, left: float = 0.14) -> str:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        figure = Figure(figsize=(5, height))
        figure.subplots_adjust(left, 0.5 / height, 0.97, 1 - 0.3 / height)
        axes = figure.subplots()
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.99), ncols=5, columnspacing=1)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator")))
        return text.getvalue()


def _curves(runs: Runs, stage: str, names: Mapping[str, str], label: str) -> str:
    """Draw each run in one colour. `names` maps each curve to its suffix in the legend."""

    def draw(axes: Axes) -> None:
        for number, (run, diagnostics) in enumerate(runs.items()):
            for place, (name, suffix) in enumerate(names.items()):
                if points := diagnostics["curves"].get(stage, {}).get(name):
                    style = "-o" if name.startswith("valid") or len(points) == 1 else "-"
                    x, y = zip(*points, strict=True)
                    axes.plot(x, y, style, c=f"C{number + place}", label=f"{run} {suffix}".strip())
        axes.set(xlabel="Epoch", ylabel=label)

    return as_svg(draw)


def _calibration(runs: Runs) -> str:
    def draw(axes: Axes) -> None:
        for run, diagnostics in runs.items():
            x, y = (
                [bin[key] for bin in diagnostics["calibration"]]
                for key in ("predicted", "observed")
            )
            axes.plot(x, y, "-o", label=run or None)
        axes.axline((x[0], x[0]), slope=1, color="grey", linestyle=":")
        axes.set(xlabel="Predicted click rate", ylabel="Observed click rate")

    return as_svg(draw)


def _rarity(runs: Runs) -> str:
    def draw(axes: Axes) -> None:
        for run, diagnostics in runs.items():
            ticks = [
                (f"{bin['from']:,}+" if bin["to"] else "unknown") + f"\n({bin['rows']:,})"
                for bin in diagnostics["rarity"]
            ]
            axes.plot([bin["auc"] for bin in diagnostics["rarity"]], "-o", label=run or None)
        axes.set_xticks(range(len(ticks)), ticks, fontsize=7)
        axes.set(ylabel="Test AUC")

    return as_svg(draw)


def _detection(fields: Sequence[Mapping[str, Any]]) -> str:
    def draw(axes: Axes) -> None:
        for shift, key, label in ((-0.2, "detected", "Detected"), (0.2, "false_alarms", "False")):
            places = [number + shift for number in range(len(fields))]
            axes.barh(places, [field[key] for field in fields], 0.4, label=label)
        axes.set_yticks(range(len(fields)), [shortened(field["field"]) for field in fields])
        axes.set(xlim=(0, 1), ylim=(len(fields) - 0.5, -0.5), xlabel="Share flagged as replaced")

    return as_svg(draw, max(3.2, 0.8 + 0.17 * len(fields)), left=0.28)


def shortened(name: str) -> str:
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if len(name) <= 18 else f"{name[:8]}…{name[-9:]}"


def of_runs(runs: Runs) -> Iterator[Chart]:
    """Yield the charts of the runs' learning curves, calibration, rarity and detection."""
    trained = any("finetune" in diagnostics["curves"] for diagnostics in runs.values())
    if trained:
        curves = _curves(runs, "finetune", {"valid_auc": ""}, "Validation AUC")
        yield Chart("Finetuning: AUC", "On the validation rows. The best epoch is kept.", curves)
    if trained and len(runs) == 1:
        names = {"loss": "training", "valid_logloss": "validation"}
        caption = "The training loss includes any contrastive terms."
        yield Chart("Finetuning: loss", caption, _curves(runs, "finetune", names, "Loss"))
    if any("pretrain" in diagnostics["curves"] for diagnostics in runs.values()):
        names = {"loss": "training", "valid_loss": "validation"} if len(runs) == 1 else {"loss": ""}
        caption = "Each objective has a scale of its own."
        yield Chart("Pretraining", caption, _curves(runs, "pretrain", names, "Loss"))
    yield from _of_samples(runs)
    for run, diagnostics in runs.items():
        if diagnostics["detection"]:
            fields = sorted(diagnostics["detection"], key=lambda field: -field["detected"])
            caption = (
                "Validation values that the model found likelier than chance to be replaced,"
                " rightly and falsely. The gap is wide for a field that follows from its row."
            ) + f" These are the first {_MOST_FIELDS}." * (len(fields) > _MOST_FIELDS)
            title = "Detection by field" + f": {run}" * bool(run)
            yield Chart(title, caption, _detection(fields[:_MOST_FIELDS]))


def of_label(diagnostics: Mapping[str, Any]) -> Iterator[Chart]:
    """Yield the charts of one of a run's several labels."""
    runs = {"": diagnostics}
    if diagnostics["curves"]:
        curves = _curves(runs, "finetune", {"valid_auc": ""}, "Validation AUC")
        caption = "On the validation rows. The first label's best epoch is kept."
        yield Chart("Finetuning: AUC", caption, curves)
    yield from _of_samples(runs)


def _of_samples(runs: Runs) -> Iterator[Chart]:
    first = next(iter(runs.values()))
    if first["calibration"]:
        rows = first["sampled_rows"]
        caption = f"{rows:,} test rows, in tenths by score. The dotted line is ideal."
        yield Chart("Calibration", caption, _calibration(runs))
    if first["rarity"]:
        caption = "Test rows by the training count of their rarest feature, with their number."
        yield Chart("AUC by feature rarity", caption, _rarity(runs))


def of_arms(arms: Sequence[Mapping[str, Any]]) -> Iterator[Chart]:
    """Yield the charts that compare the arms, of which the first is training from scratch."""

    def label(axes: Axes, text: str) -> None:
        axes.set_yticks(range(len(arms)), [arm["objective"] for arm in arms])
        axes.set(ylim=(len(arms) - 0.5, -0.5), xlabel=text)
        axes.locator_params(axis="x", nbins=5)

    def gains(axes: Axes) -> None:
        axes.axvline(0, color="grey", linestyle=":")
        for place, arm in enumerate(arms[1:], 1):
            gain = arm["gain"]
            reach = gain["high"] - gain["mean"]
            axes.errorbar(gain["mean"], place, xerr=reach, fmt="o", capsize=4, color=f"C{place}")
        label(axes, "Test AUC, less that from scratch")

    def seeds(axes: Axes) -> None:
        for place, arm in enumerate(arms):
            aucs, colour = arm["test_auc"], f"C{place}"
            axes.errorbar(aucs["mean"], place, xerr=aucs["std"], fmt="o", capsize=4, color=colour)
            axes.plot(aucs["seeds"], [place + 0.2] * len(aucs["seeds"]), "|", ms=8, color=colour)
        label(axes, "Test AUC")

    height = max(2.4, 0.8 + 0.4 * len(arms))
    caption = "The intervals cover seeds and test rows. All hold together with 95% confidence."
    yield Chart("Gain over training from scratch", caption, as_svg(gains, height, 0.2))
    caption = "The mean and standard deviation over seeds, and below them each seed."
    yield Chart("The arms", caption, as_svg(seeds, height, 0.2))


def draw_gains(axes: Axes, curves: Curves) -> None:
    axes.axhline(0, color="grey", linestyle=":")
    for arm, gains in curves.items():
        labels = sorted(gains)
        low, mean, high = ([gains[n][key] for n in labels] for key in ("low", "mean", "high"))
        (line,) = axes.plot(labels, mean, "-o", label=arm)
        axes.fill_between(labels, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xscale="log", xlabel="Labelled rows", ylabel="Test AUC, less that from scratch")
    # A log scale's own labels are formulas, which these charts show as plain text.
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter("")
    counts = sorted({count for gains in curves.values() for count in gains})
    axes.set_xticks(counts)


def of_label_counts(model: str, curves: Curves) -> Chart:
    caption = "The bands are the intervals, which all hold together with 95% confidence."
    return Chart(model, caption, as_svg(lambda axes: draw_gains(axes, curves), left=0.17))
