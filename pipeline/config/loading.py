"""Reading the settings that a user chose, from TOML files and `key=value` arguments."""

import os
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from prectr.pipeline.config.keys import flatten
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage


class SettingSource(NamedTuple):
    """The place that a setting's value came from."""

    name: str
    is_stored: bool = False
    """Whether it is a file or an earlier run, which the user does not see in the command."""


BUILT_IN = SettingSource("the built-in defaults")
FROM_DATA = SettingSource("the data")
COMMAND = SettingSource("the command")


class Overrides(Mapping[str, Any]):
    """Chosen settings by dotted key, each with its origin. In `a | b`, those of `b` win."""

    def __init__(self, values: Mapping[str, Any], origin: SettingSource = COMMAND) -> None:
        """Values that are `Overrides` already keep the origins that they have."""
        self._values = dict(values)
        self.origins: dict[str, SettingSource] = (
            dict(values.origins) if isinstance(values, Overrides) else dict.fromkeys(values, origin)
        )

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __or__(self, later: Mapping[str, Any]) -> "Overrides":
        merged = Overrides({**self, **later})
        merged.origins = self.origins | Overrides(later).origins
        return merged

    def without(self, is_dropped: Callable[[str], bool]) -> "Overrides":
        kept = Overrides({key: value for key, value in self.items() if not is_dropped(key)})
        kept.origins = {key: self.origins[key] for key in kept}
        return kept


def read_settings(toml: str | None, assignments: Sequence[str]) -> Overrides:
    """Read a file of settings, if one is named, and lay the `key=value` arguments over it."""
    from_file = _read_file(toml) if toml else Overrides({})
    return from_file | dict(assignment.partition("=")[::2] for assignment in assignments)


def over_earlier_run(
    folder: str, settings: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Overrides:
    """Lay the user's settings over those of an earlier run.

    A general `batch_size` that the user gives also overrules the one that finetuning had.
    """
    earlier = Overrides(settings, SettingSource(f"the run {folder}", is_stored=True))
    if "batch_size" in overrides:
        earlier = earlier.without(lambda key: key == "finetune.batch_size")
    return earlier | overrides


def _read_file(path: str, extended_by: tuple[str, ...] = ()) -> Overrides:
    """Read a file's settings, over those of the files that its `extends` lists."""
    if storage.absolute(path) in extended_by:
        raise UserError(f"{path} extends itself.")
    try:
        values = flatten(tomllib.loads(storage.read_text(path)))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from error
    bases = values.pop("extends", [])
    inherited = Overrides({})
    for base in bases if isinstance(bases, list) else [bases]:
        beside = storage.join(os.path.dirname(path), str(base))
        inherited |= _read_file(beside, (*extended_by, storage.absolute(path)))
    return inherited | Overrides(values, SettingSource(path, is_stored=True))
