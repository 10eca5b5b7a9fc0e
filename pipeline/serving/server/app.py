"""The routes of one worker, and its limits on the requests that wait."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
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
from prectr.pipeline.serving.server.limits import Refusal
from prectr.pipeline.serving.server.metrics import Metrics, ServerCounts
from prectr.pipeline.serving.server.predict_protocol import PredictCall
from prectr.pipeline.serving.server.served_model import ServedModel

logger = logging.getLogger(__name__)

Call = PredictCall | InferCall
Reader = Callable[[bytes, ServedModel], Call]

_SMALL_BYTES, _SMALL_ROWS = 1 << 14, 16
"""The event loop scores a small request itself, which is quicker than handing it to a thread."""


class Service:
    """A service answers with `model`, which may be replaced at any moment.

    A request reads that attribute once, so one model encodes it, scores it and is named.
    """

    def __init__(self, model: ServedModel, counts: ServerCounts, worker: int) -> None:
        self.model, self._counts, self._worker = model, counts, worker
        self._waiting = self._waiting_bytes = 0
        # Large requests take turns here, so that the loop stays free for health checks.
        self._scorer = ThreadPoolExecutor(1)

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
            "version": version("prectr"),
            "extensions": ["binary_tensor_data"],
        }
        routes += [Route("/v2", _fixed(server)), Route("/metrics", self._metrics)]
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

    async def _counted(self, route: str, request: Request, read: Reader) -> Response:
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

    async def _admitted(self, request: Request, read: Reader) -> tuple[Response, int]:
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
            body = b"".join(chunks)
            chunks.clear()
            # Requests that came at the same time are admitted or refused before this is scored.
            await asyncio.sleep(0)
            return await self._scored(partial(read, body), self._model_for(request), size)
        except TimeoutError:
            raise Refusal(408, f"The body took more than {limits.BODY_SECONDS} s.") from None
        finally:
            self._waiting -= 1
            self._waiting_bytes -= size

    async def _scored(
        self, read: Callable[[ServedModel], Call], model: ServedModel, size: int
    ) -> tuple[Response, int]:
        call = read(model) if size <= _SMALL_BYTES else None

        def score() -> tuple[Response, int]:
            parsed = call or read(model)
            return parsed.answer(model.score(parsed.candidates)), parsed.candidates.rows

        if call and call.candidates.rows <= _SMALL_ROWS:
            return score()
        return await asyncio.get_running_loop().run_in_executor(self._scorer, score)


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
    headers = {"Retry-After": "1"} if error.status == 503 else None
    return JSONResponse(error.content, error.status, headers)
