"""The REST API."""

import asyncio
import concurrent.futures
import dataclasses
import json
import logging
import re
import sys
import time
from typing import Any
from urllib.parse import unquote

import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf import json_format
from tensorflow_serving.apis import model_pb2, regression_pb2

from serving import memory
from serving.errors import RequestError
from serving.servable import Servable
from serving.server import rest_json
from serving.server.monitoring import Monitor
from serving.server.registry import Registry

if sys.version_info >= (3, 11):
    from asyncio import timeout
else:
    from async_timeout import timeout

_log = logging.getLogger(__name__)
_MODEL = (
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>\d{1,18})|/labels/(?P<label>[^/:]+))?"
)
_ROUTES = {
    "GET": re.compile(_MODEL + r"(?:/(?P<verb>metadata))?", re.I | re.A),
    "POST": re.compile(_MODEL + r":(?P<verb>predict|classify|regress)", re.I | re.A),
}
_HTTP_STATUS = {
    **dict.fromkeys(("INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE"), 400),
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    **dict.fromkeys(("ALREADY_EXISTS", "ABORTED"), 409),
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}

_CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "POST, GET",
    "Access-Control-Allow-Headers": "Content-Type",
}
# A socket takes a reply of this size at once, however slowly the client reads.
_BUFFERED_BYTES = 1 << 16
# A call within these limits may run on the event loop. Any thread can hold the GIL as long.
_BRIEF_SECS, _BRIEF_BYTES = 0.005, 1 << 16
_CLIENT_FAULTS = (ConnectionError, HttpProcessingError, web.RequestPayloadError)


def is_server_fault(record: logging.LogRecord) -> bool:
    """Filters out of aiohttp's log the traceback that it prints when a client disconnects."""
    return not (record.exc_info and isinstance(record.exc_info[1], _CLIENT_FAULTS))


def _as_dict(message: Any) -> Any:
    with_defaults = True  # By position, since protobuf 5 renamed it.
    return json_format.MessageToDict(message, with_defaults, preserving_proto_field_name=True)


def _infer(servable: Servable, verb: str, request: dict[str, Any]) -> Any:
    name = request.get("signature_name", "")
    if verb == "predict":
        name, signature = servable.signature(name)
        try:
            inputs = rest_json.predict_inputs(request, signature.inputs)
        except RequestError as error:
            if error.code != "INVALID_ARGUMENT":
                raise
            raise RequestError(servable.with_example_hint(name, str(error))) from None
        outputs = servable.run(name, inputs)
        return rest_json.predict_reply(outputs, by_row="instances" in request)
    message = regression_pb2.RegressionRequest(model_spec={"signature_name": name})
    rest_json.fill_examples(request, message.input)
    if verb == "regress":
        values = [each.value for each in servable.regress(message).result.regressions]
        return {"results": rest_json.shortest(np.array(values, np.float32)).tolist()}
    rows = [row.classes for row in servable.classify(message).result.classifications]
    scores = np.array([[each.score for each in row] for row in rows], np.float32)
    results = []
    for row, shown in zip(rows, rest_json.shortest(scores).tolist(), strict=True):
        results.append([[each.label, score] for each, score in zip(row, shown, strict=True)])
    return {"results": results}


@dataclasses.dataclass
class RestApi:
    registry: Registry
    monitor: Monitor
    threads: concurrent.futures.Executor
    timeout: float
    max_bytes: int
    budget: memory.Budget
    allows_cors: bool
    _in_flight: int = 0
    _last_connection: object = None
    _last_brief: tuple[str, int] = ("", 0)  # The last request's path and size, if it was brief.

    def application(self) -> web.Application:
        app = web.Application()
        app.router.add_route("*", "/v1/{rest:.*}", self._handle)
        if self.monitor.path:
            app.router.add_get(self.monitor.path, self._metrics)
        return app

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=self.monitor.page(), content_type="text/plain")

    def _answer(self, method: str, path: str, body: bytearray) -> bytes:
        began, self._last_brief = time.monotonic(), ("", 0)
        if method == "OPTIONS" and self.allows_cors:
            return b""
        route = _ROUTES[method].fullmatch(path) if method in _ROUTES else None
        if route is None:
            raise RequestError(f"Malformed request: {method} {path}")
        spec = model_pb2.ModelSpec(name=unquote(route["name"]))
        verb = (route["verb"] or "").lower()
        if route["version"]:
            spec.version.value = int(route["version"])
        if route["label"]:
            spec.version_label = unquote(route["label"])
        if not verb:
            return json.dumps(_as_dict(self.registry.status(spec))).encode()
        servable = self.registry.servable(spec)
        if verb == "metadata":
            described = _as_dict(servable.metadata())
            del described["metadata"]["signature_def"]["@type"]  # TF Serving leaves it out.
            return json.dumps(described).encode()
        with self.monitor.counting(servable.name, verb.capitalize(), "REST"):
            reply = rest_json.dumps(_infer(servable, verb, rest_json.parse(body)))
        # Only for estrata's exports does a request's size predict how long it takes.
        is_predictable = servable.model.is_job_export and verb == "predict"
        if is_predictable and time.monotonic() < began + _BRIEF_SECS:
            self._last_brief = (path, len(body))
        return reply

    async def _read(self, request: web.Request, body: bytearray) -> None:
        async for chunk in request.content.iter_any():
            if max(len(body) + len(chunk), request.content_length or 0) > self.max_bytes:
                raise RequestError(
                    f"The request is over the limit of {self.max_bytes:,} bytes.",
                    "RESOURCE_EXHAUSTED",
                )
            memory.reserve(len(chunk))
            body += chunk

    def _needs_no_thread(self, request: web.Request, size: int) -> bool:
        """Whether to answer on the event loop, which is faster for one client's short calls."""
        is_alone = self._in_flight == 1 and request.transport is self._last_connection
        self._last_connection = request.transport
        path, brief_size = self._last_brief
        is_small = size <= min(2 * brief_size, _BRIEF_BYTES)
        return is_alone and is_small and path == request.rel_url.raw_path

    async def _serve(self, request: web.Request, account: memory.Account) -> bytes:
        def answer() -> bytes:
            with account.active():  # The work may outlast a request that has timed out.
                return self._answer(request.method, request.rel_url.raw_path, body)

        body = bytearray()
        self._in_flight += 1
        try:
            with account.active():
                await self._read(request, body)
            if self._needs_no_thread(request, len(body)):
                return answer()
            return await asyncio.get_running_loop().run_in_executor(self.threads, answer)
        finally:
            self._in_flight -= 1
            # Frees the body, which a cancelled call left in the pool's queue would keep alive.
            body = bytearray()

    async def _reply(self, request: web.Request, account: memory.Account) -> web.Response:
        try:
            async with timeout(self.timeout):
                body = await self._serve(request, account)
            return web.Response(body=body, content_type="application/json")
        except RequestError as error:
            message, code = error.brief, error.code
        except asyncio.TimeoutError:
            message, code = "The request timed out.", "DEADLINE_EXCEEDED"
        except (UnicodeError, *_CLIENT_FAULTS) as error:
            message = f"The request cannot be decoded: {error}"
            code = "INVALID_ARGUMENT"
        except Exception as error:
            _log.exception("A request failed")
            message, code = str(error), "INTERNAL"
        return web.json_response({"error": message}, status=_HTTP_STATUS.get(code, 500))

    async def _send(self, request: web.Request, response: web.Response) -> None:
        try:
            await response.prepare(request)
            await asyncio.wait_for(response.write_eof(), self.timeout)
        except (ConnectionError, asyncio.TimeoutError):
            if request.transport:
                request.transport.abort()
        response.body = None  # An idle connection keeps its last response.

    async def _handle(self, request: web.Request) -> web.Response:
        account = memory.Account(self.budget)
        with account.active():  # Until the reply has left.
            response = await self._reply(request, account)
            if self.allows_cors:
                response.headers.update(_CORS_HEADERS)
            if (response.content_length or 0) > _BUFFERED_BYTES:
                await self._send(request, response)
        return response
