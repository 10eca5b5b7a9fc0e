"""A stage's progress, for people and for programs."""

import json
import sys
import time
from collections.abc import Mapping
from types import TracebackType

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from torch.utils.tensorboard import SummaryWriter

from prectr.pipeline import storage
from prectr.pipeline.console import is_leader, say

METRICS = "metrics.jsonl"
EVENTS = "tensorboard"


class Reporter:
    """A bar on a terminal or plain lines in a log, metrics.jsonl, and TensorBoard events."""

    def __init__(self, folder: str, stage: str, total_steps: int) -> None:
        self._stage = stage
        self._total_steps = total_steps
        self._metrics = storage.join(folder, METRICS)
        self._events = SummaryWriter(storage.join(folder, EVENTS, stage)) if is_leader() else None
        self._bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}"),
            console=Console(stderr=True),
            disable=not (is_leader() and sys.stderr.isatty()),
            transient=True,
        )
        self._task = self._bar.add_task(stage, total=total_steps, status="")
        self._started = time.monotonic()

    def __enter__(self) -> "Reporter":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._events:
            self._events.close()

    def advance(self) -> None:
        self._bar.advance(self._task)

    def log(self, step: int, epoch: int, values: Mapping[str, float], ends_epoch: bool) -> None:
        if self._events is None:
            return
        seconds = round(time.monotonic() - self._started, 2)
        line = {"stage": self._stage, "step": step, "epoch": epoch, **values, "seconds": seconds}
        storage.append_line(self._metrics, json.dumps(line))
        for name, value in values.items():
            self._events.add_scalar(f"{self._stage}/{name}", value, step)
        shown = "  ".join(
            f"{value:,.0f} rows/s" if name == "rows_per_s" else f"{name} {value:.4f}"
            for name, value in values.items()
            if not name.endswith("lr")
        )
        self._bar.update(self._task, status=f"loss {values['loss']:.4f}")
        if ends_epoch or self._bar.disable:
            say(f"{self._stage}  epoch {epoch}  step {step}/{self._total_steps}  {shown}")
