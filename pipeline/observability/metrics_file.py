"""The names of a run's metric logs, and the reader of metrics.jsonl."""

import json
from typing import Any

from prectr.pipeline.io import storage

METRICS = "metrics.jsonl"
EVENTS = "tensorboard"


def logged_lines(run: str) -> list[dict[str, Any]]:
    """Return the lines of a run's metrics.jsonl, without a last line that a crash cut short."""
    path = storage.join(run, METRICS)
    lines = storage.read_text(path).splitlines(True) if storage.exists(path) else []
    return [json.loads(line) for line in lines if line.endswith("}\n") and line.startswith("{")]
