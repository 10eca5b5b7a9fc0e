"""Finding a model by its name, and building it. This needs no TorchRec."""

import os
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from prectr.modules.added_fields import accept_added_fields
from prectr.modules.embedding.embedder import Embedder
from prectr.modules.ensemble import Ensemble
from prectr.modules.errors import Unsuitable
from prectr.modules.heads import HEADS
from prectr.modules.heads.base import Head, HeadShape, MemberHeads
from prectr.modules.interaction import Interaction
from prectr.modules.interactions import INTERACTIONS
from prectr.modules.interactions.committee import Committee
from prectr.modules.schema import Schema
from prectr.modules.sequence_encoder import HistoryShape, SequenceEncoder
from prectr.modules.sequence_encoders import SEQUENCE_ENCODERS
from prectr.modules.side_inputs.key_index import State
from prectr.modules.side_inputs.layer import SideInputs
from prectr.pipeline.config.schema import Config
from prectr.pipeline.config.stage import PRETRAIN, Stage
from prectr.pipeline.config.validation import validate
from prectr.pipeline.errors import UserError, quoted

T = TypeVar("T")


def choose(key: str, name: str, table: Mapping[str, T], *other_choices: str) -> T:
    """Return the table's entry for a name, or refuse the name and list the choices."""
    if name not in table:
        choices = ", ".join([*table, *other_choices])
        raise UserError(f"Setting {key} cannot be {quoted(name)}. Choose from {choices}.")
    return table[name]


def find_interaction(name: str) -> type[Interaction]:
    """Find a built-in model, or import a user's class that is named `package.module:Class`."""
    if ":" in name:
        return _import_class("Model", name, Interaction)
    return choose("model.name", name, INTERACTIONS, "or your own as my_pkg.nets:MyNet")


def find_sequence_encoder(name: str | None) -> type[SequenceEncoder]:
    """Find a sequence encoder in the same way."""
    # Stored runs that name none have this one, so another default must be written into new runs.
    name = name or "attention"
    if ":" in name:
        return _import_class("Sequence encoder", name, SequenceEncoder)
    return choose(
        "model.sequence_encoder", name, SEQUENCE_ENCODERS, "or your own as my_pkg.nets:MyEncoder"
    )


def _import_class(what: str, name: str, base: type[T]) -> type[T]:
    # `python -m`, and so torchx, looks in the working folder, but the `prectr` script does not.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(
            f"{what} {quoted(name)} cannot be imported: {error}. Its package must be installed, on"
            " PYTHONPATH or in the working folder."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(
            f"{what} {quoted(name)} is not a subclass of {base.__module__}.{base.__name__}."
        )
    return found


def build_interaction(config: Config, schema: Schema, stage: Stage = PRETRAIN) -> Interaction:
    """Build the dense part of the model. The stage decides only its dropout rate."""
    model, added = config.model, sum(field.is_added for field in schema.fields)
    interaction = _interaction_of(config, own := len(schema.fields) - added, stage)
    if added:
        accept_added_fields(interaction, own, added, model.table_width, model.members)
    return interaction


def _interaction_of(config: Config, fields: int, stage: Stage) -> Interaction:
    model, options = config.model, config.model.options
    model_class: Any = find_interaction(model.name)
    if stage.supervised and config.finetune.dropout is not None:
        options["dropout"] = config.finetune.dropout
    settings = validate(model_class.Config, options, "model.")
    if model_class is Committee:
        return Committee(settings, fields, model.embedding_dim, model.members)
    try:
        members: list[Interaction] = [
            model_class(settings, fields, model.embedding_dim) for _ in range(model.members)
        ]
    except Unsuitable as reason:
        raise UserError(f"model.name={model.name} cannot be used: {reason}.") from reason
    return Ensemble(members) if model.members > 1 else members[0]


def build_embedder(config: Config, schema: Schema) -> Embedder | None:
    """Build the layers of sequences, numbers and vectors, if the data has any."""
    if not (schema.dense_width or schema.sequences):
        return None
    model = config.model

    def new_encoder(shape: HistoryShape) -> SequenceEncoder:
        kind = find_sequence_encoder(model.sequence_encoder or "events" * shape.of_events)
        return kind(shape._replace(layers=model.sequence_layers, heads=model.sequence_heads))

    try:
        return Embedder(schema, model.table_width, new_encoder)
    except Unsuitable as reason:
        raise UserError(f"The sequence encoder cannot be used: {reason}.") from reason


def build_side_inputs(config: Config, schema: Schema, state: State | None) -> SideInputs | None:
    """Build the layer around what was counted for it, if anything was."""
    model = config.model
    return SideInputs(state, schema, model.table_width, model.members) if state else None


def find_head(config: Config) -> type[Head]:
    return HEADS[config.finetune.head or "shared_bottom"]


def build_heads(config: Config, schema: Schema, q: int) -> MemberHeads | None:
    """Build the heads for several labels. One label has a linear head, and gets None."""
    finetune = config.finetune
    sizes: dict[str, Any] = {
        "tower_hidden": finetune.head_tower,
        "expert_hidden": finetune.head_expert,
        "experts": finetune.head_experts,
        "levels": finetune.head_levels,
    }
    sizes = {name: size for name, size in sizes.items() if size is not None}
    if schema.labels:
        rate = config.data.negative_rate or 1.0
        shape = HeadShape(q, len(schema.labels), negative_rate=rate, **sizes)
        return MemberHeads(find_head(config), shape, config.model.members)
    if finetune.head or sizes:
        raise UserError(
            "finetune.head, with its sizes, needs several labels. Give --label a,b, or omit it."
        )
    return None
