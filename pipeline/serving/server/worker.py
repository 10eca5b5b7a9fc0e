"""A worker is one process that answers requests, and takes its models from the supervisor."""

import gc
import socket
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from prectr.pipeline.distributed.hardware import keep_freed_memory
from prectr.pipeline.serving.server.app import Service
from prectr.pipeline.serving.server.limits import MAX_HEAD_BYTES
from prectr.pipeline.serving.server.metrics import ServerCounts
from prectr.pipeline.serving.server.served_model import ServedModel
from prectr.pipeline.serving.server.snapshot import Snapshot

BACKLOG = 4096
FINISH_SECONDS = 25
"""Kubernetes waits 30 seconds after SIGTERM."""
COMMIT, DISCARD = b"commit", b"discard"
"""The supervisor sends a snapshot, and one of these once every worker has answered it."""
LOADED = b"loaded"
"""A worker answers a snapshot with this, or else with the reason that it cannot load it."""
_IDLE_SECONDS = 75
"""Load balancers keep an idle connection for 60 seconds, and must be the first to close it."""


class _Http(HttpToolsProtocol):
    """uvicorn's protocol would keep a request's headers however long they grow."""

    _head_bytes: int | None = None

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response("The request's headers are too long.")


def work(
    number: int,
    listener: socket.socket,
    supervisor: Connection,
    first: Snapshot,
    counts: ServerCounts,
    when_orphaned: Callable[[], None],
) -> None:
    """Serve until SIGTERM, or until the supervisor is gone."""
    keep_freed_memory()
    service = Service(ServedModel(first, number), counts, number)
    config = uvicorn.Config(
        service.application(),
        loop="uvloop",
        http=_Http,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_lame_duck=1,  # Clients are told to close their connections before the server does.
        timeout_graceful_shutdown=FINISH_SECONDS,
    )
    server = uvicorn.Server(config)

    def follow() -> None:
        try:
            supervisor.send_bytes(LOADED)
            while True:
                _swap(service, supervisor, number)
                gc.collect()  # A module's cycles would keep the old model's files mapped.
        except (EOFError, ConnectionError):
            when_orphaned()
        finally:
            server.should_exit = True

    threading.Thread(target=follow, daemon=True).start()
    server.run([listener])


def _swap(service: Service, supervisor: Connection, number: int) -> None:
    """Load and warm the next model beside the one in use, and switch when all workers can."""
    snapshot, model = Snapshot.model_validate_json(supervisor.recv_bytes()), None
    try:
        model, answer = ServedModel(snapshot, number), LOADED
    except Exception as error:
        answer = repr(error).encode()
    supervisor.send_bytes(answer)
    if supervisor.recv_bytes() == COMMIT and model:
        service.model = model
    supervisor.send_bytes(LOADED)
