"""Checking settings against their schema, with errors that name the key and its origin."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import ValidationError

from prectr.modules.settings import Settings
from prectr.pipeline.config.keys import NotASection, flatten, nest
from prectr.pipeline.config.loading import Overrides
from prectr.pipeline.config.schema import Config
from prectr.pipeline.errors import UserError, quoted

S = TypeVar("S", bound=Settings)


class SettingError(UserError):
    """One setting is unknown, or has a value that it cannot take."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


@contextmanager
def naming_origin(overrides: Mapping[str, Any]) -> Iterator[None]:
    """Add to an error about one setting the file or the earlier run that holds it."""
    try:
        yield
    except SettingError as error:
        origin = Overrides(overrides).origins.get(error.key)
        if origin and origin.is_stored:
            raise UserError(f"{error} It is set in {origin.name}.") from None
        raise


def make_config(overrides: Mapping[str, Any]) -> Config:
    """Check dotted keys against the schema. Those of models and objectives are left unchecked."""
    with naming_origin(overrides):
        try:
            return validate(Config, nest(overrides))
        except NotASection as error:
            raise unknown_setting(str(error)) from None


def validate(kind: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    """Check one section, whose keys the user types with `prefix` before them."""
    try:
        return kind.model_validate(values)
    except ValidationError as failure:
        error = failure.errors()[0]
        key = prefix + ".".join(part for part in error["loc"] if isinstance(part, str))
        if error["type"] == "extra_forbidden":
            key = next(iter(flatten({key: error["input"]})), key)
            raise unknown_setting(key, [prefix + name for name in kind.model_fields]) from None
        if error["type"] == "model_type":
            raise unknown_setting(key) from None
        value = quoted(str(error["input"]))
        raise SettingError(f"Setting {key} cannot be {value}. {error['msg']}.", key) from None


def unknown_setting(key: str, other_keys: Iterable[str] = ()) -> SettingError:
    """Make the error for a key, with the nearest of the schema's keys and `other_keys`."""
    by_column = ("data.columns", "data.hash", "tables.placement")
    known = {*flatten(Config().model_dump()), *by_column, *(n for n in other_keys if "." in n)}
    same_ending = sorted(name for name in known if name.endswith(f".{key}"))
    nearest = same_ending or difflib.get_close_matches(key, known, n=1, cutoff=0)
    return SettingError(f"Unknown setting {quoted(key)}. Did you mean {' or '.join(nearest)}?", key)
