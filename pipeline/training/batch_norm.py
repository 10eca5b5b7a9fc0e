"""Keeping batch norm's running statistics fit to evaluate with."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.local_shards import Shard
from prectr.pipeline.distributed.context import DistributedContext


class RunningStatistics:
    """Average, synchronise and checkpoint the statistics of a model's batch norms."""

    def __init__(self, model: nn.Module) -> None:
        """The model must be in training mode, so that frozen layers can be told from the rest."""
        self._momenta = {
            layer: layer.momentum
            for layer in model.modules()
            if isinstance(layer, _BatchNorm) and layer.training and layer.momentum is not None
        }
        self._statistics = [
            statistic
            for layer in self._momenta
            for statistic in (layer.running_mean, layer.running_var)
            if statistic is not None
        ]

    def begin(self, step: int) -> None:
        """Average a stage's first steps equally, so that the starting values leave no trace.

        A variance starts at 1, and that of embeddings is near 1e-4. At the usual momentum it
        would take a hundred steps to fade, which is a small data set's whole run.
        """
        for layer, momentum in self._momenta.items():
            layer.momentum = max(momentum, 1 / (step + 1))

    def agree(self, context: DistributedContext) -> None:
        """Average the ranks' statistics, since all must evaluate the one model that is saved."""
        for statistic in self._statistics:
            # In float64 the mean of equal numbers is exact, so agreeing twice changes nothing.
            statistic.copy_(context.all_reduce_sum(statistic.double()) / context.size)

    def of_rank(self, context: DistributedContext) -> list[Shard]:
        """Return this rank's statistics for a checkpoint, in which each rank has one row."""
        name, rank, ranks = state_names.batch_statistics, context.rank, context.size
        return [
            Shard(name(i), statistic[None], rank, (ranks, len(statistic)), replicated=False)
            for i, statistic in enumerate(self._statistics)
        ]

    def of_all(self, ranks: int) -> list[Shard]:
        """Return empty tensors into which to load the statistics that `ranks` ranks saved."""
        shapes = ((ranks, len(statistic)) for statistic in self._statistics)
        return [
            Shard(state_names.batch_statistics(i), torch.empty(shape), 0, shape, replicated=True)
            for i, shape in enumerate(shapes)
        ]

    def restore(self, loaded: Sequence[Shard], context: DistributedContext) -> None:
        """Take this rank's saved statistics, or their mean if the number of ranks has changed."""
        for statistic, (_, rows, *_) in zip(self._statistics, loaded, strict=True):
            statistic.copy_(rows[context.rank] if len(rows) == context.size else rows.mean(0))
