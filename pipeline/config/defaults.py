"""Defaults that follow from the model and from the data's size. Validation rows chose them.

Under batch norm the embeddings' scale is free, so shrinking them regularises at no cost. Without
it, shrinking keeps products of embeddings near zero, and the model stays linear.
"""

import math
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

from prectr.modules.layers.mlp import MLP
from prectr.pipeline.config.registry import find_interaction
from prectr.pipeline.config.schema import Config
from prectr.pipeline.config.stage import STAGES, Stage

_UNNORMALISED = {"lr": 0.01, "table_lr": 0.3}
_FEW_STEPS = 160
_BY_MODEL = {"crossnet": {"epochs": 30, "patience": 10}}
_STEPS_PER_EPOCH, _BATCH_SIZES = 200, (256, 4096)
_ALL_EPOCHS_UP_TO = 1_000_000
_PENALISED = {"epochs": 6, "table_lr": 0.3}
_PRIOR, _FEWEST_ROWS = 50, 5000
_GENTLE = {"epochs": 6, "lr": 0.003, "table_decay": 0.0}
_GENTLE_BELOW = 50_000


class DataSize(NamedTuple):
    """In training rows."""

    labelled: int
    unlabelled: int = 0

    @classmethod
    def of(cls, splits: Mapping[str, Sized]) -> "DataSize":
        return cls(len(splits["train"]), len(splits.get("unlabelled", ())))

    def rows(self, config: Config, stage: Stage) -> int:
        if not stage.supervised:
            return self.labelled + self.unlabelled
        return max(1, round(self.labelled * config.finetune.label_fraction))


def _is_normalised(config: Config) -> bool:
    own = find_interaction(config.model.name).Config(**config.model.options)
    return isinstance(own, MLP.Config) and own.batch_norm


def finetune_defaults(config: Config) -> dict[str, Any]:
    """Those that differ from the settings' own, for keys that the user left out."""
    chosen = ({} if _is_normalised(config) else _UNNORMALISED) | _BY_MODEL.get(
        config.model.name, {}
    )
    overrides = config.finetune.model_fields_set
    return {f"finetune.{key}": value for key, value in chosen.items() if key not in overrides}


def for_size(config: Config, size: DataSize, stages: Sequence[Stage] = STAGES) -> dict[str, Any]:
    """The defaults of these stages, over which the user's settings are still to be laid."""
    chosen: dict[str, Any] = {}
    for stage in stages:
        rows = size.rows(config, stage)
        own: dict[str, Any] = {} if config.batch_size else {"batch_size": _batch_size(rows)}
        if stage.supervised:
            own |= _regularised(config, rows)
        if rows > _ALL_EPOCHS_UP_TO:
            usual = own.get("epochs", _usual_epochs(config, stage))
            own["epochs"] = math.ceil(usual * math.sqrt(_ALL_EPOCHS_UP_TO / rows))
        if stage.supervised:
            own |= _patience(config, own)
        chosen |= {f"{stage}.{key}": value for key, value in own.items()}
    return chosen


def _batch_size(rows: int) -> int:
    smallest, largest = _BATCH_SIZES
    return min(max(1 << round(math.log2(max(1, rows / _STEPS_PER_EPOCH))), smallest), largest)


def _usual_epochs(config: Config, stage: Stage) -> int:
    by_model = _BY_MODEL.get(config.model.name, {}) if stage.supervised else {}
    return by_model.get("epochs", Config().stage(stage).epochs)


def _regularised(config: Config, rows: int) -> dict[str, Any]:
    """An L2 penalty and the rates that suit it, unless the user regularises another way.

    The penalty wipes what pretraining taught rare features, and few labels cannot make up for it.
    """
    own, pretrained = config.finetune, config.pretrains
    if config.tables.optimizer != "rowwise_adagrad" or not _is_normalised(config):
        return {}
    if not own.table_l2:
        if pretrained and rows < _GENTLE_BELOW:
            return _GENTLE
        if own.table_decay is not None or "table_l2" in own.model_fields_set:
            return {}
    penalty = float(f"{_PRIOR / max(rows, _FEWEST_ROWS):.2g}")
    return _PENALISED | {"table_l2": penalty} | ({"lr": 0.01} if pretrained else {})


def _patience(config: Config, chosen: Mapping[str, Any]) -> dict[str, int]:
    """Under a penalty, validation AUC wanders until the cosine has lowered the rate."""
    overrides = config.finetune.model_dump(exclude_unset=True)
    own = config.finetune.model_copy(update={**chosen, **overrides})
    waits = own.table_l2 and own.schedule == "cosine"
    return {"patience": max(1, own.epochs)} if waits else {}


def table_decay(config: Config, stage: Stage, share: float, steps_per_pass: int) -> float:
    """For one step of a stage that trains on this share of the vocabulary's rows."""
    settings = config.stage(stage)
    if settings.table_decay is not None or settings.table_l2:
        return (settings.table_decay or 0.0) / steps_per_pass
    # Few labelled rows, or few steps, cannot restore what decay wears away of pretraining.
    return (2.0 if _is_normalised(config) else 0.3) * share / max(steps_per_pass, _FEW_STEPS)
