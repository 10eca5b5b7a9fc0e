"""Which settings a search varies, and over which values. Reading them needs no torch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from prectr.pipeline.errors import UserError, quoted

PREFIX = "search."
MAX_TRIALS = 1000


class Range(NamedTuple):
    """A range to draw from. It holds whole numbers only, if both its ends are whole."""

    low: float
    high: float

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0 and self.high >= 10 * self.low


Space = dict[str, Range | list[Any]]

_WEIGHTS = [1, 0.1, 0.01, 0.001, 0.0001, 0]
_PRETRAINED = {"pretrain.objective": "rfd"}
_CL4CTR = {"pretrain.objective": "none", "finetune.objective": "cl4ctr"}
GRIDS: dict[str, tuple[Space, dict[str, str]]] = {
    "corruption": ({"pretrain.corrupt_ratio": [0.1, 0.2, 0.3, 0.4, 0.5]}, _PRETRAINED),
    "noise": ({"pretrain.noise_samples": [10, 25, 50, 75, 100]}, {"pretrain.objective": "mfp"}),
    "epochs": ({"pretrain.epochs": [10, 20, 30, 40, 50, 60]}, _PRETRAINED),
    "replacement": (
        {
            "pretrain.replacement": [
                f"{scope}_{draw}"
                for scope in ("field", "global")
                for draw in ("frequency", "uniform")
            ]
        },
        _PRETRAINED,
    ),
    "freezing": (
        {"finetune.freeze": ["none", "embeddings", "interaction", "both"]},
        _PRETRAINED | {"finetune.reuse": "weights"},
    ),
    "weights": ({"finetune.alpha": _WEIGHTS, "finetune.beta": _WEIGHTS}, _CL4CTR),
    "mask": (
        {
            "finetune.mask": ["random", "feature", "dimension"],
            "finetune.mask_ratio": [0.1, 0.3, 0.5, 0.7, 0.9],
        },
        _CL4CTR,
    ),
    "encoder": ({"finetune.encoder": ["transformer", "crossnet2", "dnn"]}, _CL4CTR),
    "width": ({"model.embedding_dim": [16, 32, 48, 64]}, {}),
}
"""The grids are the papers' studies, each with the settings that it takes by default."""


def _number(text: str) -> float:
    return int(text) if text.strip().isdecimal() else float(text)


def _values(key: str, value: Any) -> Range | list[Any]:
    """Parse a range LOW..HIGH, or choices: a TOML array, a,b,c, or for lists a,b/c,d."""
    if isinstance(value, str) and ".." in value:
        try:
            bounds = Range(*map(_number, value.split("..", 1)))
            if -math.inf < bounds.low < bounds.high < math.inf:
                return bounds
        except ValueError:
            pass
        raise UserError(f"{key} cannot be {quoted(value)}. A range is LOW..HIGH, as 0.001..0.01.")
    if isinstance(value, str):
        return [
            choice.strip() for choice in value.split("/" if "/" in value else ",") if choice.strip()
        ]
    return value if isinstance(value, list) else [value]


def split_search(
    overrides: Mapping[str, Any], grid: str | None = None
) -> tuple[dict[str, Any], Space]:
    """Split what the user set into the fixed settings and the space to search."""
    fixed = {key: value for key, value in overrides.items() if not key.startswith(PREFIX)}
    space: Space = {}
    if grid is not None:
        if grid.lower() not in GRIDS:
            raise UserError(f"--grid cannot be {quoted(grid)}. Choose from {', '.join(GRIDS)}.")
        grid_space, implied = GRIDS[grid.lower()]
        fixed, space = implied | fixed, dict(grid_space)
    for key, value in overrides.items():
        if key.startswith(PREFIX):
            space[key.removeprefix(PREFIX)] = _values(key, value)
    for key, values in space.items():
        if key.startswith(("data.", "metrics.")) or key in ("seed", "finetune.label_fraction"):
            raise UserError(f"{key} cannot be searched: all trials have the same rows and seed.")
        if not values:
            raise UserError(f"{PREFIX}{key} has no values.")
    return fixed, space


def combinations(space: Space) -> float:
    return math.prod(
        math.inf if isinstance(values, Range) else len(values) for values in space.values()
    )


def check_trials(trials: float) -> int:
    if trials > MAX_TRIALS:
        raise UserError(f"A search may have {MAX_TRIALS:,} trials at most. Lower --trials.")
    return int(trials)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def default_space(resolved: Mapping[str, Any], fixed: Sequence[str], pretraining: bool) -> Space:
    """Return a space of the settings that matter most, without those that the user has fixed."""
    rate = resolved["finetune.lr"]
    space: Space = {
        "finetune.lr": Range(_rounded(0.3 * rate), max(0.01, _rounded(3 * rate))),
        "finetune.dropout": [0, 0.1, 0.2, 0.3, 0.4],
        "finetune.epochs": [
            math.ceil(resolved["finetune.epochs"] * factor) for factor in (0.3, 1, 2)
        ],
        "finetune.alpha": Range(1e-3, 1.0),
        "finetune.beta": Range(1e-4, 0.1),
    }
    if resolved["tables.optimizer"] == "adamw":
        space["finetune.weight_decay"] = Range(1e-3, 1.0)
    elif penalty := resolved["finetune.table_l2"]:
        space["finetune.table_l2"] = Range(_rounded(penalty / 5), _rounded(penalty * 5))
    else:
        space["finetune.table_decay"] = Range(0.1, 10.0)
    if resolved["tables.optimizer"] == "rowwise_adagrad":
        space["finetune.table_lr"] = (
            Range(0.1, 1.0) if resolved["finetune.table_l2"] else Range(0.01, 0.5)
        )
    if pretraining:
        space["pretrain.corrupt_ratio"] = [0.1, 0.2, 0.3, 0.5]
    unset = ("finetune.dropout", "finetune.table_decay")
    fixed = [*fixed, *["finetune.dropout"] * ("model.dropout" in fixed)]
    return {k: v for k, v in space.items() if k not in fixed and (k in resolved or k in unset)}
