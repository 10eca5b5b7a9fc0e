"""Print docs/settings.md from the classes that check the settings, for `make docs`."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from prectr.modules.interactions import INTERACTIONS
from prectr.modules.objectives import OBJECTIVES
from prectr.pipeline.config.defaults import DataSize
from prectr.pipeline.config.keys import typed
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.config.schema import AUTO, OBJECTIVE, Config

_INTRODUCTION = """# Settings

<!-- Written by `make docs`, from the docstrings of the settings' classes. -->

Settings come from `--config FILE.toml`, and `key=value` arguments override them. Lists are written
`a,b,c` on the command line. A run's `settings.toml` holds them all, and repeats it as `--config`.
A file may build on others, with `extends = ["base.toml"]`, relative to itself.

The defaults below are those of the default model, on CPUs. Those marked † are for 100,000 training
rows, and [follow the data](objectives.md#defaults). Other models finetune differently."""
_COLUMNS = "\n| Key | Default | Meaning |\n|---|---|---|"


def _choices(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(choice for argument in get_args(annotation) for choice in _choices(argument))


def _resolved_defaults() -> dict[str, str]:
    """Return what a run with no settings gets, as the page shows it."""
    sizes = (DataSize(rows) for rows in (100_000, 1000, 10**8))
    usual, *others = (resolve({}).with_data(size).config.flat() for size in sizes)
    return {
        key: f"`{typed(value)}`" + " †" * any(other[key] != value for other in others)
        for key, value in usual.items()
        if value != []
    } | {OBJECTIVE: f"`{AUTO}`"}


def _rows(
    prefix: str, kind: type[BaseModel], resolved: Mapping[str, str]
) -> Iterator[tuple[str, str, str]]:
    for name, field in kind.model_fields.items():
        default = field.get_default(call_default_factory=True)
        if not isinstance(default, BaseModel):
            choices = ", ".join(f"`{choice}`" for choice in _choices(field.annotation))
            meaning = " ".join((field.description or "").split())
            meaning += f" One of {choices}." if choices else ""
            shown = "" if default in (None, (), {}) else f"`{typed(default)}`"
            key = prefix + name
            yield f"`{key}{'.NAME' * (default == {})}`", resolved.get(key, shown), meaning


def _option_rows(prefix: str, kinds: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yield the settings of models or objectives, each with the names of those that take it."""
    takers: dict[tuple[str, str, str], list[str]] = {}
    for name, kind in kinds.items():
        for row in _rows(prefix, kind.Config, {}):
            takers.setdefault(row, []).append(f"`{name}`")
    for (key, default, meaning), names in takers.items():
        yield key, default, meaning + f" For {', '.join(names)}." * (len(names) < len(kinds))


def page() -> str:
    """Return the page of all settings, as Markdown."""
    resolved = _resolved_defaults()
    sections = {"General": list(_rows("", Config, resolved))}
    classes: dict[str, Mapping[str, Any]] = {"model": INTERACTIONS, **OBJECTIVES}
    for name, field in Config.model_fields.items():
        if isinstance(field.default, BaseModel):
            rows = [
                *_rows(f"{name}.", type(field.default), resolved),
                *_option_rows(f"{name}.", classes.get(name, {})),
            ]
            sections[f"`{name}`"] = rows
    lines = [_INTRODUCTION]
    for heading, rows in sections.items():
        lines += [f"\n## {heading}", _COLUMNS, *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
