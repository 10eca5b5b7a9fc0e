"""Starting jobs and watching them, for the drills that break them."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from prectr.pipeline.distributed.hardware import peak_memory

PRECTR = (sys.executable, "-m", "prectr")
TORCHX = Path(sys.executable).with_name("torchx")
_POLL_SECONDS = 0.005


class Job:
    """A command in the background. As a context, it leaves none of its processes behind."""

    def __init__(
        self,
        command: Sequence[object],
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, **(env or {})},
            cwd=cwd,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        self.pid, self._output = self._process.pid, b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in family(self.pid) if self.running else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        self._read()
        self._log.close()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def output(self) -> str:
        self._read()
        return self._output.decode(errors="replace")

    def _read(self) -> None:
        if not self._log.closed:
            self._output += os.pread(self._log.fileno(), 1 << 26, len(self._output))

    def wait(self, seconds: float = 600) -> int:
        return self._process.wait(seconds)

    def wait_until(self, reached: Callable[[], object], seconds: float = 600) -> None:
        deadline = time.monotonic() + seconds
        while True:
            running = self.running
            if reached():
                return
            if not running or time.monotonic() > deadline:
                raise RuntimeError(f"The job did not get as far as expected:\n{self.output}")
            time.sleep(_POLL_SECONDS)

    def wait_for(self, text: str, start: int = 0) -> None:
        self.wait_until(lambda: text in self.output[start:])


def family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def ranks_of(*pids: int) -> dict[int, psutil.Process]:
    """Return the living workers under some processes, by rank."""
    found = {}
    for process in (member for pid in pids for member in family(pid)):
        with suppress(psutil.Error, KeyError):
            if "prectr.launch.worker" in process.cmdline():
                found[int(process.environ()["RANK"])] = process
    return found


def peaks(*command: object, watch: Callable[[Job], None] = lambda _: None) -> list[float]:
    """Run to the end, and return the peak resident MiB of the process, or of each rank."""
    found: dict[int, float] = {}
    with Job(command) as job:
        while job.running:
            with suppress(psutil.Error, OSError):
                watched = (
                    ranks_of(job.pid) if command[0] == TORCHX else {0: psutil.Process(job.pid)}
                )
                for rank, process in watched.items():
                    found[rank] = max(found.get(rank, 0), peak_memory(process.pid) / 2**20)
            watch(job)
            time.sleep(0.1)
        if job.wait():
            sys.exit(job.output)
    return [found[rank] for rank in sorted(found)]
