"""A stage's progress, for people and for programs."""

import io
import json
import logging
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.io import storage
from prectr.pipeline.io.record import numbered
from prectr.pipeline.observability.console import shows_progress_bar
from prectr.pipeline.observability.metrics_file import EVENTS, METRICS, logged_lines

logger = logging.getLogger(__name__)

_SHOWN = ("loss", "rows_per_s", "valid_loss", "valid_auc", "valid_logloss")


class MetricsLogger:
    """Show a progress bar or plain lines, and write metrics.jsonl and TensorBoard.

    Of the stage's earlier lines it keeps `lines`. The steps after those will be taken again.
    """

    def __init__(
        self, run: str, stage: str, total_steps: int, lines: int, group: RankGroup
    ) -> None:
        self._stage, self._total_steps, self._group = stage, total_steps, group
        self._files: list[storage.GrowingFile] = []
        group.on_rank0(lambda: self._open(run, lines))
        self._bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}"),
            console=Console(stderr=True),
            disable=not shows_progress_bar(),
            transient=True,
        )
        self._task = self._bar.add_task(stage, total=total_steps, status="")

    def _open(self, run: str, count: int) -> None:
        lines = logged_lines(run)
        kept = [line for line in lines if line["stage"] == self._stage][:count]
        lines = [line for line in lines if line["stage"] != self._stage] + kept
        folder = storage.join(run, EVENTS, self._stage)
        storage.remove(folder)
        events = [Event(file_version="brain.Event:2"), *map(_event, kept)]
        names = numbered(storage.join(folder, f"events.out.tfevents.{int(time.time())}"))
        events_file = next(path for path in names if not storage.is_taken(path))
        self._files = [
            storage.GrowingFile(storage.join(run, METRICS), b"".join(map(_json, lines))),
            storage.GrowingFile(events_file, b"".join(map(_record, events))),
        ]

    def __enter__(self) -> "MetricsLogger":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, step: int) -> None:
        self._bar.update(self._task, completed=step)

    def sync(self) -> None:
        """Make sure that every line so far has reached the run folder."""

        def send() -> None:
            for file in self._files:
                file.sync()

        self._group.on_rank0(send)

    def log(
        self, step: int, epoch: int, values: Mapping[str, float], seconds: float, ends_epoch: bool
    ) -> None:
        line = {"stage": self._stage, "step": step, "epoch": epoch, **values}
        line["seconds"] = round(seconds, 2)

        def append() -> None:
            metrics, events = self._files
            metrics.append(_json(line))
            events.append(_record(_event(line)))

        self._group.on_rank0(append)
        shown = "  ".join(
            f"{value:,.0f} rows/s" if name == "rows_per_s" else f"{name} {value:.4f}"
            for name, value in values.items()
            if name in _SHOWN
        )
        self._bar.update(self._task, status=f"loss {values['loss']:.4f}")
        if ends_epoch or self._bar.disable:
            logger.info(f"{self._stage}  epoch {epoch}  step {step}/{self._total_steps}  {shown}")


def _json(line: Mapping[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _event(line: Mapping[str, Any]) -> Event:
    event = Event(wall_time=time.time(), step=line["step"])
    for name, value in line.items():
        if name not in ("stage", "step", "epoch", "seconds"):
            event.summary.value.add(tag=f"{line['stage']}/{name}", simple_value=value)
    return event


def _record(event: Event) -> bytes:
    """Encode an event. TensorBoard's file writer runs in a thread that a full disk ends unseen."""
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()
