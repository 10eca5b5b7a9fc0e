"""The loop that takes a stage from its first step, or its last checkpoint, to its saved weights."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from threading import Event
from typing import NamedTuple

import torch
from torch import Tensor

from prectr.pipeline.checkpoint.local_shards import local_shards
from prectr.pipeline.checkpoint.manifests import CHECKPOINTS, Weights
from prectr.pipeline.checkpoint.weights import save_weights
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.distributed.removal import remove_all
from prectr.pipeline.distributed.signals import SignalExchange, deferring_sigterm
from prectr.pipeline.errors import Terminated
from prectr.pipeline.io import storage
from prectr.pipeline.metrics.scored import Metrics
from prectr.pipeline.observability.metrics_logger import MetricsLogger
from prectr.pipeline.sharding.planner import describe_plan
from prectr.pipeline.training.checkpointer import Checkpointer
from prectr.pipeline.training.late_rows import copy_unknown_rows
from prectr.pipeline.training.side_inputs.value_shards import exact_tallies
from prectr.pipeline.training.trainer import Trainer

logger = logging.getLogger(__name__)


class Repeat(NamedTuple):
    """A stage that is trained again without validation rows, by the choices of its first time."""

    name: str
    """Its folder, and its name in the logs."""
    scores: Sequence[float]
    """Each epoch's validation score that first time, which a schedule may follow."""
    epochs: int


def run_stage(
    trainer: Trainer,
    train: Dataset,
    valid: Dataset | None,
    run: str,
    patience: int | None = None,
    finish: Callable[[Weights], Weights] = lambda kept: kept,
    repeat: Repeat | None = None,
) -> None:
    """Train, and save the model in the run's folder.

    With `patience`, the epoch that validates best is kept, and training stops after that many
    epochs without a better one. Without, the last is kept. `finish` may add to the manifest
    of the kept weights, before that marks the stage as finished.
    """
    context, stage = trainer.context, trainer.stage
    name = repeat.name if repeat else stage.name
    folder = storage.join(run, name)
    tables = describe_plan(trainer.sharded.plan)
    plan = {"format_version": 1, "ranks": context.size, "tables": tables}
    context.on_rank0(lambda: storage.write_json(storage.join(folder, "plan.json"), plan))
    logger.info(
        f"{name}: {trainer.config.stage(stage).objective} on {len(train):,} rows, {context.size}"
        f" x {context.device.type}, {'bf16' if trainer.bf16 else 'fp32'}"
    )
    with closing(Checkpointer(trainer, folder)) as checkpoints:
        loop = _Loop(trainer, train, run, checkpoints, repeat)
        with deferring_sigterm() as sigterm, loop.metrics_logger:
            kept = loop.run(valid, patience, sigterm)
            loop.metrics_logger.sync()
            checkpoints.wait()
            kept = finish(kept)
            context.on_rank0(lambda: kept.save(folder))
            remove_all([storage.join(folder, CHECKPOINTS)], context)
            checkpoints.drop_weights(but=kept)
    if any(context.all_gather(sigterm.is_set())):
        raise Terminated(f"Stopped by SIGTERM after {name}. The same command goes on from there.")


def keep_weights(trainer: Trainer, rows: Dataset, folder: str, epoch: int) -> Weights:
    """Write the model as it is now into the stage's folder, as that of an epoch."""
    trainer.optimizer.fold_scale()
    schema = rows.schema
    if rows.late:
        copy_unknown_rows(trainer.model, schema, rows.late, trainer.context)
    shards = [*local_shards(trainer.model), *exact_tallies(trainer.side_inputs)]
    if trainer.stage.keeps_optimizer_state:
        shards += list(trainer.optimizer.state(shards))
    kept = save_weights(shards, folder, schema.fingerprint, epoch, trainer.context)
    return kept.model_copy(update={"labels": schema.labels}) if trainer.stage.supervised else kept


def _validation_values(metrics: Metrics, suffix: str = "") -> dict[str, float]:
    names = (name for name in metrics if name not in ("rows", "labels"))
    return {f"valid_{name}{suffix}": metrics[name] for name in names}


class _Loop:
    def __init__(
        self,
        trainer: Trainer,
        rows: Dataset,
        run: str,
        checkpoints: Checkpointer,
        repeat: Repeat | None,
    ) -> None:
        self.trainer, self.rows, self.checkpoints = trainer, rows, checkpoints
        self.repeat, self.name = repeat, repeat.name if repeat else trainer.stage.name
        self.folder = storage.join(run, self.name)
        self.settings = trainer.config.stage(trainer.stage)
        self.progress = checkpoints.resume()
        self.epochs = repeat.epochs if repeat else self.settings.epochs
        steps = self.epochs * trainer.steps_per_epoch
        self.metrics_logger = MetricsLogger(
            run, self.name, steps, self.progress.lines, trainer.context
        )
        self._signals = SignalExchange(trainer.context)
        self._losses: list[Tensor] = []
        self._started = time.monotonic() - self.progress.seconds
        self._saved_at = self.progress.seconds

    def run(self, valid: Dataset | None, patience: int | None, sigterm: Event) -> Weights:
        trainer, progress, epochs = self.trainer, self.progress, self.epochs
        if not epochs:
            return self._keep(0)
        while True:
            self._train_epoch(sigterm)
            trained_at = self._seconds()
            metrics: Metrics = {}
            if valid:  # Its batches are few and large, so each asks for signals and waits.
                metrics = trainer.evaluate(valid, lambda *_: self._save_or_stop(sigterm, True))
            self._log(trained_at, metrics, ends_epoch=True)
            epoch = progress.epoch
            score = (
                metrics["auc"] if "auc" in metrics else -metrics.get("loss", progress.epoch_loss)
            )
            score = self.repeat.scores[epoch - 1] if self.repeat else score
            if progress.best is None or score > progress.best:
                progress.best, progress.best_epoch = score, epoch
            trainer.schedule.end_epoch(since_best=epoch - progress.best_epoch)
            if epoch == (progress.best_epoch if patience else epochs):
                self._keep(epoch)
            out_of_patience = patience and epoch - progress.best_epoch >= patience
            if progress.kept and (out_of_patience or epoch == epochs):
                if epoch < epochs:
                    logger.info(
                        f"{trainer.stage}: no better in {patience} epochs, so stopping early"
                    )
                if progress.kept.epoch != epoch:
                    logger.info(f"{trainer.stage}: keeping epoch {progress.kept.epoch}")
                return progress.kept
            progress.epoch, progress.epoch_loss = epoch + 1, 0.0
            progress.logged_at = self._seconds()

    def _train_epoch(self, sigterm: Event) -> None:
        trainer, epoch = self.trainer, self.progress.epoch
        config, last = trainer.config, epoch * trainer.steps_per_epoch
        skip = trainer.steps_per_epoch - (last - trainer.step)
        for loss in trainer.train(trainer.loader(self.rows).epoch(epoch, skip)):
            self._losses.append(loss)
            self.metrics_logger.advance(trainer.step)
            if trainer.step % config.log.every_steps == 0 and trainer.step < last:
                self._collect_losses()
                self._log(self._seconds(), {}, ends_epoch=False)
            every = config.checkpoint.every_steps
            if every and trainer.step % every == 0:
                self._save()
            self._save_or_stop(sigterm)
        self._collect_losses()

    def _save_or_stop(self, sigterm: Event, at_once: bool = False) -> None:
        """Save or stop if any rank got a signal, failed to save, or is due for a checkpoint."""
        trainer, period = self.trainer, self.trainer.config.checkpoint.every_minutes * 60
        overdue = self._seconds() - self._saved_at > period
        flags = sigterm.is_set(), self.checkpoints.failed, overdue
        stop, failed, due = self._signals.poll(*flags, at_once=at_once)
        if stop or due:
            self._save()
        if stop or failed:
            self.checkpoints.wait()
        if stop:
            raise Terminated(
                f"Stopped by SIGTERM, with a checkpoint at {self.name} step {trainer.step}."
                " The same command goes on from there."
            )

    def _save(self) -> None:
        self._collect_losses()  # This refuses to save a model that has diverged.
        self.metrics_logger.sync()
        self.progress.seconds = self._seconds()
        self.checkpoints.save(self.progress)
        self._saved_at = self._seconds()

    def _keep(self, epoch: int) -> Weights:
        kept = self.progress.kept = keep_weights(self.trainer, self.rows, self.folder, epoch)
        self.checkpoints.drop_weights(but=kept)
        return kept

    def _collect_losses(self) -> None:
        """Losses leave the device only here, so that other steps do not wait for it."""
        if self._losses:
            context = self.trainer.context
            means = context.all_reduce_sum(torch.stack(self._losses).double()) / context.size
            self.progress.losses += map(self.trainer.finite, means.tolist())
            self._losses = []

    def _log(self, trained_at: float, metrics: Metrics, ends_epoch: bool) -> None:
        trainer, progress = self.trainer, self.progress
        total, share = math.fsum(progress.losses), len(progress.losses) / trainer.steps_per_epoch
        values = {
            "loss": total / len(progress.losses),
            "lr": self.settings.lr * trainer.schedule.factor(trainer.step - 1),
            "rows_per_s": share * len(self.rows) / (trained_at - progress.logged_at),
        } | _validation_values(metrics)
        for number, of_label in enumerate(metrics.get("labels", {}).values()):
            values |= _validation_values(of_label, f"/{number}")
        self.metrics_logger.log(trainer.step, progress.epoch, values, self._seconds(), ends_epoch)
        progress.epoch_loss += total / trainer.steps_per_epoch
        progress.losses, progress.logged_at = [], self._seconds()
        progress.lines += 1

    def _seconds(self) -> float:
        """Return the seconds that the stage has taken, without work that a crash lost."""
        return time.monotonic() - self._started
