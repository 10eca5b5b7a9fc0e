"""The arms of a comparison, from what the user asked for."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from prectr.modules.objectives import OBJECTIVES
from prectr.pipeline.config.defaults import blends
from prectr.pipeline.config.registry import find_interaction
from prectr.pipeline.config.schema import AUTO, NO_PRETRAINING, Config, normal_name
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.errors import UserError, quoted

SCRATCH, CONTROL = "scratch", "untrained"
DEFAULT_OBJECTIVES = ("rfd", "mfp", "cl4ctr")
_PLAIN = {"pretrain": NO_PRETRAINING, "finetune": "click"}


class Arm(NamedTuple):
    """One way of training that a comparison tunes and tests."""

    model: str
    label_fraction: float
    objective: str
    overrides: dict[str, Any]

    @property
    def name(self) -> str:
        labels = f" on {self.label_fraction * 100:g}% of the labels" * (self.label_fraction < 1)
        return f"{self.model} {self.objective}{labels}"


def _stages(objective: str) -> dict[str, str]:
    """Return each stage's objective, from a name such as rfd+cl4ctr."""
    stages = dict(_PLAIN)
    for part in map(str.strip, objective.lower().split("+")):
        stage = next((stage for stage, names in OBJECTIVES.items() if part in names), None)
        if stage and stages[stage] == _PLAIN[stage]:
            stages[stage] = part
        elif part not in (SCRATCH, NO_PRETRAINING):
            choices = (n for s, names in OBJECTIVES.items() for n in names if n != _PLAIN[s])
            raise UserError(
                f"--objectives cannot hold {quoted(objective)}. Choose from"
                f" {', '.join(choices)}, or a pair such as rfd+cl4ctr."
            )
    return stages


def _name(stages: Mapping[str, str]) -> str:
    return "+".join(name for stage, name in stages.items() if name != _PLAIN[stage]) or SCRATCH


def _objectives(asked: Sequence[str], overrides: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Return the objectives to compare by name, with training from scratch first.

    Settings that name an objective stand for the flag --objectives.
    """
    in_settings = "+".join(str(overrides.get(f"{stage}.objective", SCRATCH)) for stage in _PLAIN)
    if not asked:
        named = _name(_stages(in_settings.lower().replace(AUTO, SCRATCH)))
        asked = DEFAULT_OBJECTIVES if named == SCRATCH else [named]
    objectives = {_name(stages): stages for stages in map(_stages, [SCRATCH, *asked])}
    if len(objectives) == 1:
        raise UserError("--objectives must name something to compare with training from scratch.")
    return objectives


def _is_blend(config: Config) -> bool:
    return config.pretrains and blends(config)


def make_groups(
    overrides: Mapping[str, Any],
    models: Sequence[str],
    objectives: Sequence[str],
    label_fractions: Sequence[float],
) -> list[list[Arm]]:
    """Group the arms by model and label fraction. Each group starts with training from scratch."""
    config = make_config(overrides)
    models = list(dict.fromkeys(map(normal_name, models))) or [config.model.name]
    keys = {m: {f"model.{key}" for key in find_interaction(m).Config.model_fields} for m in models}
    groups: list[list[Arm]] = []
    for model in models:
        of_others = set().union(*keys.values()) - keys[model]
        for fraction in dict.fromkeys(label_fractions or [config.finetune.label_fraction]):
            groups.append([])
            for name, stages in _objectives(objectives, overrides).items():
                settings = {key: value for key, value in overrides.items() if key not in of_others}
                settings |= {f"{stage}.objective": objective for stage, objective in stages.items()}
                settings |= {"model.name": model, "finetune.label_fraction": fraction}
                if stages["pretrain"] == NO_PRETRAINING:
                    settings.pop("finetune.freeze", None)
                groups[-1].append(Arm(model, fraction, name, settings))
            # A blend gains by its structure too, which a backbone of random weights shows.
            if blended := [arm for arm in groups[-1] if _is_blend(make_config(arm.overrides))]:
                settings = blended[0].overrides | {"pretrain.epochs": 0}
                groups[-1].append(Arm(model, fraction, CONTROL, settings))
    return groups
