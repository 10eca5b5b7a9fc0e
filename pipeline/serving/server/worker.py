"""One process that answers requests, and takes its models from the supervisor."""

import asyncio
import gc
import os
import socket
import sys
import threading
from multiprocessing.connection import Connection

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from prectr.pipeline.distributed.hardware import keep_freed_memory
from prectr.pipeline.io import storage
from prectr.pipeline.serving.server import limits
from prectr.pipeline.serving.server.app import Service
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
    """uvicorn's protocol would wait for ever for headers, or for its answer to be read."""

    _head_bytes = 0
    _timer: asyncio.TimerHandle | None = None

    def _drop_after(self, seconds: float) -> None:
        self._timer = self._timer or self.loop.call_later(seconds, self.transport.abort)

    def _keep(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._drop_after(limits.HEAD_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._keep()
        super().connection_lost(exc)

    def on_headers_complete(self) -> None:
        self._head_bytes = -1
        if not self.flow.write_paused:
            self._keep()
        super().on_headers_complete()

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.transport.is_closing():
            return
        if self._head_bytes >= 0:
            self._head_bytes += len(data)
            if self._head_bytes > limits.MAX_HEAD_BYTES:
                self.send_400_response("The request's headers are too long.")
        if not self.cycle or self.cycle.response_complete:
            self._drop_after(limits.HEAD_SECONDS if self._head_bytes >= 0 else limits.BODY_SECONDS)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_after(limits.BODY_SECONDS)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._keep()


def work(
    number: int,
    listener: socket.socket,
    supervisor: Connection,
    first: Snapshot,
    counts: ServerCounts,
) -> None:
    """Serve until SIGTERM, or until the supervisor is gone."""
    keep_freed_memory()
    sys.setswitchinterval(0.001)  # A health check waits this long for each of its steps.
    try:
        service = Service(ServedModel(first, number), counts, number)
    except Exception as error:
        supervisor.send_bytes(repr(error).encode())
        return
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
            storage.remove_temporary(os.path.dirname(service.model.snapshot.folder))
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
