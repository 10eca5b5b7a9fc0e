"""`prectr list`: the models and objectives, each with the settings that it takes."""

import inspect
import textwrap
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from torch import nn

from prectr.modules.interactions import INTERACTIONS
from prectr.modules.objectives import OBJECTIVES
from prectr.modules.sequence_encoders import SEQUENCE_ENCODERS
from prectr.modules.settings import Settings
from prectr.pipeline.config.keys import typed
from prectr.pipeline.config.registry import find_interaction
from prectr.pipeline.config.schema import normal_name


def describe(name: str | None = None) -> dict[str, dict[str, Any]]:
    """Return the summary and the settings of each model, objective and encoder, or of one.

    The result is keyed by the setting that chooses among them, and then by name.
    """
    groups: dict[str, Mapping[str, type[nn.Module]]] = {"model.name": INTERACTIONS}
    groups |= {f"{stage}.objective": table for stage, table in OBJECTIVES.items()}
    groups["model.sequence_encoder"] = SEQUENCE_ENCODERS
    if name:
        name = normal_name(name)
        named = {key: {name: table[name]} for key, table in groups.items() if name in table}
        groups = {**named} or {"model.name": {name: find_interaction(name)}}
    return {
        key: {choice: _entry(key.partition(".")[0], kind) for choice, kind in table.items()}
        for key, table in groups.items()
    }


def _entry(section: str, kind: type[nn.Module]) -> dict[str, Any]:
    settings = {}
    for name, field in getattr(kind, "Config", Settings).model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else None
        settings[f"{section}.{name}"] = {"default": default, "choices": choices}
    summary = inspect.cleandoc(kind.__doc__ or "").partition("\n")[0]
    return {"summary": summary, "settings": settings}


def as_text(described: Mapping[str, Mapping[str, Any]]) -> str:
    """List each setting as it would be typed, with its default and then any other choices."""
    lines = []
    for key, entries in described.items():
        lines.append(f"{key}=")
        for name, entry in entries.items():
            words = []
            for setting, details in entry["settings"].items():
                default = details["default"]
                others = (f"|{choice}" for choice in details["choices"] or () if choice != default)
                words.append(f"{setting}={typed(default)}{''.join(others)}")
            lines.append(f"  {name:12} {entry['summary']}")
            wrapped = textwrap.wrap(" ".join(words), 85, break_long_words=False)
            lines += [" " * 15 + line for line in wrapped]
        lines.append("")
    return "\n".join(lines).rstrip()
