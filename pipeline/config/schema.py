"""A job's settings: TOML, overridden by `key=value`. Reading them needs no torch."""

import codecs
import difflib
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from prectr.modules.settings import CommaList, Settings
from prectr.pipeline.config.presets import PresetName
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.io import storage

S = TypeVar("S", bound=Settings)
STAGES = ("pretrain", "finetune")
NO_PRETRAINING = "none"
MAX_WIDTH = 2048


def normal_name(name: Any) -> Any:
    """Papers write DeepFM and RFD. An import path keeps its case."""
    return name.lower() if isinstance(name, str) and ":" not in name else name


Name = Annotated[str, BeforeValidator(normal_name)]


def _text_encoding(name: str) -> str:
    try:
        " ".encode(name)
    except LookupError:
        raise ValueError("it is not one of Python's text encodings") from None
    return codecs.lookup(name).name


class DataSettings(Settings):
    label: str | None = None
    """The same as `--label`."""
    preset: Annotated[PresetName, BeforeValidator(normal_name)] | None = None
    """The same as `--preset`."""
    drop: CommaList[str] = ()
    """Columns to leave out."""
    columns: dict[str, str] = Field(default_factory=dict)
    """A column's role, which overrules the preset and the inference."""
    hash: dict[str, Annotated[int, Field(ge=1, le=2_000_000_000)]] = Field(default_factory=dict)
    """The buckets of a column that is hashed, and not counted."""
    min_count: PositiveInt | None = None
    """Rarer values are unknown. Unset, it is the preset's, or else 2."""
    buckets: int = Field(32, ge=2, le=512)
    """For each `number` column."""
    split_seed: NonNegativeInt = 0
    """Of the split, and so of the rows that `finetune.label_fraction` keeps."""
    split_by: str | None = None
    """A column of times or numbers. The latest rows are then held out, and not random ones."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """Of text files, if not UTF-8: any of Python's, such as `cp1252` or `utf-16`."""


class OpenSettings(Settings):
    """Also holds the keys of the class it names, which `models.resolve` checks."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ModelSettings(OpenSettings):
    name: Name = "dcnv2"
    """A built-in model, or your own as `my_pkg.nets:MyNet`."""
    embedding_dim: int = Field(16, ge=1, le=MAX_WIDTH)
    """Any width. Times `model.members`, it may be 2,048 at most."""
    members: int = Field(1, ge=1, le=64)
    """So many [copies of the model](models.md#ensembles) train side by side, and score as one."""

    @property
    def table_width(self) -> int:
        return self.embedding_dim * self.members


Sharding = Literal["auto", "table_wise", "row_wise", "table_row_wise", "data_parallel"]


class TableSettings(Settings):
    optimizer: Literal["rowwise_adagrad", "adamw", "fused_adam"] = "rowwise_adagrad"
    """`adamw` is the papers' recipe, with the stage's `lr` and `weight_decay`: it takes four times
    the memory, and each step visits every row. `fused_adam` needs GPUs, and steps the rows that
    were looked up, at the stage's `lr`."""
    sharding: Sharding = "auto"
    """A table too small to split stays whole."""
    placement: dict[str, Sharding] = Field(default_factory=dict)
    """The sharding of one field's table."""
    replicate_up_to: NonNegativeInt = 4096
    """The rows up to which `auto` may replicate a table, whose step then costs as much as it is
    large."""
    reserve: float = Field(0.15, ge=0, lt=1)
    """The share of memory that the planner leaves for activations and libraries."""
    host_cache: float | None = Field(None, gt=0, le=1)
    """On GPUs, lets tables lie in host memory, with this share of their rows cached."""
    communication: Literal["fp32", "fp16", "bf16"] = "fp32"
    """Of embeddings on the wire. `bf16` needs GPUs, and covers dense gradients too."""
    shared: bool | None = None
    """One table for all fields, as in the papers. Unset, it is true only where the objective needs
    it."""


class StageSettings(OpenSettings):
    objective: Name
    """It adds its own keys. Those of the stage's other objectives are ignored."""
    epochs: PositiveInt
    """Passes over the rows. Large data has [fewer](objectives.md#defaults)."""
    batch_size: PositiveInt | None = None
    """Overrules the general one."""
    lr: PositiveFloat = 3e-3
    """AdamW's rate, for the dense layers."""
    weight_decay: NonNegativeFloat = 0.05
    """Biases and normalisation weights are not decayed."""
    decoupled_decay: bool = True
    """False is Adam with an L2 penalty, as in the CL4CTR paper."""
    table_lr: PositiveFloat
    """Row-wise Adagrad's rate."""
    table_decay: NonNegativeFloat | None = None
    """At the full rate, every table row shrinks by exp(-`table_decay`) in a pass over all training
    rows."""
    table_l2: NonNegativeFloat = 0.0
    """An [L2 penalty](objectives.md#regularising-the-tables) on every table row, for row-wise
    Adagrad. Unlike decay, it shrinks rare features the most."""
    schedule: Literal["cosine", "constant", "plateau"] = "cosine"
    """It scales both rates, and with them every decay and penalty."""
    plateau_epochs: PositiveInt = 1
    """`plateau` cuts the rate to a tenth after so many epochs without a better validation."""
    warmup_steps: NonNegativeInt = 100
    """The rates rise from 0 over so many steps, or over a third of the stage if that is less."""

    def freezes(self, part: str) -> bool:
        return False


class PretrainSettings(StageSettings):
    objective: Name = "rfd"
    epochs: PositiveInt = 15
    table_lr: PositiveFloat = 0.3
    table_decay: NonNegativeFloat = 0.02


class FinetuneSettings(StageSettings):
    objective: Name = "click"
    epochs: NonNegativeInt = 10
    """At most. Unset, it [follows the data](objectives.md#defaults). With `--init-from`, 0 only
    grows the vocabulary."""
    lr: PositiveFloat = 1e-3
    table_lr: PositiveFloat = 0.05
    patience: PositiveInt = 4
    """Stop after so many epochs without a better validation AUC. The best epoch is kept, where
    pretraining keeps its last. Unset, a cosine schedule with `table_l2` runs to its end."""
    label_fraction: float = Field(1.0, gt=0, le=1)
    """The share of the training rows to finetune on. Pretraining uses them all."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """Overrules `model.dropout`, so that one backbone serves any rate."""
    freeze: Literal["none", "embeddings", "interaction", "both"] = "none"
    """The part that stays as pretraining left it."""

    def freezes(self, part: str) -> bool:
        return self.freeze in (part, "both")


class MetricSettings(Settings):
    group_by: str | None = None
    """A field within whose values AUC is also taken."""


class LogSettings(Settings):
    every_steps: PositiveInt = 100
    """An epoch's last step is logged too."""


class CheckpointSettings(Settings):
    every_steps: PositiveInt | None = None
    """Save after so many steps, as well as by the clock."""
    every_minutes: PositiveFloat = 5
    """Between saves."""
    keep: PositiveInt = 2
    """So many of the newest stay."""


class Config(Settings):
    seed: NonNegativeInt = 0
    """Of initial weights, the order of rows, corruption and dropout."""
    batch_size: PositiveInt | None = None
    """Rows in a step, over all ranks. It need not divide by their count. Unset, each stage's
    [follows the data](objectives.md#defaults)."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the dense layers in training. `auto` is bf16 on GPUs from Ampere on, and on CPUs with bf16
    instructions. Tables, evaluation and prediction are fp32."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    tables: TableSettings = TableSettings()
    pretrain: PretrainSettings = PretrainSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    metrics: MetricSettings = MetricSettings()
    log: LogSettings = LogSettings()

    def stage(self, name: str) -> StageSettings:
        return self.pretrain if name == "pretrain" else self.finetune

    def batch_size_of(self, stage: str) -> int:
        return self.stage(stage).batch_size or self.batch_size or 1024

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


def _read_file(path: str, extended_by: tuple[str, ...] = ()) -> dict[str, Any]:
    """A file's settings, over those of the files that its `extends` lists."""
    if storage.absolute(path) in extended_by:
        raise UserError(f"{path} extends itself.")
    try:
        own = flatten(tomllib.loads(storage.read_text(path)))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from error
    bases = own.pop("extends", [])
    inherited: dict[str, Any] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        beside = storage.join(os.path.dirname(path), str(base))
        inherited |= _read_file(beside, (*extended_by, storage.absolute(path)))
    return inherited | own


def read_settings(toml: str | None, assignments: Sequence[str]) -> dict[str, Any]:
    """What the user set, by dotted key."""
    overrides = _read_file(toml) if toml else {}
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        overrides[key] = value
    return overrides


def overridden(used: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings under the user's, whose `batch_size` also overrules that of finetuning."""
    dropped = ["finetune.batch_size"] * ("batch_size" in overrides)
    return {key: value for key, value in used.items() if key not in dropped} | dict(overrides)


def typed(value: Any) -> str:
    """A setting's value, as on the command line."""
    if isinstance(value, list | tuple):
        return ",".join(map(typed, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def make_config(overrides: Mapping[str, Any]) -> Config:
    """Dotted keys -> settings."""
    return validate(Config, nest(overrides))


def nest(overrides: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in overrides.items():
        *sections, last = key.split(".", 2)  # the third part is a column's name, dots and all
        table = nested
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise unknown_setting(key)
        table[last] = value
    return nested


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
    by_column = ("data.columns", "data.hash", "tables.placement")
    known = {*flatten(Config().model_dump()), *by_column, *(n for n in more if "." in n)}
    same_ending = sorted(name for name in known if name.endswith(f".{key}"))
    nearest = same_ending or difflib.get_close_matches(key, known, n=1, cutoff=0)
    return UserError(f"Unknown setting {quoted(key)}. Did you mean {' or '.join(nearest)}?")
