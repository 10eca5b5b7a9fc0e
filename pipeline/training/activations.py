"""The memory of a step's activations, as measured on a few rows and a model without tables."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from prectr.modules.batch import Batch, BatchPosition
from prectr.modules.embedding.tables import named_tables
from prectr.modules.events import Events
from prectr.modules.objective import TrainingModel
from prectr.modules.pretraining.bags import single_valued
from prectr.modules.schema import FIRST_VALUE, Schema
from prectr.modules.seats import Seats
from prectr.pipeline.config.schema import Config
from prectr.pipeline.config.stage import Stage
from prectr.pipeline.distributed.context import has_fast_bf16
from prectr.pipeline.sharding.live_bytes import bytes_per_row
from prectr.pipeline.training.build import build_model

_ROWS = 16
_MOST_TIMES = 8
_EVALUATION_BYTES = {"cpu": 64 << 20, "cuda": 4 << 30}
"""An evaluation batch may take this much on all ranks together, or else what training takes.

Pretraining draws by the batch, whose size must thus not depend on the number of ranks.
"""
_RANK_BYTES = {"cpu": 256 << 20, "cuda": 8 << 30}
"""Clicks are evaluated in this much on one rank, which may be far fewer than trained the model."""
_measured: dict[str, "Activations"] = {}
"""A job asks for the same measurement when it checks, trains and evaluates a stage."""


class Activations(NamedTuple):
    """`training` and `evaluation` are the bytes that each row adds at the peak of a step."""

    training: int
    evaluation: int
    evaluation_batch_size: int
    """A multiple of the training batch, over all ranks."""
    most_on_rank: int | None
    """The rows that one rank evaluates at once, where the result does not depend on the batch."""

    def evaluation_rows(self, ranks: int) -> int:
        whole = self.evaluation_batch_size
        return min(whole, ranks * (self.most_on_rank or whole))

    def peak(self, batch_size: int, split_rows: int, ranks: int) -> int:
        """Return the bytes on one rank, for data of so many rows."""
        steps = (self.training, batch_size), (self.evaluation, self.evaluation_rows(ranks))
        return max(size * math.ceil(min(rows, split_rows) / ranks) for size, rows in steps)


def measure_activations(config: Config, stage: Stage, schema: Schema, device: str) -> Activations:
    """Measure a stage's model on the CPU, in the precision that it has on this kind of device."""
    fast = device == "cuda" or has_fast_bf16(torch.device("cpu"))
    bf16 = config.precision == "bf16" or (config.precision == "auto" and fast)
    counts = np.ones(FIRST_VALUE + 1, np.int32)
    fields = tuple(replace(field, counts=counts) for field in schema.fields)
    key = repr((config, stage.name, fields, schema.labels, device))
    if key not in _measured:
        small, batch_size = replace(schema, fields=fields), config.batch_size_of(stage)
        rows = min(_ROWS, max(2, batch_size // 2))
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            model = without_tables(build_model(config, stage, small))
            training = _bytes_per_row(model.train(), small, rows, bf16)
            evaluation = _bytes_per_row(model.eval(), small, rows, False)
        room = max(training * batch_size, _EVALUATION_BYTES[device])
        times = min(max(1, room // max(1, evaluation * batch_size)), _MOST_TIMES)
        if model.objective.scores(1)[0]:  # Its candidates, or their memory, follow from the batch.
            times = 1
        most = max(1, _RANK_BYTES[device] // max(1, evaluation)) if stage.supervised else None
        _measured[key] = Activations(training, evaluation, times * batch_size, most)
    return _measured[key]


class _Zeros(nn.Module):
    """Stands in for a collection of tables, and looks up zeros."""

    def __init__(self, keys: list[str], width: int) -> None:
        super().__init__()
        self.keys, self.width = keys, width

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        shape = features.stride(), len(self.keys) * self.width
        rows = torch.zeros(shape, device=features.device(), requires_grad=True)
        return KeyedTensor(self.keys, [self.width] * len(self.keys), rows)


def without_tables(model: TrainingModel) -> TrainingModel:
    """Make a model run as it is, unsharded, by replacing its tables."""
    for tables in named_tables(model).values():
        tables.bags = _Zeros(tables.readout.keys, tables.padded_width)
    return model


def blank_batch(schema: Schema, rows: int) -> Batch:
    """Return a batch of the schema's shape, in which every value is missing."""
    return Batch(
        single_valued(schema.keys, torch.zeros(len(schema.fields), rows, dtype=torch.int64)),
        labels=torch.zeros(rows, len(schema.labels) or 1),
        shares=torch.full((rows,), 1 / rows),
        position=BatchPosition(0, 0, rows),
        numbers=torch.arange(rows),
        dense=torch.zeros(rows, schema.dense_width) if schema.dense_width else None,
        events=_blank_events(schema, rows) if schema.events else None,
    )


def _blank_events(schema: Schema, rows: int) -> Events:
    """No two rows share an event, which takes the most memory."""
    length = max(field.length for field in schema.events.values())
    users, counts = torch.arange(rows).repeat_interleave(length), torch.full((rows,), length)
    ids = torch.zeros(len(schema.events), len(users), dtype=torch.int64)
    seats = Seats.of_windows(np.arange(rows + 1), 1)
    return Events(ids, users.double(), users, counts.cumsum(0), counts, seats, length, len(users))


def _bytes_per_row(model: TrainingModel, schema: Schema, rows: int, bf16: bool) -> int:
    def step(rows: int) -> None:
        with torch.set_grad_enabled(model.training):
            _step(model, blank_batch(schema, rows), bf16)
        model.zero_grad()

    return bytes_per_row(step, rows)


def _step(model: TrainingModel, batch: Batch, bf16: bool) -> None:
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = torch.stack(list(model(batch).losses.values())).sum()
    if model.training:
        loss.backward()
