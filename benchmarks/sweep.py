"""Several workloads, which take turns too, so that a machine's drift does not part them."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from prectr.benchmarks.remote import Remote
from prectr.benchmarks.throughput import Figures, Method, measuring
from prectr.benchmarks.workload import Workload

logger = logging.getLogger(__name__)


class Point(NamedTuple):
    work: Workload
    ranks: int | None
    """The number of ranks to start on this host. None takes those that torchx started, or one."""


def run(points: Sequence[Point], method: Method) -> list[Figures]:
    for point in points:
        point.work.check()
    if len(points) == 1 and points[0].ranks is None:
        with measuring(points[0].work, method) as measurement:
            for turn in range(1, method.rounds + 1):
                logger.info(f"turn {turn} of {method.rounds}: {measurement.turn()}")
            return [measurement.figures()]
    with ExitStack() as stack:
        remotes = [
            stack.enter_context(Remote("a sweep", partial(measuring, work, method), ranks or 1))
            for work, ranks in points
        ]
        for turn in range(1, method.rounds + 1):
            summaries = "; ".join(remote.call("turn") for remote in remotes)
            logger.info(f"turn {turn} of {method.rounds}: {summaries}")
        return [remote.call("figures") for remote in remotes]
