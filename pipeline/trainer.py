"""The one trainer, for every objective, stage, rank count and device."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing

import torch
from torch import Tensor, nn
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

from prectr.modules.batch import Batch
from prectr.modules.objective import Outcome
from prectr.modules.sampling import derive_seed
from prectr.modules.schema import Schema
from prectr.pipeline.batch_norm import RunningStatistics
from prectr.pipeline.config import Config
from prectr.pipeline.data.dataset import Rows
from prectr.pipeline.data.stream import Stream
from prectr.pipeline.defaults import table_decay
from prectr.pipeline.errors import Diverged
from prectr.pipeline.metrics import ClickMetrics, field_rates
from prectr.pipeline.models import build_model
from prectr.pipeline.optimizers import Optimizer
from prectr.pipeline.schedules import Schedule
from prectr.pipeline.sharding import shard
from prectr.pipeline.world import World


class Trainer:
    """A stage's sharded model, with its optimizer and schedule, under TorchRec's pipeline."""

    def __init__(
        self, config: Config, stage: str, schema: Schema, rows_per_epoch: int, world: World
    ) -> None:
        self.config = config
        self.stage = stage
        self.world = world
        self.step = 0
        self.batch_size = config.batch_size_of(stage)
        self.steps_per_epoch = math.ceil(rows_per_epoch / self.batch_size)
        settings = config.stage(stage)
        seed = derive_seed(config.seed, stage, "tables")
        model = build_model(config, stage, schema)
        self.corruption = model.corruption
        self.sharded = shard(model, schema, config.tables, self.batch_size, seed, world)
        self.model: nn.Module = self.sharded.module
        all_rows = max(schema.rows, rows_per_epoch)
        steps_per_pass = math.ceil(all_rows / self.batch_size)
        decay = table_decay(config, stage, rows_per_epoch / all_rows, steps_per_pass)
        self.optimizer = Optimizer(
            self.model, settings, config.tables.optimizer, decay, self.batch_size
        )
        steps = max(1, settings.epochs) * self.steps_per_epoch
        self.schedule = Schedule(
            settings.schedule, steps, settings.plateau_epochs, settings.warmup_steps
        )
        self.statistics = RunningStatistics(self.model)
        self.bf16 = world.uses_bf16(config.precision)
        self.pipeline = TrainPipelineSparseDist(
            self.sharded,
            self.optimizer,
            world.device,
            pipeline_postproc=True,
            custom_model_fwd=self._forward,
        )
        on_gpu = world.device.type == "cuda"
        self._dropout = (
            torch.cuda.default_generators[world.device.index] if on_gpu else torch.default_generator
        )

    def stream(self, rows: Rows) -> Stream:
        seed = derive_seed(self.config.seed, self.stage, "rows")
        return Stream(rows, self.batch_size, seed, self.world.rank, self.world.size)

    def train(self, batches: Iterator[Batch]) -> Iterator[Tensor]:
        """Take a step for each batch, and yield this rank's loss, which stays on the device."""
        self.sharded.train()
        self._begin_step()
        for loss, _, _ in self._run(batches):
            self.step += 1
            self._begin_step()
            yield loss
        self.statistics.agree(self.world)

    @torch.no_grad()
    def evaluate(
        self, rows: Rows, after_batch: Callable[[Batch, Outcome], None] = lambda *_: None
    ) -> dict[str, float]:
        """AUC and logloss if the objective predicts clicks, and otherwise its loss and rates."""
        self.sharded.eval()
        total = torch.zeros((), dtype=torch.float64, device=self.world.device)
        tallies: dict[str, Tensor] = {}
        with closing(ClickMetrics()) as clicks:
            for loss, outcome, batch in self._run(self.stream(rows).epoch(0)):
                total += loss * batch.place.total / self.world.size
                if outcome.logits is not None:
                    real = batch.weights > 0
                    logits, labels = outcome.logits[real].cpu(), batch.labels[real].bool().cpu()
                    clicks.add(logits.numpy(), labels.numpy())
                for name, counts in (outcome.rates or {}).items():
                    tallies[name] = tallies.get(name, 0) + counts
                after_batch(batch, outcome)
            mean = self.finite(self.world.sum(total).item() / len(rows))
            if outcome.logits is None:
                return {"loss": mean, "rows": len(rows)} | field_rates(tallies, self.world)
            return clicks.result(self.world)

    def finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise Diverged(
                f"The {self.stage} loss is not finite ({loss}) by step {self.step}, so the run"
                f" stops. Lower {self.stage}.lr or {self.stage}.table_lr."
            )
        return loss

    def _begin_step(self) -> None:
        self.optimizer.factor = self.schedule.factor(self.step)
        self.statistics.begin(self.step)
        # Seeded anew for each step, so that a checkpoint needs no generator's state.
        key = self.config.seed, self.stage, "dropout", self.world.rank, self.step
        self._dropout.manual_seed(derive_seed(*key))

    def _run(self, batches: Iterator[Batch]) -> Iterator[tuple[Tensor, Outcome, Batch]]:
        if self.world.device.type == "cuda":
            batches = map(Batch.pin_memory, batches)
        while True:
            try:
                yield self.pipeline.progress(batches)
            except StopIteration:
                return

    def _forward(self, batch: Batch) -> tuple[Tensor, tuple[Tensor, Outcome, Batch]]:
        # Evaluation is in fp32, as prediction is, so that both give the same AUC.
        reduced = self.bf16 and self.sharded.training
        with torch.autocast(self.world.device.type, torch.bfloat16, enabled=reduced):
            outcome = self.sharded(batch)
        loss = torch.stack(list(outcome.losses.values())).sum()
        return loss, (loss.detach(), outcome, batch)
