"""The memory of a step's activations, as measured on a few rows and a model without tables."""

import math
import weakref
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from prectr.modules.batch import Batch, BatchPosition
from prectr.modules.embedding.tables import named_tables
from prectr.modules.objective import Model
from prectr.modules.pretraining.bags import single_valued
from prectr.modules.schema import FIRST_VALUE, Schema
from prectr.pipeline.config.schema import Config
from prectr.pipeline.config.stage import Stage
from prectr.pipeline.distributed.context import has_fast_bf16
from prectr.pipeline.training.build import build_model

_ROWS = 16
_MOST_TIMES = 8
_EVALUATION_BYTES = {"cpu": 64 << 20, "cuda": 4 << 30}
"""An evaluation batch may take this much on all ranks together, or else what training takes.

Pretraining draws by the batch, whose size must thus not depend on the number of ranks.
"""
_measured: dict[str, "Activations"] = {}
"""A job asks for the same measurement when it checks, trains and evaluates a stage."""


class Activations(NamedTuple):
    """`training` and `evaluation` are the bytes that each row adds at the peak of a step."""

    training: int
    evaluation: int
    evaluation_batch_size: int
    """This is a multiple of the training batch, over all ranks."""

    def peak(self, batch_size: int, split_rows: int, ranks: int) -> int:
        """Return the bytes on one rank, for data of so many rows."""
        steps = (self.training, batch_size), (self.evaluation, self.evaluation_batch_size)
        return max(size * math.ceil(min(rows, split_rows) / ranks) for size, rows in steps)


def measure_activations(config: Config, stage: Stage, schema: Schema, device: str) -> Activations:
    """Measure a stage's model on the CPU, in the precision that it has on this kind of device."""
    fast = device == "cuda" or has_fast_bf16(torch.device("cpu"))
    bf16 = config.precision == "bf16" or (config.precision == "auto" and fast)
    counts = np.ones(FIRST_VALUE + 1, np.int32)
    fields = tuple(replace(field, counts=counts) for field in schema.fields)
    key = repr((config, stage.name, fields, schema.labels, device))
    if key not in _measured:
        small = replace(schema, fields=fields)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            model = without_tables(build_model(config, stage, small))
            training = _bytes_per_row(model.train(), small, bf16)
            evaluation = _bytes_per_row(model.eval(), small, False)
        batch_size = config.batch_size_of(stage)
        room = max(training * batch_size, _EVALUATION_BYTES[device])
        times = min(max(1, room // max(1, evaluation * batch_size)), _MOST_TIMES)
        if model.objective.scores(1)[0]:  # Its candidates, or their memory, follow from the batch.
            times = 1
        _measured[key] = Activations(training, evaluation, times * batch_size)
    return _measured[key]


class _Zeros(nn.Module):
    """This module stands in for a collection of tables, and looks up zeros."""

    def __init__(self, keys: list[str], width: int) -> None:
        super().__init__()
        self.keys, self.width = keys, width

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        shape = features.stride(), len(self.keys) * self.width
        rows = torch.zeros(shape, device=features.device(), requires_grad=True)
        return KeyedTensor(self.keys, [self.width] * len(self.keys), rows)


def without_tables(model: Model) -> Model:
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
    )


class _LiveBytes(TorchDispatchMode):
    """This mode lists, after each operator, the bytes that operators made and that still live."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.timeline: list[int] = []
        self._live = 0

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        self.timeline.append(self._live)
        return result

    def _add(self, size: int) -> None:
        self._live += size


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    return {storage.data_ptr(): storage for storage in storages}


def _bytes_per_row(model: Model, schema: Schema, bf16: bool) -> int:
    """Take a step on twice the rows too. The difference leaves out the weights' gradients."""
    timelines: list[list[int]] = []
    for rows in (_ROWS, 2 * _ROWS):
        with _LiveBytes() as meter, torch.set_grad_enabled(model.training):
            _step(model, blank_batch(schema, rows), bf16)
        model.zero_grad()
        timelines.append(meter.timeline)
    few, many = timelines
    return max(more - fewer for fewer, more in zip(few, many, strict=False)) // _ROWS


def _step(model: Model, batch: Batch, bf16: bool) -> None:
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = torch.stack(list(model(batch).losses.values())).sum()
    if model.training:
        loss.backward()
