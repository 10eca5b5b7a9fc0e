"""Turning a failed, dead, frozen or unreachable peer into an error within a set time.

A collective's timeout cannot do that: it must outlast the longest wait for a healthy peer,
which is hours while one rank reads a large file. Nor does NCCL raise when a peer is gone.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from prectr.pipeline.errors import Interruption, UserError, abort, refusal

_BEAT_SECONDS = 1.0


class _Watchdog:
    """A thread on each rank meets the others every second, until one of them leaves."""

    def __init__(self, seconds: float) -> None:
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
        self._seconds, self._rank = seconds, dist.get_rank()
        self._leaving = threading.Event()
        self._own_failure: UserError | None = None
        self.news: UserError | None = None
        """What became of the other ranks, once it is known that one has gone."""
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def leave(self, error: BaseException | None) -> None:
        """Tell the other ranks. A rank that has failed does not wait long for them to listen."""
        self._own_failure = _for_peers(error, self._rank) if error else None
        self._leaving.set()
        self._thread.join(self._seconds / 4 + _BEAT_SECONDS if error else None)

    def _watch(self) -> None:
        lost = f"Rank {self._rank} lost contact with another rank"
        try:
            failures = self._beat_until_one_leaves()
        except RuntimeError:
            self.news = Interruption(f"{lost}, which died or was silent for {self._seconds:g} s.")
            if not self._own_failure:
                abort(self.news)
            return
        if failures[self._rank]:
            return
        failure = next(filter(None, failures), None)
        self.news = failure or Interruption(f"{lost}, which stopped.")
        # Most errors are raised on all ranks, so this one gets some time to leave in order.
        if failure and not self._leaving.wait(self._seconds / 4):
            abort(failure)

    def _beat_until_one_leaves(self) -> list[UserError | None]:
        """Return each rank's failure."""
        while True:
            is_leaving = self._leaving.wait(_BEAT_SECONDS)
            leavers = torch.tensor([int(is_leaving)])
            dist.all_reduce(leavers, group=self._group)
            if leavers.item():
                failures: list[Any] = [None] * self._group.size()
                own = self._own_failure if is_leaving else None
                dist.all_gather_object(failures, own, group=self._group)
                return failures


def _for_peers(error: BaseException, rank: int) -> UserError:
    """Return the error with which the other ranks stop. A user's mistake is theirs as well."""
    if isinstance(error, OSError) and error.strerror:
        return refusal(error)
    if isinstance(error, UserError):
        return error
    cause = str(error).strip().partition("\n")[0]
    return Interruption(f"Rank {rank} failed with {type(error).__name__}: {cause}".rstrip(": "))


@contextmanager
def watching(seconds: float) -> Iterator[None]:
    """End this rank within `seconds` of another's failure, whatever its main thread waits for."""
    watchdog = _Watchdog(seconds)
    try:
        yield
    except BaseException as error:
        watchdog.leave(error)
        # This is how a gloo collective reports a closed connection.
        if isinstance(error, RuntimeError) and watchdog.news:
            raise watchdog.news from error
        raise
    watchdog.leave(None)
