"""The first process of `prectr serve`. It keeps the workers alive, and hands them new models.

It imports every library and then forks, so the workers share that memory. It never computes, since
a process with threads cannot fork safely: a child of its own copies and checks each model.
"""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import NamedTuple

import torch

from prectr.pipeline.errors import UserError, quoted, system_refusals
from prectr.pipeline.io import storage
from prectr.pipeline.serving.server.limits import MAX_WORKERS
from prectr.pipeline.serving.server.metrics import SWAPS, ModelCounts, ServerCounts
from prectr.pipeline.serving.server.snapshot import Snapshot, take_snapshot
from prectr.pipeline.serving.server.source import State, state_of
from prectr.pipeline.serving.server.worker import (
    BACKLOG,
    COMMIT,
    DISCARD,
    FINISH_SECONDS,
    LOADED,
    work,
)

logger = logging.getLogger(__name__)

_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.5, 15
_RETRY_SECONDS = 300
"""A refused model that has not changed is tried again this late, in case the disk was full."""
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT


class _Stopped(Exception):
    """A signal asked the server to stop."""


class _Child(NamedTuple):
    process: BaseProcess
    pipe: Connection


class _Held(NamedTuple):
    """A snapshot's files last until its `files` are closed."""

    snapshot: Snapshot
    files: ExitStack


def serve(path: str, host: str, port: int, workers: int, allow_import: bool) -> None:
    """Serve the model at the path, and each later one, until SIGTERM or SIGINT."""
    if workers > MAX_WORKERS:
        raise UserError(f"--workers may be at most {MAX_WORKERS}. Start one for each core.")
    with _listening(host, port) as listener, _stop_signals() as alarm, suppress(_Stopped):
        _Supervisor(path, allow_import, workers, listener, alarm).run()


@contextmanager
def _listening(host: str, port: int) -> Iterator[socket.socket]:
    """Take the port at once, but refuse connections until a model is ready."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
        except (OSError, OverflowError, TypeError) as error:
            cause = getattr(error, "strerror", None) or str(error).rstrip(".")
            raise UserError(
                f"Cannot listen on {quoted(host)}, port {port}: {cause}. Choose another --host or"
                " --port."
            ) from error
        yield listener


@contextmanager
def _stop_signals() -> Iterator[socket.socket]:
    """Yield a socket that becomes readable when a signal asks the server to stop."""
    alarm, bell = socket.socketpair()

    def ring(number: int, frame: FrameType | None) -> None:
        bell.send(b"!")

    before = [signal.signal(number, ring) for number in _STOP_SIGNALS]
    try:
        with alarm, bell:
            yield alarm
    finally:
        for number, handler in zip(_STOP_SIGNALS, before, strict=True):
            signal.signal(number, handler)


class _Supervisor:
    def __init__(
        self,
        path: str,
        allow_import: bool,
        workers: int,
        listener: socket.socket,
        alarm: socket.socket,
    ) -> None:
        self._path, self._allow_import, self._size = path, allow_import, workers
        self._listener, self._alarm = listener, alarm
        self._counts, self._workers = ServerCounts(workers), dict[int, _Child]()
        self._held: _Held

    def run(self) -> None:
        torch.set_num_threads(1)
        tried = state_of(self._path)
        self._held = self._take(tried)
        gc.freeze()  # A worker's collector would otherwise touch, and so copy, every shared page.
        try:
            for number in range(self._size):
                self._start(number)
            if any(self._answer(worker) != LOADED for worker in self._workers.values()):
                raise UserError(f"A worker could not load {self._path}.")
            self._listener.listen(BACKLOG)
            host, port = self._listener.getsockname()[:2]
            address = f"[{host}]" if ":" in host else host
            logger.info(f"Serving {self._held.snapshot.name} at http://{address}:{port}")
            self._watch(tried)
        finally:
            self._stop_workers()
            self._held.files.close()

    def _watch(self, tried: State) -> None:
        seen, retry_at = tried, float("inf")
        period = _REMOTE_POLL_SECONDS if storage.is_remote(self._path) else _POLL_SECONDS
        while True:
            self._wait([worker.process.sentinel for worker in self._workers.values()], period)
            self._keep_workers_alive()
            before, seen = seen, state_of(self._path)
            # A folder that still changes is being written.
            if seen == before and (seen != tried or time.monotonic() > retry_at):
                tried = seen
                retry_at = float("inf") if self._swap(seen) else time.monotonic() + _RETRY_SECONDS

    def _swap(self, state: State) -> bool:
        old = self._held.snapshot
        try:
            with system_refusals():
                new = self._take(state)
            self._hand_out(new)
        except UserError as error:
            self._counts.swaps[SWAPS.index("refused")] += 1
            logger.warning(f"The new model is refused, and {old.name} goes on. {error}")
            return False
        self._counts.swaps[SWAPS.index("done")] += 1
        if added := [name for name in new.snapshot.columns if name not in old.columns]:
            logger.warning(f"Requests must now also have {', '.join(map(quoted, added))}.")
        logger.info(f"Serving {new.snapshot.name} in place of {old.name}")
        return True

    def _take(self, state: State) -> _Held:
        """Have a child take a snapshot, so that even a crash on a damaged file harms nothing."""
        with ExitStack() as files:
            folder = tempfile.TemporaryDirectory("", "prectr-serve-", ignore_cleanup_errors=True)
            copy = storage.join(files.enter_context(folder), "model")
            child = self._fork(partial(_copy_model, state[0], copy, self._allow_import))
            try:
                answer = self._answer(child)
            finally:
                child.process.kill()
                child.process.join()
                child.pipe.close()
            if state_of(state[0]) != state:
                raise UserError(f"{state[0]} changed while it was being read.")
            if answer != LOADED:
                raise UserError(answer.decode().replace(copy, state[0]))
            snapshot = Snapshot.load(copy)
            ModelCounts.create(snapshot, self._size)
            return _Held(snapshot, files.pop_all())

    def _hand_out(self, new: _Held) -> None:
        """Let every worker switch to the model, or else none."""
        with ExitStack() as unused:
            unused.push(new.files)
            live = [worker for worker in self._workers.values() if worker.process.is_alive()]
            failures = set(self._ask(live, new.snapshot.model_dump_json().encode())) - {LOADED}
            self._ask(live, DISCARD if failures else COMMIT)
            if failures:
                raise UserError(f"A worker could not load it: {failures.pop().decode()}")
            unused.pop_all()
        self._held.files.close()
        self._held = new

    def _ask(self, workers: list[_Child], message: bytes) -> list[bytes]:
        for worker in workers:
            with suppress(ConnectionError):
                worker.pipe.send_bytes(message)
        return list(map(self._answer, workers))

    def _answer(self, child: _Child) -> bytes:
        self._wait([child.pipe])
        try:
            return child.pipe.recv_bytes()
        except (EOFError, ConnectionError):
            return b"The process that read the model died, perhaps for lack of memory."

    def _wait(self, events: list[Connection] | list[int], seconds: float | None = None) -> None:
        if self._alarm in wait([self._alarm, *events], seconds):
            raise _Stopped

    def _start(self, number: int) -> None:
        def run(pipe: Connection) -> None:
            work(number, self._listener, pipe, self._held.snapshot, self._counts)

        self._workers[number] = self._fork(run, listens=True)

    def _replace_dead_workers(self) -> bytes:
        """Return LOADED, or the reason that a new worker could not load the model."""
        for number, (process, pipe) in list(self._workers.items()):
            if not process.is_alive():
                self._counts.restarts += 1
                self._start(number)
                pipe.close()
                if (answer := self._answer(self._workers[number])) != LOADED:
                    self._workers[number].process.kill()
                    self._workers[number].process.join()
                    return answer
                logger.warning(f"A worker ended with status {process.exitcode}, and is replaced.")
        return LOADED

    def _keep_workers_alive(self) -> None:
        """Copy the model again if the copy is gone. If that fails too, the server ends."""
        if self._replace_dead_workers() != LOADED:
            logger.warning(f"A new worker could not load the model, so {self._path} is read again.")
            self._hand_out(self._take(state_of(self._path)))
            if (answer := self._replace_dead_workers()) != LOADED:
                raise UserError(f"A worker could not load {self._path}: {answer.decode()}")

    def _fork(self, function: Callable[[Connection], None], listens: bool = False) -> _Child:
        ours, theirs = multiprocessing.Pipe()

        def run() -> None:
            # Ctrl-C reaches every process of the terminal, and the supervisor acts for them all.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            # A child learns of the supervisor's death only if no other process holds its pipe.
            for pipe in (ours, *(worker.pipe for worker in self._workers.values())):
                pipe.close()
            if not listens:
                self._listener.close()
            function(theirs)

        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        theirs.close()
        return _Child(process, ours)

    def _stop_workers(self) -> None:
        self._listener.close()
        for worker in self._workers.values():
            worker.process.terminate()
        deadline = time.monotonic() + FINISH_SECONDS + 3
        for worker in self._workers.values():
            worker.process.join(max(0, deadline - time.monotonic()))
            worker.process.kill()


def _copy_model(source: str, folder: str, allow_import: bool, supervisor: Connection) -> None:
    storage.S3.reconnect()
    logging.disable(logging.INFO)
    answer = LOADED
    try:
        with system_refusals(), tempfile.TemporaryDirectory(dir=os.path.dirname(folder)) as tmp:
            tempfile.tempdir = tmp  # Downloads go with it.
            take_snapshot(source, folder, allow_import).save(folder)
    except UserError as error:
        answer = " ".join(str(error).split()).encode(errors="replace")
    except Exception as error:
        answer = f"{source} cannot be loaded: {error!r}".encode(errors="replace")
    try:
        supervisor.send_bytes(answer)
    except ConnectionError:
        storage.remove_temporary(os.path.dirname(folder))
