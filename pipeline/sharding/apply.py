"""Placing the tables where the plan has them, and drawing their first weights."""

import math
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.remote_device import _remote_device
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper, DistributedModelParallel
from torchrec.distributed.types import ShardingPlan

from prectr.modules.embedding.tables import dense_parameters, named_tables
from prectr.modules.objective import TrainingModel
from prectr.modules.pretraining.sampling import derive_seed, take_shares
from prectr.modules.schema import Schema
from prectr.pipeline.checkpoint.local_shards import drop_cached_rows, local_shards
from prectr.pipeline.config.schema import TableSettings
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.sharding.planner import Cluster, Sharder, plan_tables

_INIT_BLOCK_ROWS = 16_384
_BUCKET_BYTES = 25 << 20


def uses_ddp(model: nn.Module, ranks: int) -> bool:
    """Tell whether the dense gradients fill several of DDP's buckets.

    Only then can it send some of them during backward. Otherwise one all-reduce costs less.
    """
    trained = (weight for weight in dense_parameters(model).values() if weight.requires_grad)
    return ranks > 1 and sum(weight.nbytes for weight in trained) > _BUCKET_BYTES


class Parallelism(NamedTuple):
    """Where a model's tables lie, and what averages its dense gradients."""

    plan: ShardingPlan
    uses_ddp: bool


def plan_layout(
    model: TrainingModel,
    schema: Schema,
    settings: TableSettings,
    batch_size: int,
    activations: int,
    context: DistributedContext,
) -> Parallelism:
    """Plan for this job's ranks, on each of which a step's activations take so many bytes."""
    cluster = Cluster.of(context)
    plan = context.on_rank0(
        lambda: plan_tables(model, schema, settings, batch_size, cluster, activations).plan
    )
    return Parallelism(plan, uses_ddp(model, context.size))


def shard(
    model: TrainingModel,
    layout: Parallelism,
    settings: TableSettings,
    batch_size: int,
    seed: int | None,
    context: DistributedContext,
) -> DistributedModelParallel:
    """Place and initialise the model's tables, and replicate its dense layers.

    Without a `seed`, the caller loads the tables.
    """
    plan = layout.plan
    for table in (table for module_plan in plan.plan.values() for table in module_plan.values()):
        # The planner takes a rank's GPU to be its number within its node.
        for part in table.sharding_spec.shards if table.sharding_spec else []:
            rank = part.placement.rank()
            part.placement = _remote_device(f"rank:{rank}/{context.devices[rank]}")
    # Otherwise DDP regroups the gradients after the first steps. That changes the order in which
    # three or more ranks add them up, and so a resumed run would differ in its last bits.
    replicas = DefaultDataParallelWrapper(
        static_graph=False,
        find_unused_parameters=True,
        allreduce_comm_precision="bf16" if settings.communication == "bf16" else None,
    )
    sharded = DistributedModelParallel(
        model,
        device=context.device,
        plan=plan,
        sharders=[Sharder(settings, batch_size, context.device.type)],
        data_parallel_wrapper=replicas,
        init_data_parallel=layout.uses_ddp,
    )
    sharded.module.to(context.device)
    take_shares(sharded.module, context.rank, context.size, context.all_gather)
    if seed is not None:
        _initialise(sharded.module, seed)
    drop_cached_rows(sharded.module)
    return sharded


def _initialise(model: nn.Module, seed: int) -> None:
    """Draw each block of rows from a separate seed, so that no plan or rank count changes it."""
    for path, tables in named_tables(model).items():
        for name, rows, first, shape, _ in local_shards(tables):
            rows.zero_()
            if not tables.init_std:
                continue
            for start in range(
                first - first % _INIT_BLOCK_ROWS, first + len(rows), _INIT_BLOCK_ROWS
            ):
                generator = torch.Generator().manual_seed(derive_seed(seed, path, name, start))
                # torch draws 16 numbers at a time, so a short block starts as a whole one does.
                size = min(_INIT_BLOCK_ROWS, math.ceil((shape[0] - start) / 16) * 16)
                block = torch.randn(size, tables.width, generator=generator)
                low, high = max(start, first), min(start + _INIT_BLOCK_ROWS, first + len(rows))
                rows[low - first : high - first, : tables.width] = (
                    block[low - start : high - start] * tables.init_std
                )
