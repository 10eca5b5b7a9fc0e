"""Spreading work over threads, for libraries that release the interpreter's lock."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from prectr.pipeline.io.access import is_remote

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 8
"""Threads are limited because each holds an item in memory."""


def in_threads(
    work: Callable[[T], R], items: Iterable[T], threads: int
) -> Generator[R, None, None]:
    """Yield results and raise errors in the items' order. Unlike Executor.map, this is lazy."""
    if threads == 1:
        yield from map(work, items)
        return
    started: deque[Future[R]] = deque()
    with ThreadPoolExecutor(min(threads, MAX_THREADS)) as pool:
        for item in items:
            started.append(pool.submit(work, item))
            if len(started) > min(threads, MAX_THREADS):
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def threads_for(paths: Sequence[str]) -> int:
    """Return how many small requests to these files should be under way at once."""
    return MAX_THREADS if len(paths) > 1 and is_remote(paths[0]) else 1
