"""Settings -> modules."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from prectr.modules.ensemble import Ensemble
from prectr.modules.errors import Unsuitable
from prectr.modules.interaction import Interaction
from prectr.modules.interactions import INTERACTIONS
from prectr.modules.objective import Model, Objective, Sizes
from prectr.modules.objectives import OBJECTIVES
from prectr.modules.sampling import derive_seed
from prectr.modules.schema import Schema
from prectr.pipeline.config.defaults import Size, finetune_defaults, for_size
from prectr.pipeline.config.registry import choose, find_interaction
from prectr.pipeline.config.schema import (
    MAX_WIDTH,
    NO_PRETRAINING,
    Config,
    make_config,
    unknown_setting,
    validate,
)
from prectr.pipeline.errors import UserError


def resolve(config: Config) -> Config:
    """Check the keys that belong to the chosen model and objectives, and fill in their defaults.

    A key of another objective of the same stage is left out, so that one file serves them all.
    """
    resolved = config.flat()
    interaction = find_interaction(config.model.name)
    _check_ownership(config, interaction)
    own = validate(interaction.Config, config.model.options, "model.")
    resolved |= {f"model.{key}": value for key, value in own.model_dump(mode="json").items()}
    resolved["model.embedding_dim"] = interaction.fixed_width or config.model.embedding_dim
    if (width := resolved["model.embedding_dim"] * config.model.members) > MAX_WIDTH:
        raise UserError(
            f"model.embedding_dim times model.members is {width:,}, and a table may be"
            f" {MAX_WIDTH:,} wide."
        )
    resolved |= finetune_defaults(config)
    mixes_fields = False
    for stage, objectives in OBJECTIVES.items():
        settings = config.stage(stage)
        known = {key for kind in objectives.values() for key in kind.Config.model_fields}
        for key in settings.options:
            if key not in known:
                names = (*known, *type(settings).model_fields)
                raise unknown_setting(f"{stage}.{key}", (f"{stage}.{name}" for name in names))
            del resolved[f"{stage}.{key}"]
        also = [NO_PRETRAINING] if stage == "pretrain" else []
        if settings.objective not in also:
            kind = choose(f"{stage}.objective", settings.objective, objectives, *also).Config
            options = {k: v for k, v in settings.options.items() if k in kind.model_fields}
            chosen = validate(kind, options, f"{stage}.")
            mixes_fields |= chosen.mixes_fields
            resolved |= {f"{stage}.{k}": v for k, v in chosen.model_dump(mode="json").items()}
    if not resolved.setdefault("tables.shared", mixes_fields) and mixes_fields:
        raise UserError(
            "A global pretrain.replacement gives a field the features of others, so all must lie"
            " in one table. Leave out tables.shared=false."
        )
    _check_freezing(config)
    for stage in OBJECTIVES:
        if config.stage(stage).table_l2 and config.tables.optimizer != "rowwise_adagrad":
            raise UserError(
                f"{stage}.table_l2 needs row-wise Adagrad, and tables.optimizer is"
                f" {config.tables.optimizer}. Leave out one of the two."
            )
    if config.tables.host_cache and config.tables.optimizer == "adamw":
        raise UserError(
            "tables.optimizer=adamw steps whole tables, which tables.host_cache keeps off the GPU."
            " Use fused_adam."
        )
    return make_config(resolved)


def sized(overrides: Mapping[str, Any], size: Size) -> Config:
    """The settings that a new run on data of this size would have."""
    return resolve(make_config({**for_size(make_config(overrides), size), **overrides}))


def _check_ownership(config: Config, interaction: type[Interaction]) -> None:
    others = {key for kind in INTERACTIONS.values() for key in kind.Config.model_fields}
    for key in config.model.options:
        if key in others and key not in interaction.Config.model_fields:
            name = config.model.name
            raise UserError(f"Model {name} has no setting model.{key}. See `prectr list {name}`.")


def _check_freezing(config: Config) -> None:
    finetune = config.finetune
    if finetune.freeze != "none" and config.pretrain.objective == NO_PRETRAINING:
        raise UserError(
            f"finetune.freeze={finetune.freeze} would keep random weights, since"
            " pretrain.objective=none."
        )
    if finetune.freezes("embeddings") and finetune.objective == "cl4ctr":
        raise UserError(
            "finetune.objective=cl4ctr acts on the embeddings alone, which"
            f" finetune.freeze={finetune.freeze} keeps from changing."
        )


def served(config: Config) -> Config:
    """The settings of the model that a run saves: its backbone and click head."""
    return resolve(make_config(config.flat() | {"finetune.objective": "click"}))


def _construct(kind: type[Interaction | Objective], options: dict[str, Any], *shape: Any) -> Any:
    constructor: Callable[..., Any] = kind
    return constructor(kind.Config(**options), *shape)


def build_interaction(config: Config, schema: Schema, stage: str = "pretrain") -> Interaction:
    model, fields = config.model, len(schema.fields)
    kind, options = find_interaction(model.name), model.options
    if stage == "finetune" and config.finetune.dropout is not None:
        options["dropout"] = config.finetune.dropout
    try:
        members: list[Interaction] = [
            _construct(kind, options, fields, model.embedding_dim) for _ in range(model.members)
        ]
    except Unsuitable as reason:
        raise UserError(f"model.name={model.name} cannot be used: {reason}.") from reason
    return Ensemble(members) if model.members > 1 else members[0]


def build_model(config: Config, stage: str, schema: Schema) -> Model:
    """A stage's model from resolved settings. Its tables are declared, but hold nothing yet."""
    torch.manual_seed(derive_seed(config.seed, stage, "dense"))
    settings, interaction = config.stage(stage), build_interaction(config, schema, stage)
    sizes = Sizes(config.model.table_width, interaction.output_dim, config.model.members)
    try:
        objective = _construct(
            OBJECTIVES[stage][settings.objective], settings.options, schema, sizes
        )
    except Unsuitable as reason:
        raise UserError(
            f"{stage}.objective={settings.objective} does not go with"
            f" model.name={config.model.name}: {reason}."
        ) from reason
    model = Model(schema, sizes.width, interaction, objective, bool(config.tables.shared))
    if settings.freezes("embeddings"):
        model.backbone.freeze_embeddings()
    if settings.freezes("interaction"):
        model.backbone.freeze_interaction()
    return model
