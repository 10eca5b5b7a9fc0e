"""Sharing work among ranks, in a way that needs no torch while there is only one."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from prectr.pipeline.errors import UserError, system_refusals
from prectr.pipeline.io.threads import in_threads

T = TypeVar("T")
R = TypeVar("R")

TIMEOUT = "PRECTR_TIMEOUT"
GRACE_SECONDS = 30
"""Kubernetes and Slurm kill a job this long after SIGTERM, unless they are set up otherwise."""


def peer_timeout() -> float:
    """Return the seconds of silence after which a rank counts as dead."""
    text = os.environ.get(TIMEOUT, "120")
    if not text.isdecimal() or int(text) < 2:
        raise UserError(f"The timeout ({TIMEOUT}) must be 2 or more whole seconds, not {text}.")
    return float(text)


@dataclass(frozen=True)
class RankGroup:
    """A single process. `DistributedContext` extends it to any number of ranks."""

    rank: int
    hosts: Sequence[str]
    """Each rank's host."""

    @property
    def size(self) -> int:
        return len(self.hosts)

    @property
    def ranks_on_host(self) -> int:
        return self.hosts.count(self.hosts[self.rank])

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        return [value]

    def add_up(self, array: Any) -> None:
        """Put the sum of all ranks' contiguous NumPy arrays in the place of each."""

    def exchange(self, rows: Any, counts: list[int]) -> Any:
        """Send each rank in turn so many of a NumPy array's rows, and return those received."""
        return rows

    def on_all_ranks(self, work: Callable[[], T]) -> list[T]:
        """Run on every rank and share the results. A user's error on any is raised on all."""
        try:
            with system_refusals():
                output: T | UserError = work()
        except UserError as error:
            output = error
        results = []
        for result in self.all_gather(output):
            if isinstance(result, UserError):
                raise result
            results.append(result)
        return results

    def on_rank0(self, work: Callable[[], T], per_host: bool = False) -> T:
        """Run on rank 0, or on the first rank of each host, and share the result."""
        leader = self.hosts.index(self.hosts[self.rank]) if per_host else 0
        return self.on_all_ranks(lambda: [work()] if self.rank == leader else [])[leader][0]

    def local_share(self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's contiguous slice, so that the lowest rank has the first error."""
        count = len(items)
        return items[count * self.rank // self.size : count * (self.rank + 1) // self.size]

    def in_turns(self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's share of items whose work differs along them. Rank 0 takes last."""
        return items[self.size - 1 - self.rank :: self.size]

    def map_sharded(self, work: Callable[[T], R], items: Sequence[T], threads: int = 1) -> list[R]:
        """Work on each item on one rank, and share the results in the items' order."""
        shares = self.on_all_ranks(lambda: list(in_threads(work, self.local_share(items), threads)))
        return [result for share in shares for result in share]


SINGLE_PROCESS = RankGroup(0, ("",))
