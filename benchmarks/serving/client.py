"""Starting a server, and asking it."""

import json
import re
from collections.abc import Mapping
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from prectr.benchmarks.drills.processes import PRECTR, Job, family


class Client(HTTPConnection):
    """Keep one connection to a server on loopback."""

    def __init__(self, port: int) -> None:
        super().__init__("127.0.0.1", port, timeout=120)

    def ask(
        self, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, bytes]:
        self.request("GET" if body is None else "POST", path, body, dict(headers or {}))
        response = self.getresponse()
        return response.status, response.read()

    def post(self, content: Any, path: str = "/predict") -> tuple[int, Any]:
        status, answer = self.ask(path, json.dumps(content).encode())
        return status, json.loads(answer)

    def metric(self, name: str, **labels: str) -> float:
        """Return the sum of the metric's samples that have these labels."""
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        samples = (sample for found in families for sample in found.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


class Server(Job):
    """`prectr serve` on a free port. `ready` waits until it answers."""

    def __init__(self, path: Path, *flags: object, **options: Any) -> None:
        super().__init__([*PRECTR, "serve", path, "--port", 0, *flags], **options)

    def ready(self) -> int:
        """Return the port."""
        self.wait_until(self._address)
        return int(self._address()[0])

    def _address(self) -> list[str]:
        return re.findall(r"http://127\.0\.0\.1:(\d+)\n", self.output)

    def stop(self) -> int:
        """Send SIGTERM, and return the exit status."""
        self._process.terminate()
        return self.wait(60)

    def __exit__(self, *error: object) -> None:
        try:
            self.stop()  # A server that is killed leaves its copy of the model behind.
        finally:
            super().__exit__(*error)

    @property
    def workers(self) -> list[psutil.Process]:
        return family(self.pid)[1:]


def point(link: Path, target: Path) -> None:
    """Let a link name another folder, in one step."""
    draft = link.with_name(f"{link.name}.new")
    draft.symlink_to(target)
    draft.replace(link)
