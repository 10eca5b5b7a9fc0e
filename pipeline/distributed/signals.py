"""Reasons to save or stop that arise on one rank, and that all must act on at the same step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from prectr.pipeline.distributed.context import DistributedContext


class SignalExchange:
    """The exchange tells every rank of the flags that any rank has raised, one step later."""

    def __init__(self, context: DistributedContext) -> None:
        self._context = context
        self._asked: tuple[dist.Work | None, Tensor] | None = None

    def poll(self, *flags: bool) -> list[bool]:
        """Send this rank's flags, and return whether any rank raised each at the previous call.

        The answer lags by one call so that no step waits for it.
        """
        raised = [False] * len(flags)
        if self._asked:
            work, counts = self._asked
            if work:
                work.wait()
            raised = counts.bool().tolist()
        counts, work = torch.tensor(flags, dtype=torch.int32), None
        if self._context.size > 1:
            work = dist.all_reduce(counts, group=self._context.control, async_op=True)
        self._asked = work, counts
        return raised


@contextmanager
def deferring_sigterm() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets. Only the main thread can catch the signal."""
    received = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    before = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, before)
