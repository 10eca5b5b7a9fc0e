"""Turning a dead, frozen or unreachable peer into an error within a set time.

A collective's timeout cannot do that: it must outlast the longest wait for a healthy peer,
which is hours while one rank reads a large file.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from prectr.pipeline.errors import Interruption, abort

_BEAT_SECONDS = 1.0


@contextmanager
def watching(seconds: float) -> Iterator[None]:
    """A thread on each rank meets the others every second, until one of them leaves."""
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
    leaving, peer_left = threading.Event(), threading.Event()
    lost = f"Rank {dist.get_rank()} lost contact with another rank"

    def watch() -> None:
        while True:
            is_leaving = leaving.wait(_BEAT_SECONDS)
            leavers = torch.tensor([int(is_leaving)])
            try:
                dist.all_reduce(leavers, group=group)
            except RuntimeError:
                abort(Interruption(f"{lost}, which died or was silent for {seconds:g} s."))
            if leavers.item():
                if not is_leaving:
                    peer_left.set()
                return

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    except RuntimeError as error:  # This is how a collective reports a closed connection.
        if peer_left.is_set():
            raise Interruption(f"{lost}, which stopped.") from error
        raise
    finally:
        leaving.set()
        thread.join()
