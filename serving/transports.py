"""The client's REST and gRPC transports. Both return string outputs as bytes."""

import base64
import json
from typing import Any
from urllib.parse import quote, urlsplit

import grpc
import numpy as np
import requests
from google.protobuf import json_format
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2, prediction_service_pb2_grpc

from estrata.columns.arrow import numpy_type
from estrata.prediction.signatures import Arrays
from serving import tensors
from serving.errors import RequestError

_STATUS_NAMES = {
    400: "INVALID_ARGUMENT",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def _as_bytes(value: Any) -> bytes:
    return base64.b64decode(value["b64"]) if isinstance(value, dict) else value.encode()


class Rest:
    def __init__(self, address: str, spec: Any, timeout: float) -> None:
        self._url = f"{address.rstrip('/')}/v1/models/{quote(spec.name, safe='')}"
        if spec.HasField("version"):
            self._url += f"/versions/{spec.version.value}"
        if spec.version_label:
            self._url += f"/labels/{quote(spec.version_label, safe='')}"
        self._session, self._timeout = requests.Session(), timeout

    def _call(self, method: str, suffix: str, body: Any = None) -> Any:
        # Not requests' own JSON, which refuses the NaN that stands for a missing number.
        data = body and json.dumps(body, default=tensors.to_b64)
        try:
            reply = self._session.request(
                method, self._url + suffix, data=data, timeout=self._timeout
            )
        except requests.RequestException as error:
            code = "DEADLINE_EXCEEDED" if isinstance(error, requests.Timeout) else "UNAVAILABLE"
            raise RequestError(f"{self._url}: {error}", code) from None
        if not reply.ok:
            raise RequestError(
                f"{self._url}: HTTP {reply.status_code}: {reply.text[:1000]}",
                _STATUS_NAMES.get(reply.status_code, "UNKNOWN"),
            )
        return json.loads(reply.content)

    def signatures(self) -> Any:
        listed = self._call("GET", "/metadata")["metadata"]["signature_def"]
        signatures = get_model_metadata_pb2.SignatureDefMap()
        return json_format.ParseDict(listed, signatures, ignore_unknown_fields=True)

    def predict(self, name: str, signature: Any, inputs: Arrays) -> Arrays:
        listed = {alias: array.tolist() for alias, array in inputs.items()}
        body = {"signature_name": name, "inputs": listed}
        outputs = self._call("POST", ":predict", body)["outputs"]
        if len(signature.outputs) == 1:
            outputs = dict.fromkeys(signature.outputs, outputs)
        arrays = {}
        for alias, info in signature.outputs.items():
            arrays[alias] = array = np.array(outputs[alias], numpy_type(info))
            if array.dtype == object:
                arrays[alias] = np.asarray(np.frompyfunc(_as_bytes, 1, 1)(array), object)
        return arrays


class Grpc:
    def __init__(self, address: str, spec: Any, timeout: float) -> None:
        target = urlsplit(address).netloc
        options = [("grpc.max_receive_message_length", -1)]
        if address.startswith("grpcs:"):
            channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(), options)
        else:
            channel = grpc.insecure_channel(target, options)
        self._stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        self._address, self._spec, self._timeout = address, spec, timeout

    def _call(self, method: Any, request: Any) -> Any:
        try:
            return method(request, timeout=self._timeout)
        except grpc.RpcError as error:
            raise RequestError(f"{self._address}: {error.details()}", error.code().name) from None

    def signatures(self) -> Any:
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=self._spec, metadata_field=["signature_def"]
        )
        signatures = get_model_metadata_pb2.SignatureDefMap()
        reply = self._call(self._stub.GetModelMetadata, request)
        reply.metadata["signature_def"].Unpack(signatures)
        return signatures

    def predict(self, name: str, signature: Any, inputs: Arrays) -> Arrays:
        request = predict_pb2.PredictRequest(model_spec=self._spec)
        request.model_spec.signature_name = name
        for alias, array in inputs.items():
            tensors.fill(request.inputs[alias], array, packed=True)
        outputs = self._call(self._stub.Predict, request).outputs
        return {alias: tensors.to_array(alias, tensor) for alias, tensor in outputs.items()}
