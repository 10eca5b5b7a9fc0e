"""The time that a planned job trains for, from the rates that `prectr bench` measured."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt, TypeAdapter

from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage


class Timing(BaseModel, allow_inf_nan=False):
    """What a duration needs of one point of the benchmark."""

    objective: str
    model: str
    dense_parameters: int
    features: int
    batch_size: PositiveInt
    ranks: PositiveInt
    device: str
    rows_per_s: PositiveFloat


def read_timings(path: str) -> list[Timing]:
    with suppress(ValueError, AttributeError, RecursionError):
        content = json.loads(storage.read_text(path))
        if timings := TypeAdapter(list[Timing]).validate_python(content.get("points", [content])):
            return timings
    raise UserError(f"{path} holds no rates. Write it with `prectr bench --json > {path}`.")


def duration(planned: dict[str, Any], timings: Sequence[Timing]) -> dict[str, Any]:
    """Return the seconds of the stages that `fit` runs, and sentences on what they rest on."""
    cluster, seconds, rests_on = planned["cluster"], 0.0, []
    for name, stage in planned["stages"].items():
        if not stage["in_fit"]:
            continue
        timing = _closest(timings, planned, stage)
        rate = timing.rows_per_s * cluster["ranks"] / timing.ranks
        seconds += stage["steps"] * stage["batch_size"] / rate
        rests_on.append(
            f"{name} takes {rate:,.0f} rows a second. `bench` measured {timing.rows_per_s:,.0f} for"
            f" {timing.objective} with {timing.model} and {timing.features:,} features, on"
            f" {timing.ranks} x {timing.device}."
        )
        if timing.ranks != cluster["ranks"]:
            rests_on.append(
                f"That rate is scaled in proportion to {cluster['ranks']} ranks, as if their"
                " exchanges cost the same."
            )
        compared = {
            "objective": (timing.objective, stage["objective"]),
            "model": (timing.model, planned["model"]),
            "device": (timing.device, cluster["device"]),
            "rows a rank in a step": (
                f"{math.ceil(timing.batch_size / timing.ranks):,}",
                f"{math.ceil(stage['batch_size'] / cluster['ranks']):,}",
            ),
        }
        if not math.isclose(timing.dense_parameters, stage["dense_parameters"], rel_tol=0.1):
            counts = timing.dense_parameters, stage["dense_parameters"]
            compared["dense parameters"] = f"{counts[0]:,}", f"{counts[1]:,}"
        if others := [f"{what} ({a}, not {b})" for what, (a, b) in compared.items() if a != b]:
            rests_on.append(f"It may be far off, since `bench` differed in {', '.join(others)}.")
    rests_on.append("Preparing, counting side inputs, evaluating and saving come on top.")
    return {"seconds": round(seconds, 1), "rests_on": rests_on}


def _closest(timings: Sequence[Timing], planned: dict[str, Any], stage: dict[str, Any]) -> Timing:
    cluster = planned["cluster"]

    def distance(timing: Timing) -> tuple[float, ...]:
        rows = timing.batch_size / timing.ranks / (stage["batch_size"] / cluster["ranks"])
        return (
            timing.device != cluster["device"],
            timing.model != planned["model"],
            timing.objective != stage["objective"],
            abs(math.log(timing.ranks / cluster["ranks"])),
            abs(math.log(rows)),
            abs(timing.features - planned["features"]),
        )

    return min(timings, key=distance)
