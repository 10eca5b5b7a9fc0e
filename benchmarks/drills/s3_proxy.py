"""A proxy that makes a local S3 mock slow and unreliable."""

import random
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_OWN_HEADERS = ("connection", "date", "expect", "server", "transfer-encoding")


@dataclass
class Faults:
    """Faults, which may be changed while the proxy runs. Shares are of all requests."""

    throttled: float = 0
    refusal: tuple[int, str] = (503, "SlowDown")
    cut: float = 0
    """The store carries out such a request, but its answer ends early or never comes."""
    delay_seconds: float = 0
    counts: Counter[str] = field(default_factory=Counter)
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def next(self) -> str:
        """Choose what happens to a request: "throttled", "cut" or "served"."""
        draw = self._random.random()
        if draw < self.throttled:
            return "throttled"
        return "cut" if draw < self.throttled + self.cut else "served"


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    store: tuple[str, int]
    faults: Faults


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def _relay(self) -> None:
        faults = self.server.faults
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fate = faults.next()
        faults.counts[fate] += 1
        time.sleep(faults.delay_seconds)
        if fate == "throttled":
            status, code = faults.refusal
            body = f"<Error><Code>{code}</Code><Message>Slow down.</Message></Error>".encode()
            headers = [("Content-Length", str(len(body)))]
        else:
            with closing(HTTPConnection(*self.server.store)) as store:
                store.request(self.command, self.path, sent, dict(_relayed(self.headers.items())))
                answer = store.getresponse()
                status, headers, body = answer.status, answer.getheaders(), answer.read()
        if fate == "cut":
            self.close_connection = True
            if not body:
                return
            body = body[: len(body) // 2 * (faults.counts["cut"] % 2)]
        self.send_response(status)
        for name, value in _relayed(headers):
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay

    def log_message(self, *_: Any) -> None:
        """Requests are counted, and not logged."""


def _relayed(headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name.lower() not in _OWN_HEADERS]


@contextmanager
def faulty_proxy(store: tuple[str, int], faults: Faults) -> Iterator[str]:
    """Serve the store at another port of its host, and yield that endpoint."""
    with _Server((store[0], 0), _Handler) as server:
        server.store, server.faults = store, faults
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://{store[0]}:{server.server_port}"
        finally:
            server.shutdown()
