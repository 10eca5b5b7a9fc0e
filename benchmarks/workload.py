"""The benchmark's work: the papers' settings or `fit`'s, on long-tailed ids or a user's data."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from prectr.modules.fields.base import Field
from prectr.modules.objectives import OBJECTIVES
from prectr.modules.schema import Schema
from prectr.modules.side_inputs.key_index import State
from prectr.pipeline.config.defaults import DataSize
from prectr.pipeline.config.registry import choose, find_interaction
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.config.schema import Config, normal_name
from prectr.pipeline.config.stage import PRETRAIN, STAGES, Stage
from prectr.pipeline.data.dataset import Dataset, Prepared, open_splits
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.distributed.group import SINGLE_PROCESS, RankGroup
from prectr.pipeline.errors import UserError
from prectr.pipeline.jobs.planning.log import PlannedSplit, write_long_tailed
from prectr.pipeline.jobs.planning.model_sizes import counted_side_inputs
from prectr.pipeline.training.trainer import Trainer

MIN_FEATURES, AVAZU_FEATURES = 100, 4_400_000
_AVAZU_ROWS, _FRAPPE_ROWS = 32_000_000, 202_027
_AVAZU_SMALL = (
    *(7, 10, 24, 2, 7, 7, 4000, 6000, 25, 7000, 500, 30),
    *(7000, 5, 4, 2500, 8, 9, 430, 4, 68, 170, 60),
)
_TERABYTE = (
    *[32] * 13,
    *(40_000_000, 39_060, 17_295, 7424, 20_265, 3, 7122, 1543, 63, 40_000_000, 3_067_956),
    *(405_282, 10, 2209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000),
    *(590_152, 12_973, 108, 36),
)
"""Criteo Terabyte has 13 numbers, which are in buckets here, and these categories in MLPerf."""
_FRAPPE = (957, 4082, 7, 7, 2, 3, 2, 9, 80, 233)

OF_THE_PAPERS = ("rfd", "mfp", "joint", "mf4uip", "scarf", "click", "cl4ctr")
"""Only these objectives have a baseline to be measured against."""
_MAP = {"batch_size": 4096, "model.name": "dcnv2", "model.embedding_dim": 16}
_CL4CTR = {"batch_size": 1024, "model.name": "fm", "model.embedding_dim": 64}
_LAYERS = {"hidden": (1000, 1000, 1000), "cross_layers": 3, "dropout": 0, "batch_norm": False}
_HEADS = {"pretrain.corrupt_ratio": 0.3, "pretrain.head_dim": 32, "pretrain.noise_samples": 25}


def _long_tailed(sizes: Sequence[int], rows: int) -> Schema:
    fields = []
    for index, size in enumerate(sizes):
        expected = np.diff(np.log(np.arange(1, size + 2))) * (rows / np.log(size + 1))
        fields.append(Field(f"field{index}", np.ceil(expected).astype(np.int32)))
    return Schema(tuple(fields), f"benchmark-{sum(sizes)}", rows)


def _two_large(small: Sequence[int], features: int) -> list[int]:
    small = [max(2, min(size, features // 100)) for size in small]
    rest = features - sum(small)
    return [*small, rest // 5, rest - rest // 5]


def avazu_shape(features: int) -> Schema:
    """Return a schema of 25 fields, of which two hold nearly all features."""
    return _long_tailed(_two_large(_AVAZU_SMALL, features), _AVAZU_ROWS)


def frappe_shape(features: int | None) -> Schema:
    return _long_tailed(_two_large(_FRAPPE[2:], features) if features else _FRAPPE, _FRAPPE_ROWS)


def terabyte_shape(most_rows: int = 1 << 30) -> Schema:
    """Return a schema of 39 fields and 204M features, unless each table is cut to `most_rows`."""
    counts = (np.broadcast_to(np.int32(1), min(size + 2, most_rows)) for size in _TERABYTE)
    return Schema(tuple(Field(f"field{i}", c) for i, c in enumerate(counts)), "benchmark", 10**9)


@dataclass(frozen=True)
class Workload:
    """An objective with its settings and its data.

    The user's settings override the paper's on synthetic rows. Real data, and the default model,
    which is in neither paper, have the settings that `fit` would choose.
    """

    objective: str
    overrides: Mapping[str, Any] = field(default_factory=dict)
    features: int | None = None
    data: str | None = None
    """The path of a prepared folder, or None for synthetic rows."""
    gpus: int = 0

    @property
    def stage(self) -> Stage:
        stages = {name: stage for stage in STAGES for name in OBJECTIVES[stage.name]}
        measured = {name: stage for name, stage in stages.items() if name in OF_THE_PAPERS}
        return choose("--objective", self.objective, measured)

    @cached_property
    def config(self) -> Config:
        settings = {**self.overrides, f"{self.stage}.objective": self.objective}
        if self.data:
            size = DataSize.of(open_splits(self.data), self.gpus)
            return resolve(settings).with_data(size).config
        if normal_name(settings.get("model.name")) == Config().model.name:
            schema = self._synthetic_schema()
            size = DataSize.of({"train": PlannedSplit(schema.rows, schema)}, self.gpus)
            return resolve(settings).with_data(size).config
        settings = (_CL4CTR if self.objective == "cl4ctr" else _MAP) | _HEADS | settings
        model_keys = find_interaction(normal_name(settings["model.name"])).Config.model_fields
        layers = {f"model.{key}": value for key, value in _LAYERS.items() if key in model_keys}
        return resolve(layers | settings).config

    @property
    def batch_size(self) -> int:
        return self.config.batch_size_of(self.stage)

    def check(self) -> None:
        """Refuse a mistake in the flags or the settings, without building anything."""
        if self.data and self.features:
            raise UserError("Give either a prepared folder or --features, and not both.")
        if self.data and not Prepared.is_in(self.data):
            raise UserError(f"{self.data} is not a prepared folder. Run `prectr prepare` first.")
        if self.features and not MIN_FEATURES <= self.features <= 1e9:
            raise UserError(f"--features must lie between {MIN_FEATURES} and a billion.")
        _ = self.config

    def rows(self, steps: int, scratch: str, context: DistributedContext) -> Dataset:
        """Return the rows for so many steps, or all of the user's data if it has fewer."""
        count = steps * self.batch_size
        if self.data:
            train = open_splits(self.data)["train"]
            train = train.with_moments() if self.stage.supervised else train
            return train.share(min(1, count / len(train)))
        schema = self._synthetic_schema()
        folder, split = context.on_rank0(
            lambda: (scratch, write_long_tailed(scratch, schema, count)), per_host=True
        )
        return Dataset.of(folder, schema, split)

    def side_inputs(self, rows: Dataset, group: RankGroup = SINGLE_PROCESS) -> State:
        """Count the side inputs that `fit` would, on the user's data or else on these rows."""
        if not (self.stage.supervised and self.config.finetune.side_inputs):
            return {}
        splits = open_splits(self.data) if self.data else {"train": rows}
        return counted_side_inputs(self.config, splits, group=group)

    def _synthetic_schema(self) -> Schema:
        if self.objective == "cl4ctr":
            return frappe_shape(self.features)
        return avazu_shape(self.features or AVAZU_FEATURES)


def train_briefly(context: DistributedContext) -> None:
    """Take two small steps through every library that training needs."""
    schema, config = avazu_shape(MIN_FEATURES), resolve({"batch_size": 16}).config
    with tempfile.TemporaryDirectory(prefix="prectr-") as folder:
        rows = Dataset.of(folder, schema, write_long_tailed(folder, schema, 32))
        trainer = Trainer(config, PRETRAIN, schema, len(rows), context)
        for loss in trainer.train(trainer.loader(rows).epoch(0)):
            trainer.finite(loss.item())
