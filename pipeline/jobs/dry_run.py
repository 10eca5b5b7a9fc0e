"""`prectr plan`: the sharding and the memory of a job, on a cluster that is only described."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prectr.modules.fields.base import Field
from prectr.modules.schema import Schema
from prectr.pipeline.config.defaults import DataSize
from prectr.pipeline.config.labels import label_names
from prectr.pipeline.config.schema import Config
from prectr.pipeline.data.dataset import Prepared, open_splits
from prectr.pipeline.data.encoding.encoder import load_schema
from prectr.pipeline.data.readers.files import MAX_COLUMNS
from prectr.pipeline.distributed.hardware import GPU_GIB, job_shape, usable_memory
from prectr.pipeline.distributed.log_filters import quiet_libraries
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.sharding.memory import gib
from prectr.pipeline.sharding.planner import Cluster, describe_plan
from prectr.pipeline.training.preflight import plan_stage

MAX_RANKS = 4096
_SHOWN_TABLES = 12
_MANY_ROWS = 1 << 40


def described_cluster(j: str, device: str, host_gib: float | None) -> Cluster:
    """Return the cluster that the flags describe. An elastic job counts at its smallest."""
    nodes, _, per_node = job_shape(j)
    if nodes * per_node > MAX_RANKS:
        raise UserError(f"-j {j} is more than the {MAX_RANKS:,} ranks that can be planned.")
    if host_gib is not None and not 0 < host_gib < math.inf:
        raise UserError(f"--host-memory must be a positive number of GiB, not {host_gib}.")
    host = (int(host_gib * 2**30) if host_gib else usable_memory()) // per_node
    name = device.lower()
    if name == "cpu":
        return Cluster(nodes * per_node, per_node, "cpu", host, host)
    if name not in GPU_GIB and not (name.isdecimal() and int(name)):
        raise UserError(
            f"--device {quoted(device)} must be cpu, {', '.join(GPU_GIB)}, or a GPU's whole GiB."
        )
    return Cluster(nodes * per_node, per_node, "cuda", int(GPU_GIB.get(name, name)) << 30, host)


def described_schema(folders: Sequence[str], features: int | None, fields: int) -> Schema:
    """Load a prepared folder's schema, or make one up with so many features and fields."""
    if len(folders) + (features is not None) != 1:
        raise UserError("Give either one prepared folder or --features. See `prectr plan --help`.")
    if features is None:
        if not Prepared.is_in(folders[0]):
            raise UserError(f"{folders[0]} is not a prepared folder. Run `prectr prepare` first.")
        return load_schema(folders[0])
    if fields > MAX_COLUMNS or features < 2 * fields:
        raise UserError(f"--fields may be {MAX_COLUMNS:,} at most, and each needs 2 --features.")
    # As in a click log, a few fields hold nearly all features: each has half of the last one's.
    sizes = [2 + ((features - 2 * fields) >> (index + 1)) for index in range(1, fields)]
    counts = (np.broadcast_to(np.int32(1), size) for size in (features - sum(sizes), *sizes))
    return Schema(
        tuple(Field(f"f{i}", count) for i, count in enumerate(counts)), "", rows=_MANY_ROWS
    )


def with_labels(schema: Schema, folders: Sequence[str], config: Config) -> Schema:
    """Add the labels of the prepared folder, or else those that `data.label` names."""
    if folders:
        return replace(schema, labels=Prepared.load(folders[0]).labels)
    names = label_names(config.data.label, lambda _: False)
    return replace(schema, labels=tuple(names) if len(names) > 1 else ())


def described_size(folders: Sequence[str], gpus: int) -> DataSize:
    """Return the size of the prepared folder. Without one, the log is taken to be large."""
    return DataSize.of(open_splits(folders[0]), gpus) if folders else DataSize(_MANY_ROWS, 0, gpus)


@quiet_libraries()
def plan_job(config: Config, schema: Schema, cluster: Cluster) -> dict[str, Any]:
    """Plan each stage as training would, and refuse what does not fit. Sizes are in bytes."""
    described = {}
    for stage in config.stages:
        plan, footprint, device_bytes, host_bytes = plan_stage(config, stage, schema, cluster)
        on_host = footprint.counts if cluster.device == "cpu" else 0
        described[stage.name] = {
            "objective": config.stage(stage).objective,
            "batch_size": config.batch_size_of(stage),
            "tables": describe_plan(plan),
            "ranks": [
                {
                    "tables": tables,
                    "dense": footprint.dense + footprint.scores,
                    "activations": footprint.activations,
                    "sampling": footprint.samplers + on_host,
                    "device": tables + footprint.on_device + on_host,
                    "host": cached + footprint.counts - on_host,
                }
                for tables, cached in zip(device_bytes, host_bytes, strict=True)
            ],
        }
    fields = dict(zip(schema.keys, (field.name for field in schema.fields), strict=True))
    return {
        "format_version": 1,
        "cluster": cluster._asdict(),
        "batch_size": config.batch_size_of(config.stages[0]),
        "features": schema.features,
        "fields": fields,
        "stages": described,
    }


def as_text(planned: dict[str, Any]) -> Iterator[str]:
    cluster = Cluster(**planned["cluster"])
    yield (
        f"{planned['features']:,} features in {len(planned['fields'])} fields fit on"
        f" {cluster.ranks // cluster.ranks_per_node} x {cluster.ranks_per_node}"
        f" {'GPUs' if cluster.device == 'cuda' else 'CPU ranks'} of {gib(cluster.memory)}."
    )
    for stage, stage_plan in planned["stages"].items():
        batch_size = stage_plan["batch_size"]
        yield (
            f"\n{stage}: {stage_plan['objective']}, in batches of {batch_size:,} rows"
            f" ({math.ceil(batch_size / cluster.ranks):,} on each rank)\n"
        )
        yield from _tables(stage_plan["tables"], planned["fields"])
        columns = ["tables", "dense", "activations", "sampling", "device", "host"]
        columns = columns if cluster.device == "cuda" else columns[:-1]
        yield f"\n{'rank':>5}" + "".join(f"{name:>13}" for name in columns) + "  of the device"
        for rank, sizes in enumerate(stage_plan["ranks"]):
            shown = "".join(f"{gib(sizes[name]):>13}" for name in columns)
            yield f"{rank:>5}{shown}{sizes['device'] / cluster.memory:>15.0%}"


def _tables(plan: dict[str, Any], fields: dict[str, str]) -> Iterator[str]:
    tables = [
        (f"{path.removesuffix('.bags')} {fields.get(name, name)}", table)
        for path, module_plan in plan.items()
        for name, table in module_plan.items()
    ]
    tables.sort(key=lambda named: -_rows(named[1]))
    shown = [named for named in tables[:_SHOWN_TABLES] if _rows(named[1])]
    for name, table in shown:
        ranks = table["ranks"]
        place = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {min(ranks)} to {max(ranks)}"
        cached = ", in host memory" if table["kernel"].endswith("caching") else ""
        yield f"{name:<36}{_rows(table):>15,} rows  {table['sharding']}, {place}{cached}"
    if rest := Counter(table["sharding"] for _, table in tables[len(shown) :]):
        yield "Smaller tables: " + ", ".join(f"{n} {sharding}" for sharding, n in rest.items())


def _rows(table: dict[str, Any]) -> int:
    """Return the rows in a table's shards, or 0 for a replicated table, which has none."""
    return sum(shard["rows"] for shard in table["shards"])
