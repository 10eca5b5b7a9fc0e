"""Reasons to save or stop that arise on one rank, and that all must act on at the same step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from prectr.pipeline.distributed.context import DistributedContext

_TIMED_CALLS = 64
_LONGEST_GAP_CALLS, _LONGEST_GAP_SECONDS = 16, 0.1


class SignalExchange:
    """Tell every rank of the flags that any rank has raised, at the same call.

    The ranks exchange their flags at each of the first calls, and later about ten times a second.
    They agree on the gap from the time that their calls took.
    """

    def __init__(self, context: DistributedContext) -> None:
        self._context = context
        self._asked: tuple[dist.Work | None, Tensor] | None = None
        self._calls, self._gap = 0, 1
        self._sent_call, self._sent_at = 0, time.monotonic()

    def poll(self, *flags: bool, at_once: bool = False) -> list[bool]:
        """Return whether any rank had raised each flag, which must stay raised until then.

        An exchange is read one call after it began, so that no step waits for it, unless it is
        asked for `at_once`. A call that reports a flag begins none, since its own flags are from
        before the caller acts on that.
        """
        self._calls += 1
        raised = self._receive() if self._asked else [False] * len(flags)
        if any(raised) or (not at_once and self._calls - self._sent_call < self._gap):
            return raised
        self._send(flags)
        return self._receive() if at_once else raised

    def _send(self, flags: tuple[bool, ...]) -> None:
        now = time.monotonic()
        per_call = (now - self._sent_at) / (self._calls - self._sent_call)
        self._sent_call, self._sent_at = self._calls, now
        highest, work = torch.from_numpy(np.array([*flags, per_call])), None
        if self._context.size > 1:
            group = self._context.control
            work = dist.all_reduce(highest, dist.ReduceOp.MAX, group, async_op=True)
        self._asked = work, highest

    def _receive(self) -> list[bool]:
        assert self._asked
        (work, highest), self._asked = self._asked, None
        if work:
            work.wait()
        *flags, per_call = highest.numpy()
        if self._calls > _TIMED_CALLS:
            fitting = _LONGEST_GAP_SECONDS / max(per_call, 1e-9)
            self._gap = int(np.clip(fitting, 1, _LONGEST_GAP_CALLS))
        return list(map(bool, flags))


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
