"""The gRPC API, on tensorflow-serving-api's own messages."""

import functools
import threading
import time
from collections.abc import Iterator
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
from serving.servable import Servable
from serving.server import wire
from serving.server.monitoring import Monitor
from serving.server.registry import Registry

_MAX_CONCURRENT_RECEIVES = 3
_STALLED_SECS = 10
# Each method's request. The services' own descriptors do not import with TensorFlow 2.15.
# Requests to reload the configuration are left unimplemented: they could load any path.
_SERVICES = {
    "tensorflow.serving.PredictionService": {
        "Predict": predict_pb2.PredictRequest,
        "Classify": classification_pb2.ClassificationRequest,
        "Regress": regression_pb2.RegressionRequest,
        "MultiInference": inference_pb2.MultiInferenceRequest,
        "GetModelMetadata": get_model_metadata_pb2.GetModelMetadataRequest,
    },
    "tensorflow.serving.ModelService": {
        "GetModelStatus": get_model_status_pb2.GetModelStatusRequest,
    },
}
_INFERENCES = {
    "Predict": Servable.predict,
    "Classify": Servable.classify,
    "Regress": Servable.regress,
    "MultiInference": Servable.multi_inference,
}


class GrpcApi:
    def __init__(self, registry: Registry, monitor: Monitor, budget: memory.Budget) -> None:
        self._registry, self._monitor, self._budget = registry, monitor, budget
        self._slots = threading.Semaphore(_MAX_CONCURRENT_RECEIVES)
        self._began: dict[Any, float] = {}

    def handlers(self) -> Iterator[grpc.GenericRpcHandler]:
        for service, requests in _SERVICES.items():
            handlers = {}
            for name, proto in requests.items():
                handle = functools.partial(self._handle, name, proto)
                # As a stream of one message, a request is read only when the handler is ready.
                handlers[name] = grpc.stream_unary_rpc_method_handler(handle)
            yield grpc.method_handlers_generic_handler(service, handlers)

    def _receive(self, messages: Iterator[bytes], context: Any) -> bytes:
        """Receives a request. Few are read at once, since a size is unknown until it arrives."""
        while not self._slots.acquire(timeout=1):
            for other, began in self._began.copy().items():
                if time.monotonic() > began + _STALLED_SECS:
                    other.cancel()
        self._began[context] = time.monotonic()
        try:
            raw = next(messages, b"")
            memory.reserve(len(raw))
            return raw
        finally:
            del self._began[context]
            self._slots.release()

    def _handle(self, method: str, proto: Any, messages: Iterator[bytes], context: Any) -> bytes:
        account = memory.Account(self._budget)
        account.hold()  # Until the reply has left.
        if not context.add_callback(account.release):
            account.release()
        try:
            with account.active():
                reply = self._answer(method, wire.parse(self._receive(messages, context), proto))
                return bytes(reply.SerializeToString())
        except RequestError as error:
            context.set_code(getattr(grpc.StatusCode, error.code, grpc.StatusCode.UNKNOWN))
            context.set_details(error.brief)
            return b""

    def _answer(self, method: str, request: Any) -> Any:
        if method == "GetModelStatus":
            return self._registry.status(request.model_spec)
        if method == "GetModelMetadata":
            if set(request.metadata_field) != {"signature_def"}:
                raise RequestError("metadata_field must be signature_def.")
            return self._registry.servable(request.model_spec).metadata()
        tasks = request.tasks if method == "MultiInference" else [request]
        if len({task.model_spec.name for task in tasks}) != 1:
            raise RequestError("A MultiInferenceRequest needs tasks, all for the same model.")
        servable = self._registry.servable(tasks[0].model_spec)
        with self._monitor.counting(servable.name, method, "GRPC"):
            return _INFERENCES[method](servable, request)
