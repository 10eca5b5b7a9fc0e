"""Plans for clusters that are not here."""

import json

import numpy as np
import pytest
from support import QUICK, fit, on_ranks, settings

from prectr.modules.fields.base import Field
from prectr.modules.fields.multi_hot import MultiHotField
from prectr.modules.fields.sequence import SequenceField
from prectr.modules.schema import Schema
from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.sharding.planner import Cluster, plan_tables
from prectr.pipeline.training.build import build_model

GIB = 2**30
H100S = ["-j", "4x8", "--device", "H100", "--host-memory", "2000"]


@pytest.fixture
def plan(prectr):
    return lambda *arguments: json.loads(prectr("plan", *arguments, "--json").out)


def tables_of(stage):
    return [table for module in stage["tables"].values() for table in module.values()]


@pytest.mark.parametrize(
    ("more", "bytes_per_feature"),
    [
        ([], 32 * 4 + 4),
        (["tables.sharding=row_wise", "model.embedding_dim=128"], 128 * 4 + 4),
        (["tables.sharding=table_row_wise", "tables.communication=bf16"], 32 * 4 + 4),
        (["tables.optimizer=fused_adam", "model.embedding_dim=64"], 64 * 4 * 3),
        (["tables.optimizer=adamw"], 32 * 4 * 4),
        (["pretrain.objective=mfp"], (32 + 32 + 4) * 4 + 3 * 4),
    ],
    ids=str,
)
def test_a_billion_features_on_32_gpus(plan, more, bytes_per_feature):
    stage = plan("--features", "1e9", *H100S, *more)["stages"]["pretrain"]
    for table in tables_of(stage):
        assert set(table["ranks"]) <= set(range(32))
        ends = [shard["first_row"] + shard["rows"] for shard in table["shards"]]
        assert [shard["first_row"] for shard in table["shards"]] == [0, *ends][: len(ends)]
        if table["sharding"] == "table_row_wise":
            assert len({rank // 8 for rank in table["ranks"]}) == 1
    backbone = stage["tables"]["backbone.tables.bags"].values()
    rows = sum(shard["rows"] for table in backbone for shard in table["shards"])
    assert 1e9 - 26 * 4096 <= rows <= 1e9
    total = sum(rank["tables"] for rank in stage["ranks"])
    assert total == pytest.approx(1e9 * bytes_per_feature, rel=0.05)
    assert max(rank["device"] for rank in stage["ranks"]) <= 0.85 * 79 * GIB


@pytest.mark.parametrize("ranks", [2, 3])
def test_no_rank_gets_a_large_table_whole(plan, ranks):
    planned = plan("--features", "1e8", "--fields", "2", "-j", f"1x{ranks}", "--host-memory", "99")
    held = [rank["tables"] for rank in planned["stages"]["pretrain"]["ranks"]]
    assert max(held) < 1.05 * min(held)


def test_what_does_not_fit_is_said_and_host_memory_mends_it(plan, prectr, refused):
    job = ["--features", "4e8", "--device", "80", "--host-memory", "512", "model.embedding_dim=64"]
    reason = refused("plan", *job)
    assert "do not fit: their weights alone take 95.4 GiB" in reason
    assert "set tables.host_cache" in reason
    stage = plan(*job, "tables.host_cache=0.1")["stages"]["pretrain"]
    (rank,) = stage["ranks"]
    assert "fused_uvm_caching" in {table["kernel"] for table in tables_of(stage)}
    assert rank["device"] < 0.85 * 80 * GIB
    assert rank["device"] + rank["host"] > 95.4 * GIB
    assert "in host memory" in prectr("plan", *job, "tables.host_cache=0.1").out
    assert "do not fit" in refused("plan", *job, "tables.host_cache=0.1", "--host-memory", "16")


def test_the_plan_is_the_one_that_training_uses(plan, prectr, log, tmp_path):
    job = [*QUICK, "tables.replicate_up_to=20", "tables.placement.slot=row_wise"]
    on_ranks(2, fit, {"train": log}, tmp_path, job)
    planned = plan(tmp_path / "data", "-j", "1x2", *job)
    for stage, own in planned["stages"].items():
        assert own["tables"] == json.loads((tmp_path / stage / "plan.json").read_text())["tables"]
    (slot,) = (key for key, name in planned["fields"].items() if name == "slot")
    assert own["tables"]["backbone.tables.bags"][slot]["sharding"] == "row_wise"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either one prepared folder or --features"),
        (["nowhere"], "not a prepared folder"),
        (["--features", "many"], "invalid count"),
        (["--features", "30"], "each needs 2"),
        (["--features", "99", "-j", "0x1"], "NODESxRANKS"),
        (["--features", "99", "--device", "tpu"], "must be cpu, l4"),
        (["--features", "99", "--host-memory", "nan"], "positive number"),
        (["--features", "99", "tables.optimizer=fused_adam"], "only on GPUs"),
        (["--features", "99", "tables.placement.user=row_wise"], "no table of its own"),
        (["--features", "99", "--rows", "0"], "invalid count"),
        (["--features", "99", "--device", "80", "tables.exchange=distinct"], "only on CPUs"),
        (["--features", "99", "--bench", "a.json"], "Give --rows"),
        (["--features", "99", "--rows", "99", "--bench", "a.json"], "no such file"),
        (["--features", "99", "--rows", "99", "--bench", __file__], "holds no rates"),
        (["--features", "1e11", *H100S], "do not fit"),
    ],
    ids=str,
)
def test_mistakes(refused, arguments, cause):
    assert cause in refused("plan", *arguments)


@pytest.mark.parametrize(("features", "replicates_all"), [(4096, True), (100_000, False)])
def test_a_model_with_few_rows_needs_no_exchange_of_them(plan, features, replicates_all):
    stage = plan("--features", features, "-j", "1x2")["stages"]["pretrain"]
    assert (
        {table["sharding"] for table in tables_of(stage)} == {"data_parallel"}
    ) == replicates_all


@pytest.mark.parametrize("objective", ["rfd", "joint"])
def test_a_billion_features_on_16_gpus_share_one_sampler(plan, objective):
    planned = plan("--features", "1e9", "-j", "2x8", *H100S[2:], f"pretrain.objective={objective}")
    assert planned["batch_size"] == 16 * 2048
    for rank in planned["stages"]["pretrain"]["ranks"]:
        assert rank["sampling"] == 8 * 10**9 // 16
        assert rank["host"] < 2**20
        parts = [rank[name] for name in ("tables", "dense", "activations", "sampling")]
        assert min(parts) > 0
        assert rank["device"] == sum(parts)


def test_activations_are_counted_and_a_batch_that_they_outgrow_is_refused(plan, refused):
    job = ["--features", "1e4", "--fields", "10", "--device", "80", "pretrain.objective=none"]
    job += ["model.name=dnn", "model.hidden=1000,1000,1000", "precision=fp32", "model.dropout=0"]
    (rank,) = plan(*job, "model.batch_norm=false", "batch_size=1000000")["stages"]["finetune"][
        "ranks"
    ]
    # Backward needs each layer's output, and holds a gradient before and after one ReLU.
    assert rank["activations"] == pytest.approx(10**6 * 4 * (3 + 2) * 1000, rel=0.1)
    assert "Lower finetune.batch_size" in refused("plan", *job, "batch_size=8000000")


@pytest.mark.parametrize("kind", ["history", "bag"])
def test_a_table_is_priced_by_all_the_ids_that_a_row_looks_up_in_it(kind):
    """A rank's exchange buffers hold at least each id, and each row that comes back."""
    rows, counts, config = 100_000, np.full(100, 1000), settings(model__name="dnn")

    def buffers(length):
        listed = MultiHotField("tags", counts * length)
        if kind == "history":
            listed = SequenceField("items", counts * length, length=length, history=0, target=0)
        schema = Schema((Field("item", counts), listed), "", rows)
        model, cluster = build_model(config, FINETUNE, schema), Cluster(1, 1, "cuda", 80 * GIB, GIB)
        return plan_tables(model, schema, config.tables, rows, cluster, 0).device_bytes[0]

    assert buffers(51) - buffers(1) >= 50 * rows * (8 + 16 * 4 * (kind == "history"))
