"""Settings -> modules."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from prectr.modules.backbone import Backbone
from prectr.modules.interaction import Interaction
from prectr.modules.interactions import INTERACTIONS
from prectr.modules.objective import Model, Objective
from prectr.modules.objectives import OBJECTIVES
from prectr.modules.sampling import derive_seed
from prectr.modules.schema import Schema
from prectr.pipeline.config import Config, make_config, unknown_setting, validate
from prectr.pipeline.errors import UserError, quoted

T = TypeVar("T")
NO_PRETRAINING = "none"


def _choose(key: str, name: str, table: Mapping[str, T], *also: str) -> T:
    if name not in table:
        choices = ", ".join([*table, *also])
        raise UserError(f"Setting {key} cannot be {quoted(name)}. Choose from {choices}.")
    return table[name]


def resolve(config: Config) -> Config:
    """Check the keys that belong to the chosen model and objectives, and fill in their defaults.

    A key of another objective of the same stage is left out, so that one file serves them all.
    """
    resolved = config.flat()
    interaction = _choose("model.name", config.model.name, INTERACTIONS)
    own = validate(interaction.Config, config.model.options, "model.")
    resolved |= {f"model.{key}": value for key, value in own.model_dump(mode="json").items()}
    for stage, objectives in OBJECTIVES.items():
        settings = config.stage(stage)
        known = {key for kind in objectives.values() for key in kind.Config.model_fields}
        for key in settings.options:
            if key not in known:
                raise unknown_setting(f"{stage}.{key}", (f"{stage}.{name}" for name in known))
            del resolved[f"{stage}.{key}"]
        also = [NO_PRETRAINING] if stage == "pretrain" else []
        if settings.objective not in also:
            kind = _choose(f"{stage}.objective", settings.objective, objectives, *also).Config
            options = {k: v for k, v in settings.options.items() if k in kind.model_fields}
            values = validate(kind, options, f"{stage}.").model_dump(mode="json")
            resolved |= {f"{stage}.{key}": value for key, value in values.items()}
    return make_config(resolved)


def _construct(kind: type[Interaction | Objective], options: dict[str, Any], *shape: Any) -> Any:
    constructor: Callable[..., Any] = kind
    return constructor(kind.Config(**options), *shape)


def build_interaction(config: Config, schema: Schema) -> Interaction:
    model = config.model
    kind = INTERACTIONS[model.name]
    built: Interaction = _construct(kind, model.options, len(schema.fields), model.embedding_dim)
    return built


def build_model(config: Config, stage: str, schema: Schema) -> Model:
    """A stage's model from resolved settings. Its tables are declared, but hold nothing yet."""
    torch.manual_seed(derive_seed(config.seed, stage, "dense"))
    settings, interaction = config.stage(stage), build_interaction(config, schema)
    objective = _construct(
        OBJECTIVES[stage][settings.objective], settings.options, schema, interaction.output_dim
    )
    return Model(Backbone(schema, config.model.embedding_dim, interaction), objective)
