"""Public data sets, prepared as in the MAP paper (Lin et al., 2023, section 4.1.1)."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Preset:
    label: str | None = None
    roles: dict[str, str] = field(default_factory=dict)
    min_count: int = 2
    layouts: tuple[tuple[str, ...], ...] = ()
    """The columns of a file that has no header, with and without the label."""


_CRITEO = {f"I{i}": "log" for i in range(1, 14)} | {f"C{i}": "category" for i in range(1, 27)}

_AVAZU_CATEGORIES = [
    *("C1", "banner_pos", "site_id", "site_domain", "site_category"),
    *("app_id", "app_domain", "app_category"),
    *("device_id", "device_ip", "device_model", "device_type", "device_conn_type"),
    *(f"C{i}" for i in range(14, 22)),
]

PRESETS = {
    None: Preset(),
    "criteo": Preset("label", _CRITEO, 10, layouts=(("label", *_CRITEO), tuple(_CRITEO))),
    "avazu": Preset(
        "click",
        {"id": "drop", "hour": "time:%y%m%d%H"} | dict.fromkeys(_AVAZU_CATEGORIES, "category"),
    ),
}
