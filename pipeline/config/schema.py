"""The schema of a job's settings. Checking against it needs no torch."""

import codecs
from enum import Enum, auto
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from prectr.modules.settings import CommaList, Settings
from prectr.pipeline.config.keys import flatten, typed
from prectr.pipeline.config.presets import PRESETS, PresetName
from prectr.pipeline.config.stage import FINETUNE, STAGES, Stage

OBJECTIVE = "pretrain.objective"
NO_PRETRAINING, AUTO = "none", "auto"
REUSE, BLEND = "finetune.reuse", "blend"
MAX_WIDTH = 2048
MAX_SEQUENCE_LENGTH = 4096


def normal_name(name: Any) -> Any:
    """Put a name in lower case, since papers write DeepFM and RFD. An import path is kept."""
    return name.lower() if isinstance(name, str) and ":" not in name else name


Name = Annotated[str, BeforeValidator(normal_name)]


def _text_encoding(name: str) -> str:
    try:
        " ".encode(name)
    except LookupError:
        raise ValueError("it is not one of Python's text encodings") from None
    return codecs.lookup(name).name


TextEncoding = Annotated[str, AfterValidator(_text_encoding)]


def _as_words(value: Any) -> Any:
    """Take TOML's numbers and booleans, as in `positive = [4, 5]`, for the text that they spell."""
    if isinstance(value, int | float):
        return [typed(value)]
    return list(map(typed, value)) if isinstance(value, list | tuple) else value


def _unset_if_empty(words: tuple[str, ...] | None) -> tuple[str, ...] | None:
    return words or None


Words = Annotated[
    CommaList[str] | None, BeforeValidator(_as_words), AfterValidator(_unset_if_empty)
]
"""An empty list is the same as none, so `data.positive=` takes back what an earlier run set."""


def _joined(value: Any) -> Any:
    """Spell a list of labels as the command line does, so that both name the same run."""
    return ",".join(map(typed, value)) or None if isinstance(value, list | tuple) else value


def _unset_if_blank(value: Any) -> Any:
    return None if value == "" else value


Rate = Annotated[float, Field(ge=1e-9, le=1)]


class OnResume(Enum):
    """Whether a setting may change when a run is resumed. One without this mark may not."""

    FIXED = auto()
    FREE_BEFORE_FINETUNING = auto()
    """Pretraining does not depend on the setting."""
    FREE = auto()
    """The setting does not change the arithmetic of training."""


class OnWarmStart(Enum):
    """Whether a run that starts from another may change a setting. One without this mark may."""

    FIXED = auto()
    FREE_IF_VOCABULARY_GROWS = auto()
    FREE_IF_HEAD_IS_NEW = auto()
    """A run that keeps the old click head keeps the optimizer's state too."""
    FREE = auto()


class DataSettings(Settings):
    label: Annotated[str | None, BeforeValidator(_joined), OnWarmStart.FREE] = None
    """The column that holds the click, or several labels as `a,b`. This is the same as
    `--label`."""
    weight: Annotated[str | None, BeforeValidator(_unset_if_blank), OnWarmStart.FREE] = None
    """The column of sample weights, for the loss of finetuning and for every metric. It is no
    input."""
    negative_rate: Annotated[Rate | None, BeforeValidator(_unset_if_blank), OnWarmStart.FREE] = None
    """The share of the first label's negatives that the data kept. Scores and metrics are corrected
    for it."""
    positive: Annotated[Words, OnWarmStart.FREE] = None
    """The labels that mean a click, such as `4,5` or `>50K`. Any other label then means no click.
    If unset, labels must be 0/1, -1/1, true/false or yes/no. With several labels, `stars:5` is a
    value of the label `stars` alone."""
    header: Annotated[Words, OnWarmStart.FREE] = None
    """The names of all columns, in order, for files that have no header. Such a file may lack the
    label's column. A file that has a header is still read by it."""
    preset: Annotated[PresetName, BeforeValidator(normal_name)] | None = None
    """The public data set whose columns and roles to assume. This is the same as `--preset`."""
    drop: Annotated[CommaList[str], OnWarmStart.FREE] = ()
    """The columns to leave out."""
    columns: dict[str, str] = Field(default_factory=dict)
    """The role of one column, which overrules the preset and the inference."""
    hash: dict[str, Annotated[int, Field(ge=1, le=2_000_000_000)]] = Field(default_factory=dict)
    """The number of buckets to hash one column into. Such a column has no vocabulary."""
    min_count: Annotated[PositiveInt | None, OnWarmStart.FREE_IF_VOCABULARY_GROWS] = None
    """A value that the training rows hold less often than this is out of vocabulary. If unset, it
    is the preset's minimum. Without a preset it is 2, and a category's values that occur once get
    target statistics but no embedding."""
    max_vocabulary: Annotated[
        PositiveInt | None, BeforeValidator(_unset_if_blank), OnWarmStart.FREE_IF_VOCABULARY_GROWS
    ] = None
    """The most values in the vocabulary of one category or bag. Past it, the stalest values are
    [evicted](splits.md#the-vocabulary), and the rarest among equally stale ones. If unset, a first
    run has no cap, and updates grow a vocabulary to 50 million values at most."""
    buckets: int = Field(32, ge=2, le=512)
    """The number of buckets for each column with the role `number`."""
    numbers: Literal["piecewise_linear", "buckets"] | None = None
    """How a column with the role `number` is [embedded](data.md#numbers): by its bucket alone, or
    also by a piecewise-linear function that keeps the numbers' order. If unset, it is the
    latter."""
    sequence_length: int | None = Field(None, ge=1, le=MAX_SEQUENCE_LENGTH)
    """The most items that a [sequence](sequences.md) keeps, which are the newest. If unset, it is
    the longest list in the training sample, and 100 at most. With `--by`, it is the number of
    events that the encoder reads: 200 if unset, and at most `--last`."""
    by: Words = None
    """The columns that tell the user, whose [earlier events](sequences.md#training-on-an-event-log)
    each row then sees. This is the same as `--by`."""
    order: Annotated[str | None, BeforeValidator(_unset_if_blank)] = None
    """The column of times or numbers that orders a user's events. This is the same as `--order`."""
    of: Words = None
    """The columns that describe an event. This is the same as `--of`."""
    last: int | None = Field(None, ge=1, le=MAX_SEQUENCE_LENGTH)
    """The most events in a row's history, or 1,000 if unset. This is the same as `--last`."""
    split_seed: Annotated[NonNegativeInt, OnWarmStart.FREE] = 0
    """The seed of the random split. It also decides which rows `finetune.label_fraction` keeps."""
    split_by: Annotated[str | None, OnWarmStart.FREE] = None
    """A column of times or numbers to [split](splits.md) by. If unset, it is the log's event time,
    where it has one. `data.split_by=` asks for a random split."""
    split_group: Annotated[str | None, OnWarmStart.FREE] = None
    """A column whose rows with one value stay in one split and one fold. If unset, prectr
    [finds](splits.md#rows-that-share-an-outcome) such rows. `data.split_group=` splits every row by
    itself."""
    encoding: Annotated[TextEncoding | None, OnWarmStart.FREE] = None
    """The encoding of text files that are not UTF-8. It may be any of Python's, such as `cp1252` or
    `utf-16`."""

    @property
    def label_or_preset(self) -> str | None:
        return self.label or PRESETS[self.preset].label


class OpenSettings(Settings):
    """A section that also holds the keys of the class it names, which the resolver checks."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        """The settings that belong to the named model or objective."""
        return dict(self.model_extra or {})


class ModelSettings(OpenSettings):
    name: Name = "committee"
    """The model to train: a built-in one, or your own class as `my_pkg.nets:MyNet`."""
    embedding_dim: int = Field(16, ge=1, le=MAX_WIDTH)
    """The width of an embedding, which is 16 for the other models. Multiplied by `model.members`,
    it may be 2,048 at most."""
    members: int = Field(1, ge=1, le=64)
    """The number of [copies of the model](models.md#ensembles) that train side by side and score as
    one. A wider `committee` has as many as make a table 32 wide, and other models have 1."""
    sequence_encoder: Name | None = None
    """The [encoder](sequences.md#encoders) of histories: `events`, `attention`, `mean`, `din`,
    `bst`, `hstu`, or your own class. If unset, it is `events` with `--by`, and else `attention`."""
    sequence_layers: PositiveInt | None = None
    """The number of layers of the encoders `bst` and `hstu`. If unset, they have 1 and 2."""
    sequence_heads: PositiveInt | None = None
    """The number of attention heads of a sequence encoder. If unset, `bst` and `hstu` have 2, and
    the others 4."""

    @property
    def table_width(self) -> int:
        return self.embedding_dim * self.members


Sharding = Literal["auto", "table_wise", "row_wise", "table_row_wise", "data_parallel"]
TableOptimizer = Literal["rowwise_adagrad", "adamw", "fused_adam"]


class TableSettings(Settings):
    optimizer: Annotated[TableOptimizer, OnWarmStart.FREE_IF_HEAD_IS_NEW] = "rowwise_adagrad"
    """The optimizer of the embedding tables. `adamw` is the papers' recipe, with the stage's `lr`
    and `weight_decay`: it takes four times the memory, and each step visits every row. `fused_adam`
    needs GPUs, and steps the rows that were looked up, at the stage's `lr`."""
    sharding: Annotated[Sharding, OnResume.FREE] = "auto"
    """How the tables are divided among the ranks. A table that is too small to split stays
    whole."""
    placement: Annotated[dict[str, Sharding], OnResume.FREE] = Field(default_factory=dict)
    """The sharding of one field's table, which overrules `tables.sharding`."""
    replicate_up_to: Annotated[NonNegativeInt, OnResume.FREE] = 4096
    """The most rows that a table may have for `auto` to replicate it on every rank. The cost of a
    step grows with the size of a replicated table."""
    reserve: Annotated[float, OnResume.FREE] = Field(0.15, ge=0, lt=1)
    """The share of memory that the planner leaves for libraries and side inputs."""
    host_cache: Annotated[float | None, OnResume.FREE] = Field(None, gt=0, le=1)
    """On GPUs, this lets tables lie in host memory, with this share of their rows cached on the
    GPU."""
    communication: Literal["fp32", "fp16", "bf16"] = "fp32"
    """The precision in which ranks exchange embeddings. `bf16` needs GPUs, and also covers the
    dense gradients."""
    exchange: Annotated[Literal["auto", "direct", "distinct", "torchrec"], OnResume.FREE] = "auto"
    """How ranks exchange ids and embeddings. `direct` takes the sizes from the plan, which saves
    host time. `distinct` sends each distinct id once, on CPUs alone. `auto` takes that for several
    CPU ranks and batches of 2,048 rows or more, and else `direct`. `torchrec` is TorchRec's own
    exchange. All have the same result, but for rounding."""
    shared: Annotated[bool | None, OnWarmStart.FIXED] = None
    """Whether all fields share one table, as in the papers. If unset, they do so only where the
    objective needs it."""


class StageSettings(OpenSettings):
    """The settings that both stages have."""

    objective: Name
    epochs: PositiveInt
    batch_size: PositiveInt | None = None
    """The rows in a step of this stage, which overrules the general `batch_size`."""
    lr: PositiveFloat
    weight_decay: NonNegativeFloat = 0.05
    """AdamW's weight decay. Biases and normalisation weights are not decayed."""
    decoupled_decay: bool = True
    """Whether weight decay is decoupled, as in AdamW. False gives Adam with an L2 penalty, as in
    the CL4CTR paper."""
    table_lr: PositiveFloat
    table_decay: NonNegativeFloat | None = None
    """The weight decay of the tables. At the full learning rate, every row shrinks by
    exp(-`table_decay`) in one pass over all training rows."""
    table_l2: NonNegativeFloat = 0.0
    """The strength of an [L2 penalty](objectives.md#regularising-the-tables) on every table row,
    for row-wise Adagrad. Unlike decay, it shrinks rare features the most."""
    schedule: Literal["cosine", "constant", "plateau"] = "cosine"
    """The learning-rate schedule. It scales both learning rates, and with them every decay and
    penalty."""
    plateau_epochs: PositiveInt = 1
    """The `plateau` schedule cuts the learning rates to a tenth after this many epochs without a
    better validation result."""
    warmup_steps: NonNegativeInt = 100
    """The learning rates rise from 0 over this many steps, or over a third of the stage if that is
    less."""

    def freezes(self, part: str) -> bool:
        return False


def _rfd_if_auto(name: str) -> str:
    """Only `fit` chooses, and it looks at what the user gave. For all other code, auto is RFD."""
    return "rfd" if name == AUTO else name


class PretrainSettings(StageSettings):
    objective: Annotated[Name, AfterValidator(_rfd_if_auto)] = Field(AUTO, validate_default=True)
    """The pretraining objective, or `none` to train from scratch. It adds its own keys, and those
    of other objectives are ignored. With `auto`, `fit` [chooses](objectives.md#whether-to-pretrain)
    between `rfd` and `none`, and other verbs take `rfd`."""
    epochs: NonNegativeInt = 15
    """The number of passes over the rows. Large data gets [fewer](objectives.md#defaults). With 0
    the backbone stays random, which is the control of a [comparison](comparing.md)."""
    lr: PositiveFloat = 3e-3
    """AdamW's learning rate, for the dense layers."""
    table_lr: PositiveFloat = 0.3
    """Row-wise Adagrad's learning rate, for the tables."""
    table_decay: NonNegativeFloat = 0.02
    """The weight decay of the tables. At the full learning rate, every row shrinks by
    exp(-`table_decay`) in one pass over all training rows."""


HeadName = Literal["shared_bottom", "mmoe", "ple", "esmm"]
HEAD_SETTINGS = "finetune.head"
"""Every key that shapes the head for several labels starts with this."""


class FinetuneSettings(StageSettings):
    objective: Name = "click"
    """The finetuning objective. It adds its own keys, and those of other objectives are ignored."""
    epochs: NonNegativeInt = 10
    """The most passes over the labelled rows. With `--init-from`, 0 only grows the vocabulary."""
    lr: PositiveFloat = 1e-3
    """AdamW's learning rate, for the dense layers."""
    table_lr: PositiveFloat = 0.05
    """Row-wise Adagrad's learning rate, for the tables."""
    patience: PositiveInt = 4
    """Finetuning stops after this many epochs without a better validation AUC, and keeps the best
    epoch. If unset, a cosine schedule with `table_l2` runs to its end."""
    label_fraction: float = Field(1.0, gt=0, le=1)
    """The share of the training rows to finetune on. Pretraining uses them all."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """The dropout rate in finetuning. It overrules `model.dropout`, so that one pretrained backbone
    serves any rate."""
    reuse: Literal["blend", "weights"] | None = None
    """How a pretrained model, or one of another label, is [reused](reuse.md). `blend` keeps it
    frozen beside a new model, and `weights` trains it further under a new head, as MAP does. If
    unset, it is `blend`, [with exceptions](reuse.md#finetuning-the-weights)."""
    freeze: Literal["none", "embeddings", "interaction", "both"] = "none"
    """The part of the backbone that stays as pretraining left it."""
    side_inputs: Annotated[
        CommaList[Literal["statistics", "ranks"]] | None, OnWarmStart.FREE_IF_HEAD_IS_NEW
    ] = None
    """The [side inputs](models.md#side-inputs) that are added to the embeddings: `statistics`,
    `ranks`, both or none. Other models, and a `committee` with a frozen part, have none by
    default."""
    hide_values: bool | None = None
    """Whether training [hides values](models.md#new-values) as often as later validation rows hold
    new ones. Other models do not by default."""
    refit: Annotated[bool | None, OnResume.FREE] = None
    """Whether a model that was measured on the newest rows is then
    [trained again](splits.md#the-refit) with them. If unset, it is."""
    head: Annotated[HeadName, BeforeValidator(normal_name)] | None = None
    """The head for several labels. If unset, it is `shared_bottom`. In `esmm`, each label can only
    follow the one before it, as a conversion follows a click."""
    head_tower: CommaList[PositiveInt] | None = None
    """The hidden widths of each label's tower. If unset, there is one layer of 64, and an empty
    list makes the towers linear."""
    head_expert: Annotated[CommaList[PositiveInt], Field(min_length=1)] | None = None
    """The widths of the layers of each expert in `mmoe` and `ple`. If unset, there is one of
    128."""
    head_experts: int | None = Field(None, ge=1, le=64)
    """The number of experts. If unset, `mmoe` has 4, and `ple` has 2 for each label and 2 shared
    ones."""
    head_levels: int | None = Field(None, ge=1, le=16)
    """The number of extraction levels of `ple`. If unset, it has 2."""

    def freezes(self, part: str) -> bool:
        return self.freeze in (part, "both")


class MetricSettings(Settings):
    group_by: str | None = None
    """A field or any other column, such as the user or the impression, for GAUC: the mean of the
    AUCs within each of its values."""
    top_k: int | None = Field(None, ge=1, le=10_000)
    """The k of NDCG and recall at k, which are reported beside GAUC. If unset, it is 10."""
    time: str | None = None
    """The column of times or numbers by which the report orders the test rows. If unset, it is the
    one that they were split by, or else the first input with the role `time`."""
    slice_by: CommaList[str] | None = None
    """Fields or any other columns whose 100 commonest values each get their AUC and calibration in
    the report. Every other field has them for its 10 commonest."""
    importance_rows: Annotated[int, Field(ge=0, le=1 << 18)] | None = None
    """The number of test rows on which each field's permutation importance is measured, or 0 for
    none. If unset, the fields share a budget of a few percent of the training's work."""

    @property
    def columns(self) -> list[str]:
        """The columns that metrics read, which need not be inputs."""
        return list(filter(None, (self.group_by, self.time, *(self.slice_by or ()))))


class LogSettings(Settings):
    every_steps: PositiveInt = 100
    """The number of steps between logged lines. An epoch's last step is always logged."""


class CheckpointSettings(Settings):
    every_steps: PositiveInt | None = None
    """The number of steps between checkpoints, which are also saved by the clock."""
    every_minutes: PositiveFloat = 5
    """The minutes between checkpoints."""
    keep: PositiveInt = 2
    """The number of checkpoints to keep. Older ones are deleted."""


class Config(Settings):
    """All settings of a job. A rule on a section holds for each of its keys that has none."""

    seed: NonNegativeInt = 0
    """The seed of the initial weights, the order of rows, corruption and dropout."""
    batch_size: PositiveInt | None = None
    """The rows in a step, over all ranks. It need not be a multiple of the rank count. If unset,
    each stage's batch size [follows the data](objectives.md#defaults)."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The precision of the dense layers in training. `auto` is bf16 on GPUs from Ampere on, and on
    CPUs with bf16 instructions. Tables, evaluation and prediction are always fp32."""
    data: Annotated[DataSettings, OnWarmStart.FIXED] = DataSettings()
    model: Annotated[ModelSettings, OnWarmStart.FIXED] = ModelSettings()
    tables: TableSettings = TableSettings()
    pretrain: Annotated[PretrainSettings, OnWarmStart.FIXED] = PretrainSettings()
    finetune: Annotated[FinetuneSettings, OnResume.FREE_BEFORE_FINETUNING] = FinetuneSettings()
    checkpoint: Annotated[CheckpointSettings, OnResume.FREE] = CheckpointSettings()
    metrics: Annotated[MetricSettings, OnResume.FREE_BEFORE_FINETUNING] = MetricSettings()
    log: Annotated[LogSettings, OnResume.FREE] = LogSettings()

    @property
    def pretrains(self) -> bool:
        return self.pretrain.objective != NO_PRETRAINING

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages that `fit` runs with these settings."""
        return STAGES if self.pretrains else (FINETUNE,)

    def stage(self, stage: Stage) -> StageSettings:
        settings: StageSettings = getattr(self, stage.name)
        return settings

    def batch_size_of(self, stage: Stage) -> int:
        return self.stage(stage).batch_size or self.batch_size or 1024

    def flat(self) -> dict[str, Any]:
        """Return the settings that have a value, by dotted key."""
        return flatten(self.model_dump(mode="json", exclude_none=True))
