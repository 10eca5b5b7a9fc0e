"""`prectr bench`: the real trainer against the baseline, in alternating turns."""

import resource
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from prectr.benchmarks.baseline import Baseline
from prectr.benchmarks.workload import MIN_FEATURES, avazu_shape, write_rows
from prectr.pipeline.config import Config, make_config
from prectr.pipeline.console import say
from prectr.pipeline.data.dataset import Rows
from prectr.pipeline.errors import UserError
from prectr.pipeline.models import resolve
from prectr.pipeline.trainer import Trainer
from prectr.pipeline.world import World

BATCH_SIZE = 4096
_GEMM = (4096, 2048, 2048)


@dataclass(frozen=True)
class Benchmark:
    objective: str
    features: int
    precision: str
    rounds: int
    steps: int
    baseline: bool

    @property
    def config(self) -> Config:
        """MAP's DCNv2 for Avazu. Optimizers and schedules are the defaults."""
        settings = {
            "batch_size": BATCH_SIZE,
            "precision": self.precision,
            "model.name": "dcnv2",
            "model.embedding_dim": 16,
            "model.hidden": (1000, 1000, 1000),
            "model.cross_layers": 3,
            "model.dropout": 0,
            "model.batch_norm": False,
            "pretrain.objective": "mfp" if self.objective == "mfp" else "rfd",
            "pretrain.corrupt_ratio": 0.3,
            "pretrain.head_dim": 32,
            "pretrain.noise_samples": 25,
            "pretrain.epochs": self.rounds + 2,
            "finetune.epochs": self.rounds + 2,
        }
        return resolve(make_config(settings))

    def run(self, world: World) -> dict[str, Any]:
        if self.features < MIN_FEATURES or min(self.rounds, self.steps) < 1:
            raise UserError(f"--features must reach {MIN_FEATURES}, and --rounds and --steps 1.")
        schema = avazu_shape(self.features)
        with tempfile.TemporaryDirectory(prefix="prectr-") as scratch:
            folder, split = world.once(
                lambda: (scratch, write_rows(scratch, schema, self.steps * BATCH_SIZE)),
                per_host=True,
            )
            return self._measure(Rows.of(folder, schema, split), world)

    def _measure(self, rows: Rows, world: World) -> dict[str, Any]:
        config, stage = self.config, "finetune" if self.objective == "click" else "pretrain"
        trainer = Trainer(config, stage, rows.schema, len(rows), world)

        def ours(part: Rows = rows) -> None:
            """A turn is a whole epoch, so it pays for reading and for filling the pipeline."""
            last = deque(trainer.train(trainer.stream(part).epoch(trainer.step)), maxlen=1)
            trainer.finite(last[0].item())

        ours()
        # Taken before the baseline exists, since it shares this process.
        peak_kb = max(world.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
        with FlopCounterMode(display=False) as counter:
            ours(rows.share(1 / self.steps))
        flops = counter.get_total_flops() * self.steps
        baseline = None
        if self.baseline and world.rank == 0:
            baseline = Baseline(config, self.objective, rows, world.device)
            baseline.epoch()

        rates, baseline_rates, shares = [], [], []
        for turn in range(1, self.rounds + 1):
            seconds = _timed(ours, world)
            rates.append(len(rows) / seconds)
            shares.append(flops / seconds / _gemm_rate(trainer.bf16, world))
            if self.baseline:
                baseline_rates.append(len(rows) / _timed(lambda: _alone(baseline, world), world))
            against = f", baseline {baseline_rates[-1]:,.0f}" if baseline_rates else ""
            say(f"turn {turn} of {self.rounds}: {rates[-1]:,.0f} rows/s{against}")
        ratios = [a / b for a, b in zip(rates, baseline_rates, strict=False)]
        return {
            "objective": self.objective,
            "features": self.features,
            "device": world.device.type,
            "ranks": world.size,
            "threads": torch.get_num_threads(),
            "precision": "bf16" if trainer.bf16 else "fp32",
            **_summary("rows_per_s", rates, 0),
            **_summary("baseline_rows_per_s", baseline_rates, 0),
            **_summary("speedup", ratios, 2),
            **_summary("gemm_share", shares, 2),
            "peak_rss_mb": round(peak_kb / 1024),
        }


def _summary(name: str, values: list[float], digits: int) -> dict[str, Any]:
    if not values:
        return {name: None, f"{name}_range": None}
    spread = [round(min(values), digits), round(max(values), digits)]
    return {name: round(statistics.median(values), digits), f"{name}_range": spread}


def _alone(baseline: Baseline | None, world: World) -> None:
    """The baseline is one process, which gets the cores of every rank on its host."""
    if baseline is not None:
        threads = torch.get_num_threads()
        torch.set_num_threads(threads * world.ranks_on_host)
        baseline.epoch()
        torch.set_num_threads(threads)


def _timed(work: Callable[[], object], world: World) -> float:
    """Seconds on the slowest rank."""

    def settle() -> float:
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        world.sum(torch.zeros(1))
        return time.perf_counter()

    start = settle()
    work()
    return settle() - start


def _gemm_rate(bf16: bool, world: World) -> float:
    """FLOP/s of one rank on a large matrix product, while the others do the same."""
    rows, inner, columns = _GEMM
    dtype = torch.bfloat16 if bf16 else torch.float32
    left = torch.randn(rows, inner, dtype=dtype, device=world.device)
    right = torch.randn(columns, inner, dtype=dtype, device=world.device)
    product = torch.mm(left, right.T)
    seconds = min(_timed(lambda: torch.mm(left, right.T, out=product), world) for _ in range(3))
    return 2 * rows * inner * columns / seconds
