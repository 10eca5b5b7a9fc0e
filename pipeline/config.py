"""A job's settings: TOML, overridden by `key=value`. Reading them needs no torch."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from prectr.modules.settings import CommaList, Settings
from prectr.pipeline import storage
from prectr.pipeline.errors import UserError, quoted

S = TypeVar("S", bound=Settings)


class DataSettings(Settings):
    label: str | None = None
    preset: Literal["criteo", "avazu"] | None = None
    drop: CommaList[str] = ()
    columns: dict[str, str] = Field(default_factory=dict)
    """Roles by column name, which overrule the preset and the inference."""
    min_count: PositiveInt | None = None
    buckets: int = Field(32, ge=2, le=512)
    split_seed: NonNegativeInt = 0


class OpenSettings(Settings):
    """Also holds the keys of the class it names, which `models.resolve` checks."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ModelSettings(OpenSettings):
    name: str = "dcnv2"
    embedding_dim: int = Field(16, ge=1, le=2048)


class TableSettings(Settings):
    optimizer: Literal["rowwise_adagrad", "adamw"] = "rowwise_adagrad"
    sharding: Literal["auto", "table_wise", "row_wise", "data_parallel"] = "auto"


class StageSettings(OpenSettings):
    objective: str
    epochs: PositiveInt
    lr: PositiveFloat = 3e-3
    weight_decay: NonNegativeFloat = 0.05
    table_lr: PositiveFloat
    table_decay: NonNegativeFloat
    """At the full rate, tables shrink by exp(-table_decay) in a pass over all training rows."""
    schedule: Literal["cosine", "constant", "plateau"] = "cosine"


class PretrainSettings(StageSettings):
    objective: str = "rfd"
    epochs: PositiveInt = 15
    table_lr: PositiveFloat = 0.3
    table_decay: NonNegativeFloat = 0.02


class FinetuneSettings(StageSettings):
    objective: str = "click"
    epochs: PositiveInt = 10
    table_lr: PositiveFloat = 0.05
    table_decay: NonNegativeFloat = 0.5
    patience: PositiveInt = 4
    label_fraction: float = Field(1.0, gt=0, le=1)


class LogSettings(Settings):
    every_steps: PositiveInt = 100


class Config(Settings):
    seed: NonNegativeInt = 0
    batch_size: PositiveInt = 1024
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    tables: TableSettings = TableSettings()
    pretrain: PretrainSettings = PretrainSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    log: LogSettings = LogSettings()

    def stage(self, name: str) -> StageSettings:
        return self.pretrain if name == "pretrain" else self.finetune

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json", exclude_none=True))


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables -> dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def first_difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """One way in which two sets of settings or digests differ, in words."""
    for key in {**old, **new}:
        before, after = old.get(key, "unset"), new.get(key, "unset")
        if before != after:
            is_setting = key.partition(".")[0] in Config.model_fields
            return f"{key} was {before}, and is now {after}" if is_setting else f"other {key}"
    return None


def read_settings(toml: str | None, overrides: Sequence[str]) -> dict[str, Any]:
    """What the user set, by dotted key."""
    try:
        given = flatten(tomllib.loads(storage.read_text(toml))) if toml else {}
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{toml} is not valid TOML: {error}.") from error
    for override in overrides:
        key, _, value = override.partition("=")
        given[key] = value
    return given


def make_config(given: Mapping[str, Any]) -> Config:
    """Dotted keys -> settings."""
    nested: dict[str, Any] = {}
    for key, value in given.items():
        *sections, last = key.split(".", 2)  # the third part is a column's name, dots and all
        table = nested
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise unknown_setting(key)
        table[last] = value
    return validate(Config, nested)


def validate(kind: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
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
        raise UserError(f"Setting {key} cannot be {value}. {error['msg']}.") from None


def unknown_setting(key: str, more: Iterable[str] = ()) -> UserError:
    known = {*flatten(Config().model_dump()), "data.columns", *(n for n in more if "." in n)}
    same_ending = sorted(name for name in known if name.endswith(f".{key}"))
    nearest = same_ending or difflib.get_close_matches(key, known, n=1, cutoff=0)
    return UserError(f"Unknown setting {quoted(key)}. Did you mean {' or '.join(nearest)}?")
