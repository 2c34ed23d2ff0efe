"""The gRPC API, on tensorflow-serving-api's own stubs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import grpc
from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc

from serving.errors import RequestError
from serving.server.monitoring import Monitor
from serving.server.registry import Registry

_LONGEST_ERROR_BYTES = 1024


@contextlib.contextmanager
def _reporting(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        message = str(error).encode()[:_LONGEST_ERROR_BYTES].decode(errors="ignore")
        context.abort(getattr(grpc.StatusCode, error.code, grpc.StatusCode.UNKNOWN), message)


class GrpcApi(
    prediction_service_pb2_grpc.PredictionServiceServicer,
    model_service_pb2_grpc.ModelServiceServicer,
):
    """Requests to reload the configuration are left unimplemented: they could load any path."""

    def __init__(self, registry: Registry, monitor: Monitor) -> None:
        self._registry, self._monitor = registry, monitor

    def add_to(self, server: grpc.Server) -> None:
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(self, server)
        model_service_pb2_grpc.add_ModelServiceServicer_to_server(self, server)

    def _infer(self, api: str, method: str, spec: Any, request: Any, context: Any) -> Any:
        with _reporting(context):
            servable = self._registry.servable(spec)
            with self._monitor.counting(servable.name, api, "GRPC"):
                return getattr(servable, method)(request)

    def Predict(self, request: Any, context: Any) -> Any:
        return self._infer("Predict", "predict", request.model_spec, request, context)

    def Classify(self, request: Any, context: Any) -> Any:
        return self._infer("Classify", "classify", request.model_spec, request, context)

    def Regress(self, request: Any, context: Any) -> Any:
        return self._infer("Regress", "regress", request.model_spec, request, context)

    def MultiInference(self, request: Any, context: Any) -> Any:
        with _reporting(context):
            if len({task.model_spec.name for task in request.tasks}) != 1:
                raise RequestError("A MultiInferenceRequest needs tasks, all for the same model.")
        return self._infer(
            "MultiInference", "multi_inference", request.tasks[0].model_spec, request, context
        )

    def GetModelMetadata(self, request: Any, context: Any) -> Any:
        with _reporting(context):
            if set(request.metadata_field) != {"signature_def"}:
                raise RequestError("metadata_field must be signature_def.")
            return self._registry.servable(request.model_spec).metadata()

    def GetModelStatus(self, request: Any, context: Any) -> Any:
        with _reporting(context):
            return self._registry.status(request.model_spec)
