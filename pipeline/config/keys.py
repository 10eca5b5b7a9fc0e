"""Settings as dotted keys, which is how they are typed, stored and compared."""

from collections.abc import Mapping
from typing import Any


class NotASection(ValueError):
    """A key goes on below a setting that has a value, as `seed.x` does below `seed`."""


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested tables into dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def typed(value: Any) -> str:
    """Spell a setting's value as it would be typed on the command line."""
    if isinstance(value, list | tuple):
        return ",".join(map(typed, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into nested tables."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, last = key.split(".", 2)  # A third part names a column, dots and all.
        table = nested
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise NotASection(key)
        table[last] = value
    return nested
