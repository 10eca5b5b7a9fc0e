"""Presets, which prepare public data sets as the MAP and CL4CTR papers did."""

from dataclasses import dataclass, field
from typing import Literal

PresetName = Literal["criteo", "avazu", "frappe", "ml-tag", "ml-1m", "safedriver"]


@dataclass(frozen=True)
class Preset:
    label: str | None = None
    roles: dict[str, str] = field(default_factory=dict)
    min_count: int = 2
    layouts: tuple[tuple[str, ...], ...] = ()
    """A file that has no header has these columns, with or without the label."""
    shares: tuple[int, int, int] = (8, 1, 1)
    """Train, valid and test take these shares of the rows, where the last two have no files."""


def _categories(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "category")


def _he_and_chua(*names: str) -> Preset:
    """Describe a data set that He and Chua published as libFM, with every feature kept.

    Others have published the same rows as CSV.
    """
    return Preset("label", _categories(*names), 1, (("label", *names), names), (7, 2, 1))


_CRITEO = {f"I{i}": "log" for i in range(1, 14)} | {f"C{i}": "category" for i in range(1, 27)}

_AVAZU = {"id": "drop", "hour": "time:%y%m%d%H"} | _categories(
    *("C1", "banner_pos", "site_id", "site_domain", "site_category"),
    *("app_id", "app_domain", "app_category"),
    *("device_id", "device_ip", "device_model", "device_type", "device_conn_type"),
    *(f"C{i}" for i in range(14, 22)),
)

_ML_1M = _categories("user_id", "movie_id", "gender", "age", "occupation", "zip") | {
    "genres": "bag",
    "timestamp": "drop",
    "title": "drop",
}

_SAFEDRIVER = {"id": "drop"} | {
    f"ps_{group}_{number:02}{suffix}": role
    for group, numbers, suffix, role in (
        ("ind", (1, 3, 14, 15), "", "category"),
        ("ind", (2, 4, 5), "_cat", "category"),
        ("ind", (*range(6, 14), 16, 17, 18), "_bin", "category"),
        ("reg", (1, 2, 3), "", "number"),
        ("car", range(1, 12), "_cat", "category"),
        ("car", (11,), "", "category"),
        ("car", range(12, 16), "", "number"),
        ("calc", (1, 2, 3), "", "number"),
        ("calc", range(4, 15), "", "category"),
        ("calc", range(15, 21), "_bin", "category"),
    )
    for number in numbers
}

PRESETS: dict[PresetName | None, Preset] = {
    None: Preset(),
    "criteo": Preset("label", _CRITEO, 10, layouts=(("label", *_CRITEO), tuple(_CRITEO))),
    "avazu": Preset("click", _AVAZU),
    "frappe": _he_and_chua(
        *("user", "item", "daytime", "weekday", "isweekend"),
        *("homework", "cost", "weather", "country", "city"),
    ),
    "ml-tag": _he_and_chua("user_id", "item_id", "tag_id"),
    "ml-1m": Preset("label", _ML_1M),
    "safedriver": Preset("target", _SAFEDRIVER),
}
