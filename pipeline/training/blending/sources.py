"""A run's frozen sources together, and the stored blend of their probes with its own model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from prectr.modules.probe import Probe, Views
from prectr.modules.schema import Schema
from prectr.modules.side_inputs.key_index import State, within
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.dcp_storage import write_shards
from prectr.pipeline.checkpoint.local_shards import Shard
from prectr.pipeline.checkpoint.manifests import EPOCH, Weights
from prectr.pipeline.checkpoint.run_dir import RunDir, RunManifest
from prectr.pipeline.checkpoint.tensor_files import read_rows
from prectr.pipeline.config.schema import Config
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.sources import schema_for_scoring
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.training.blending.frozen import FrozenSource
from prectr.pipeline.training.blending.indicators import read_own


class Blend(NamedTuple):
    """A logit is the own model's times `scale`, plus `bias`, plus each source's probe.

    One more probe may follow, which reads the columns that no source has.
    """

    scale: Tensor
    bias: Tensor
    probes: Sequence[State]

    @classmethod
    def load(cls, folder: str) -> "Blend | None":
        weights = Weights.load(folder)
        state = {
            name: read_rows(folder, weights, name, 0, tensor.shape[0])
            for name, tensor in weights.tensors.items()
            if name.startswith(f"{state_names.BLEND}.")
        }
        probes: list[State] = []
        while probe := within(state, state_names.probe(len(probes))):
            probes.append(probe)
        own = within(state, state_names.BLEND)
        return cls(own["scale"], own["bias"], probes) if own else None

    def saved(self, folder: str, kept: Weights, context: DistributedContext) -> Weights:
        """Write the tensors beside the kept weights, and return a manifest of both."""
        state = {f"{state_names.BLEND}.{name}": getattr(self, name) for name in ("scale", "bias")}
        for number, probe in enumerate(self.probes):
            state |= {f"{state_names.probe(number)}.{name}": probe[name] for name in probe}
        shards = [Shard(n, t.contiguous(), 0, tuple(t.shape), True) for n, t in state.items()]
        index = write_shards(shards, folder, context.control, f"{EPOCH}{kept.epoch}/blend-")
        both = {"tensors": kept.tensors | index.tensors, "digests": kept.digests | index.digests}
        return context.on_rank0(lambda: kept.model_copy(update=both))


class Sources:
    """Every rank makes the same calls, and gets the same results."""

    def __init__(
        self, run: RunDir, config: Config, own: Schema, context: DistributedContext
    ) -> None:
        self.stored = context.on_rank0(lambda: RunManifest.load(run.folder).sources)
        self.schemas = schema_for_scoring(run.folder).sources
        """The schemas of those that have a vocabulary of their own."""
        self.frozen = [
            FrozenSource(source, run.folder, self.schemas.get(number, own), config, context)
            for number, source in enumerate(self.stored)
        ]

    def _read(
        self, number: int, rows: Dataset, probe: Probe, reduce: Callable[[Views], Tensor]
    ) -> Tensor:
        rows = replace(rows, hiding=None)
        if number == len(self.frozen):
            return read_own(rows, probe, reduce)
        rows = rows.of_source(number, self.schemas[number]) if number in self.schemas else rows
        return self.frozen[number].read(rows, probe, reduce)

    def views(self, rows: Dataset, probes: Sequence[State]) -> list[Views]:
        found, widths = [], list[int]()

        def joined(views: Views) -> Tensor:
            widths[:] = (view.shape[1] for view in views)
            return torch.cat(views, dim=1)

        for number, probe in enumerate(map(Probe, probes)):
            vectors = self._read(number, rows, probe, joined)
            found.append(Views(*vectors.split(widths, dim=1)))
        return found

    def probed(self, rows: Dataset, probes: Sequence[State]) -> Tensor:
        """Return the sum of the probes' outputs for each row."""
        parts = (self._read(n, rows, probe, probe) for n, probe in enumerate(map(Probe, probes)))
        return sum(parts, next(parts))
