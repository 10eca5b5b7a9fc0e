"""The sections of a run's report on its fields' importance, its periods and its slices."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from scipy.special import ndtri

from prectr.pipeline.metrics.paired import CONFIDENCE
from prectr.pipeline.report import review_charts
from prectr.pipeline.report.page import Section, TextTable

Figures = Mapping[str, Any]

_MOST_ROWS_SHOWN = 10
_LONGEST_NAME = 60
_FEWEST_EXPECTED = 5
"""With fewer expected rows of a class, the normal approximation of their count fails."""
_SLICE_HEADINGS = ("Rows", "Positives", "AUC", "Interval", "Predicted", "Observed", "Calibration")


def review_sections(review: Figures, suffix: str = "") -> Iterator[Section]:
    """Yield the sections of one label, whose headings end in the `suffix`."""
    if fields := review.get("importance"):
        yield _importance(fields, suffix)
    if (time := review.get("over_time")) and time["periods"]:
        yield _over_time(time["column"], time["periods"], suffix)
    if any(review.get("slices", {}).values()):
        yield _by_field(review["slices"], suffix)


def _importance(fields: Sequence[Figures], suffix: str) -> Section:
    relied_on = sum(field["logloss_rise"]["low"] > 0 for field in fields)
    summary = (
        f"Shuffling a field among the test rows raises the logloss beyond its noise for {relied_on}"
        f" of {len(fields)}. This shows what the model relies on, and not what another could do"
        " without: fields that tell the same thing share their importance."
    )
    table = [["Field", "Rise in logloss", "Interval", "Drop in AUC", "Interval", "Rows"]] + [
        [
            _cut(field["field"]),
            *_with_interval(field["logloss_rise"]),
            *_with_interval(field["auc_drop"]),
            f"{field['rows']:,}",
        ]
        for field in fields
    ]
    drawn, folded = [review_charts.importance(fields)], [("All fields", table)]
    return Section(f"Importance of the fields{suffix}", summary, [], drawn, [], folded)


def _with_interval(gain: Figures | None) -> list[str]:
    texts = ("{mean:+.4f}", "{low:+.4f} to {high:+.4f}")
    return [text.format(**gain) if gain else "" for text in texts]


def _over_time(column: str, periods: Sequence[Figures], suffix: str) -> Section:
    off = len(_miscalibrated([(column, period) for period in periods]))
    summary = (
        f"The test rows are ordered by {column}. In {off} of {len(periods)} periods, the predicted"
        " rate differs from the observed one by more than chance explains."
    )
    folded = [("All periods", [["Period", *_SLICE_HEADINGS], *map(_row, periods)])]
    drawn = list(review_charts.over_time(periods))
    return Section(f"Over time{suffix}", summary, [], drawn, [], folded)


def _by_field(columns: Mapping[str, Sequence[Figures]], suffix: str) -> Section:
    every = [(column, part) for column, parts in columns.items() for part in parts]
    off = _miscalibrated(every)
    summary = (
        f"In {len(off):,} of {len(every):,} slices, the predicted rate differs from"
        " the observed one by more than chance explains."
    ) + " The clearest come first." * (len(off) > 1)
    worst = [[_cut(column), *_row(part)] for column, part in off[:_MOST_ROWS_SHOWN]]
    table = [["Field", "Value", *_SLICE_HEADINGS], *worst] if worst else []
    folded: list[tuple[str, TextTable]] = [
        (column, [["Value", *_SLICE_HEADINGS], *map(_row, parts)])
        for column, parts in columns.items()
    ]
    return Section(f"AUC and calibration by field{suffix}", summary, table, [], [], folded)


def _miscalibrated(slices: Sequence[tuple[str, Figures]]) -> list[tuple[str, Figures]]:
    """Return the slices that a calibrated model would have none of, with `CONFIDENCE`."""
    limit = ndtri(1 - (1 - CONFIDENCE) / 2 / len(slices))
    off = [
        (column, part)
        for column, part in slices
        if part["rows"] * min(part["predicted"], 1 - part["predicted"]) >= _FEWEST_EXPECTED
        and abs(part["deviations"] or 0) > limit
    ]
    return sorted(off, key=lambda pair: -abs(pair[1]["deviations"]))


def _row(part: Figures) -> list[str]:
    has_auc = part["auc"] is not None
    return [
        _cut(part["slice"]),
        f"{part['rows']:,}",
        f"{part['positives']:,}",
        f"{part['auc']:.4f}" if has_auc else "",
        "{:.3f} to {:.3f}".format(*part["auc_interval"]) if has_auc else "",
        f"{part['predicted']:.4f}",
        f"{part['observed']:.4f}",
        "" if part["calibration"] is None else f"{part['calibration']:.2f}",
    ]


def _cut(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
