"""The routes of one worker, and its limits on the requests that wait."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from prectr.pipeline.errors import quoted
from prectr.pipeline.serving.server import limits
from prectr.pipeline.serving.server.inference_protocol import HEADER_LENGTH, InferCall, metadata
from prectr.pipeline.serving.server.json_body import JsonBody
from prectr.pipeline.serving.server.limits import Refusal
from prectr.pipeline.serving.server.metrics import Metrics, ServerCounts
from prectr.pipeline.serving.server.predict_protocol import PredictCall
from prectr.pipeline.serving.server.served_model import ServedModel
from prectr.version import __version__

logger = logging.getLogger(__name__)

Call = PredictCall | InferCall
ReadCall = Callable[[bytes, JsonBody, ServedModel], Call]

_QUICK_BODY, _QUICK_ROWS, _QUICK_FOOTPRINT = 1 << 14, 16, 1 << 22
_FEW_WAITING = 32


class _Work:
    """Reads and scores one request. It stops at the next batch once the request is `unwanted`."""

    def __init__(self, read: ReadCall, chunks: list[bytes], model: ServedModel) -> None:
        self._read, self._chunks, self._model = read, chunks, model
        self._size, self._json = sum(map(len, chunks)), JsonBody()
        self._call: Call | None = None
        self.unwanted = threading.Event()

    def is_quick(self) -> bool:
        if self._size > _QUICK_BODY:
            return False
        self._call = self._parsed()
        rows = self._call.candidates.rows
        return rows <= _QUICK_ROWS and rows * self._model.snapshot.footprint.row <= _QUICK_FOOTPRINT

    def run(self) -> tuple[Response, int]:
        if self._size <= limits.MAX_VALUE_BYTES:
            return self._answer(is_large=False)
        gc.disable()  # A collection would walk millions of parsed values, and hold Python's lock.
        try:
            return self._answer(is_large=True)
        except (Refusal, ClientDisconnect) as error:
            error.__context__ = None  # Its frames hold those values too.
            stop = error.with_traceback(None)
        finally:
            self._json.release()
            gc.enable()
        raise stop

    def _answer(self, is_large: bool) -> tuple[Response, int]:
        self._check()
        call = self._call or self._parsed()
        scored = self._model.score(call.candidates, is_large, self._check)
        return call.answer(scored), call.candidates.rows

    def _parsed(self) -> Call:
        body = b"".join(self._chunks)
        self._chunks.clear()
        return self._read(body, self._json, self._model)

    def _check(self) -> None:
        if self.unwanted.is_set():
            raise ClientDisconnect


class Service:
    """Answers with `model`, which may be replaced at any moment.

    A request reads that attribute once, so one model encodes it, scores it and is named.
    """

    def __init__(self, model: ServedModel, counts: ServerCounts, worker: int) -> None:
        self.model, self._counts, self._worker = model, counts, worker
        self._waiting = self._waiting_bytes = self._in_turn = 0
        self._quick, self._slow = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def application(self) -> Starlette:
        routes = [
            Route("/v2/health/ready", _fixed({"ready": True})),
            Route("/v2/health/live", _fixed({"live": True})),
            Route("/predict", self._predict, methods=["POST"]),
        ]
        for path in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [
                Route(f"{path}/infer", self._infer, methods=["POST"]),
                Route(f"{path}/ready", self._model_ready),
                Route(path, self._metadata),
            ]
        server = {
            "name": "prectr",
            "version": __version__,
            "extensions": ["binary_tensor_data"],
        }
        routes += [Route(path, _fixed(server)) for path in ("/v2", "/v2/")]
        routes.append(Route("/metrics", self._metrics))
        return Starlette(
            routes=routes, exception_handlers={HTTPException: _refused, Refusal: _refused}
        )

    async def _predict(self, request: Request) -> Response:
        return await self._counted("predict", request, PredictCall)

    async def _infer(self, request: Request) -> Response:
        name, length = request.path_params["name"], request.headers.get(HEADER_LENGTH)
        return await self._counted("infer", request, partial(InferCall, name, length))

    async def _model_ready(self, request: Request) -> Response:
        self._model_for(request)
        return JSONResponse({"name": request.path_params["name"], "ready": True})

    async def _metadata(self, request: Request) -> Response:
        return JSONResponse(metadata(self._model_for(request), request.path_params["name"]))

    async def _metrics(self, request: Request) -> Response:
        text = Metrics(self._counts, self.model.counts).text()
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _model_for(self, request: Request) -> ServedModel:
        model = self.model
        if (wanted := request.path_params.get("version", model.name)) != model.name:
            raise Refusal(404, f"Version {quoted(wanted)} is not served, but {model.name} is.")
        return model

    async def _counted(self, route: str, request: Request, read: ReadCall) -> Response:
        start, rows = time.perf_counter(), 0
        try:
            response, rows = await self._admitted(request, read)
        except Refusal as refusal:
            response = await _refused(request, refusal)
        except ClientDisconnect:
            response = Response(status_code=499)
        except Exception:
            logger.exception("A request failed.")
            response = JSONResponse({"error": "The server failed. Its log has the cause."}, 500)
        seconds = time.perf_counter() - start
        self._counts.add(self._worker, route, response.status_code, seconds, rows)
        return response

    async def _admitted(self, request: Request, read: ReadCall) -> tuple[Response, int]:
        """Give the request a place among those that wait, read its body, and score it."""
        if request.headers.get("content-encoding", "identity") != "identity":
            raise Refusal(415, "A compressed body is not read. Send it without Content-Encoding.")
        _check_bytes(int(request.headers.get("content-length", 0)))
        if self._waiting >= limits.MAX_WAITING:
            raise _busy()
        chunks, size = [], 0
        self._waiting += 1
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for chunk in request.stream():
                    size += len(chunk)
                    self._waiting_bytes += len(chunk)
                    _check_bytes(size)
                    if self._waiting_bytes > limits.MAX_WAITING_BYTES:
                        raise _busy()
                    chunks.append(chunk)
            # Requests that came at the same time are admitted or refused before this is scored.
            await asyncio.sleep(0)
            return await self._scored(request, _Work(read, chunks, self._model_for(request)))
        except TimeoutError:
            raise Refusal(408, f"The body took more than {limits.BODY_SECONDS} s.") from None
        finally:
            self._waiting -= 1
            self._waiting_bytes -= size

    async def _scored(self, request: Request, work: _Work) -> tuple[Response, int]:
        """Score on a thread, so that the loop stays free for health checks, unless it is quick."""
        is_quick = work.is_quick()
        if is_quick and not self._in_turn and self._waiting <= _FEW_WAITING:
            return work.run()
        loop = asyncio.get_running_loop()
        scored = loop.run_in_executor(self._quick if is_quick else self._slow, work.run)
        leaving = asyncio.ensure_future(request.receive())
        leaving.add_done_callback(lambda _: work.unwanted.set())
        self._in_turn += not is_quick
        try:
            return await scored
        finally:
            self._in_turn -= not is_quick
            leaving.cancel()


def _fixed(content: dict[str, Any]) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return JSONResponse(content)

    return endpoint


def _check_bytes(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        limit = limits.MAX_BODY_BYTES >> 20
        raise Refusal(413, f"The body is larger than the limit of {limit} MiB. Send fewer rows.")


def _busy() -> Refusal:
    return Refusal(503, "Too many requests are waiting. Try again, or add workers.")


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": f"{error.detail}."}, error.status_code, error.headers)
    assert isinstance(error, Refusal)
    headers = {503: {"Retry-After": "1"}, 408: {"Connection": "close"}}.get(error.status)
    return JSONResponse(error.content, error.status, headers)
