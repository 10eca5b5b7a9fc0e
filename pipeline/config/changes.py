"""Which settings may change between two commands on the same work, by the schema's marks."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, TypeVar

from pydantic import BaseModel

from prectr.pipeline.config.schema import Config, OnResume, OnWarmStart

Mark = TypeVar("Mark", bound=Enum)


def _mark_of(key: str, default: Mark) -> Mark:
    """Find the mark of the same kind as `default` on a setting, or else on its section."""
    section: type[BaseModel] = Config
    mark = default
    for part in key.split("."):
        if (field := section.model_fields.get(part)) is None:
            break
        mark = next((entry for entry in field.metadata if isinstance(entry, type(default))), mark)
        if not isinstance(field.default, BaseModel):
            break
        section = type(field.default)
    return mark


def on_resume(key: str) -> OnResume:
    return _mark_of(key, OnResume.FIXED)


def on_warm_start(key: str) -> OnWarmStart:
    # Each model's class declares this key, a user's too, and no weight's shape depends on it.
    return OnWarmStart.FREE if key == "model.dropout" else _mark_of(key, OnWarmStart.FREE)


def is_finetuning_only(key: str) -> bool:
    """Tell whether a setting matters to finetuning, but not to pretraining."""
    return on_resume(key) is OnResume.FREE_BEFORE_FINETUNING


def first_difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """Describe one way in which two sets of settings or digests differ, if they do."""
    for key in {**old, **new}:
        before, after = old.get(key, "unset"), new.get(key, "unset")
        if before != after:
            is_setting = key.partition(".")[0] in Config.model_fields
            return f"{key} was {before}, and is now {after}" if is_setting else f"other {key}"
    return None
