"""That the benchmark measures the stated work. Its speeds are not tested."""

import json

import pytest
from support import on_ranks

from prectr.benchmarks import throughput
from prectr.benchmarks.baseline import Baseline
from prectr.benchmarks.throughput import Benchmark
from prectr.benchmarks.workload import avazu_shape, write_rows
from prectr.pipeline.data.dataset import Rows
from prectr.pipeline.trainer import Trainer


def shrink(patch):
    patch.setattr(throughput, "BATCH_SIZE", 64)
    patch.setattr(throughput, "_GEMM", (64, 64, 64))


def test_the_data_has_avazu_s_shape():
    sizes = sorted(avazu_shape(4_400_000).sizes)
    assert (len(sizes), sum(sizes)) == (25, 4_400_000)
    assert sum(sizes[-2:]) > 0.99 * sum(sizes)


@pytest.mark.parametrize("objective", ["click", "rfd", "mfp"])
def test_the_baseline_does_the_trainer_s_work(tmp_path, world, monkeypatch, objective):
    shrink(monkeypatch)
    config, schema = Benchmark(objective, 1000, "fp32", 1, 1, True).config, avazu_shape(1000)
    rows = Rows.of(str(tmp_path), schema, write_rows(str(tmp_path), schema, 64))
    baseline = Baseline(config, objective, rows, world.device)
    trainer = Trainer(config, "finetune" if objective == "click" else "pretrain", schema, 64, world)

    def matrices(model):
        layers = (layer for layer in model.modules() if hasattr(layer, "in_features"))
        return sorted(tuple(layer.weight.shape) for layer in layers)

    assert matrices(baseline) == matrices(trainer.model)
    (ours,), first = trainer.train(trainer.stream(rows).epoch(0)), baseline.epoch().item()
    assert first == pytest.approx(ours.item(), rel=0.05)
    assert min(baseline.epoch().item() for _ in range(5)) < first


def test_bench_prints_one_json_object(prectr, monkeypatch):
    shrink(monkeypatch)
    command = ["bench", "--features", 1000, "--rounds", 1, "--steps", 2, "--json"]
    figures = json.loads(prectr(*command).out)
    ratio = figures["rows_per_s"] / figures["baseline_rows_per_s"]
    assert figures["speedup"] == pytest.approx(ratio, abs=0.02)
    assert min(figures["gemm_share"], figures["peak_rss_mb"]) > 0
    assert json.loads(prectr(*command, "--no-baseline").out)["baseline_rows_per_s"] is None


def bench(world):
    shrink(pytest.MonkeyPatch())
    return Benchmark("mfp", 100_000, "fp32", 1, 2, True).run(world)


def test_bench_on_two_ranks():
    figures = on_ranks(2, bench)[0]
    assert figures["ranks"] == 2
    assert figures["baseline_rows_per_s"] > 0
