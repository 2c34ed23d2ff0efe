"""The gRPC API, on tensorflow-serving-api's own messages."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    predict_pb2,
    regression_pb2,
)

from serving import memory
from serving.errors import RequestError
from serving.server import wire
from serving.server.monitoring import Monitor
from serving.server.registry import Registry

_READERS = 3
_STALLED_SECS = 10


class _MessageReceiver:
    """Receives a few messages at a time, since a message's size is known only once it is here."""

    def __init__(self) -> None:
        self._slots = threading.Semaphore(_READERS)
        self._began: dict[Any, float] = {}

    def read(self, messages: Iterator[bytes], context: Any) -> bytes:
        while not self._slots.acquire(timeout=1):
            for other, began in self._began.copy().items():
                if time.monotonic() > began + _STALLED_SECS:
                    other.cancel()
        self._began[context] = time.monotonic()
        try:
            raw = next(messages, b"")
            memory.charge(len(raw))
            return raw
        finally:
            del self._began[context]
            self._slots.release()


class GrpcApi:
    """Requests to reload the configuration are left unimplemented: they could load any path."""

    def __init__(self, registry: Registry, monitor: Monitor, budget: memory.Budget) -> None:
        self._registry, self._monitor, self._budget = registry, monitor, budget
        self._reader = _MessageReceiver()

    def add_to(self, server: grpc.Server) -> None:
        def handler(kind: Any, answer: Callable[[Any], Any]) -> Any:
            # As a stream of one message, a request is read only when the handler is ready.
            handle = functools.partial(self._handle, answer, kind)
            return grpc.stream_unary_rpc_method_handler(handle)

        def inference(kind: Any, api: str) -> Any:
            return handler(kind, functools.partial(self._infer, api, api.lower()))

        prediction = {
            "Predict": inference(predict_pb2.PredictRequest, "Predict"),
            "Classify": inference(classification_pb2.ClassificationRequest, "Classify"),
            "Regress": inference(regression_pb2.RegressionRequest, "Regress"),
            "MultiInference": handler(inference_pb2.MultiInferenceRequest, self._multi_inference),
            "GetModelMetadata": handler(
                get_model_metadata_pb2.GetModelMetadataRequest, self._metadata
            ),
        }
        models = {
            "GetModelStatus": handler(get_model_status_pb2.GetModelStatusRequest, self._status)
        }
        server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(f"tensorflow.serving.{service}", handlers)
                for service, handlers in (
                    ("PredictionService", prediction),
                    ("ModelService", models),
                )
            ]
        )

    def _handle(
        self, answer: Callable[[Any], Any], kind: Any, messages: Iterator[bytes], context: Any
    ) -> bytes:
        account = memory.Account(self._budget)
        account.hold()  # Until the reply has left.
        if not context.add_callback(account.release):
            account.release()
        try:
            with account.charging():
                reply = answer(wire.parse(self._reader.read(messages, context), kind))
                return bytes(reply.SerializeToString())
        except RequestError as error:
            context.set_code(getattr(grpc.StatusCode, error.code, grpc.StatusCode.UNKNOWN))
            context.set_details(error.brief)
            return b""

    def _infer(self, api: str, method: str, request: Any, spec: Any = None) -> Any:
        servable = self._registry.servable(request.model_spec if spec is None else spec)
        with self._monitor.counting(servable.name, api, "GRPC"):
            return getattr(servable, method)(request)

    def _multi_inference(self, request: Any) -> Any:
        if len({task.model_spec.name for task in request.tasks}) != 1:
            raise RequestError("A MultiInferenceRequest needs tasks, all for the same model.")
        spec = request.tasks[0].model_spec
        return self._infer("MultiInference", "multi_inference", request, spec)

    def _status(self, request: Any) -> Any:
        return self._registry.status(request.model_spec)

    def _metadata(self, request: Any) -> Any:
        if set(request.metadata_field) != {"signature_def"}:
            raise RequestError("metadata_field must be signature_def.")
        return self._registry.servable(request.model_spec).metadata()
