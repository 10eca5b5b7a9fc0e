"""Finding models and objectives by name, and describing them."""

import inspect
import os
import pkgutil
import sys
import textwrap
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from prectr.modules.interaction import Interaction
from prectr.modules.interactions import INTERACTIONS
from prectr.modules.objective import Objective
from prectr.modules.objectives import OBJECTIVES
from prectr.pipeline.config.schema import normal_name, typed
from prectr.pipeline.errors import UserError, quoted

T = TypeVar("T")


def choose(key: str, name: str, table: Mapping[str, T], *also: str) -> T:
    if name not in table:
        choices = ", ".join([*table, *also])
        raise UserError(f"Setting {key} cannot be {quoted(name)}. Choose from {choices}.")
    return table[name]


def find_interaction(name: str) -> type[Interaction]:
    """A built-in model, or a user's class as `package.module:Class`."""
    if ":" not in name:
        return choose("model.name", name, INTERACTIONS, "or your own as my_pkg.nets:MyNet")
    # `python -m`, and so torchx, looks in the working folder, but the `prectr` script does not.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(
            f"Model {quoted(name)} cannot be imported: {error}. Its package must be installed, on"
            " PYTHONPATH or in the working folder."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Interaction)):
        raise UserError(
            f"Model {quoted(name)} is not a subclass of prectr.modules.interaction.Interaction."
        )
    return found


def describe(name: str | None = None) -> dict[str, dict[str, Any]]:
    """Summary and own settings, by the key that chooses and by name: of all, or of one."""
    groups: dict[str, Mapping[str, type[Interaction | Objective]]] = {"model.name": INTERACTIONS}
    groups |= {f"{stage}.objective": table for stage, table in OBJECTIVES.items()}
    if name:
        name = normal_name(name)
        named = {key: {name: table[name]} for key, table in groups.items() if name in table}
        groups = {**named} or {"model.name": {name: find_interaction(name)}}
    return {
        key: {own: _entry(key.partition(".")[0], kind) for own, kind in table.items()}
        for key, table in groups.items()
    }


def _entry(section: str, kind: type[Interaction | Objective]) -> dict[str, Any]:
    settings = {}
    for name, field in kind.Config.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else None
        settings[f"{section}.{name}"] = {"default": default, "choices": choices}
    summary = inspect.cleandoc(kind.__doc__ or "").partition("\n")[0]
    return {"summary": summary, "settings": settings}


def as_text(described: Mapping[str, Mapping[str, Any]]) -> str:
    """Settings stand as they would be typed, with their defaults, and then any other choices."""
    lines = []
    for key, entries in described.items():
        lines.append(f"{key}=")
        for name, entry in entries.items():
            words = []
            for setting, own in entry["settings"].items():
                default = own["default"]
                others = (f"|{choice}" for choice in own["choices"] or () if choice != default)
                words.append(f"{setting}={typed(default)}{''.join(others)}")
            lines.append(f"  {name:12} {entry['summary']}")
            wrapped = textwrap.wrap(" ".join(words), 85, break_long_words=False)
            lines += [" " * 15 + line for line in wrapped]
        lines.append("")
    return "\n".join(lines).rstrip()
