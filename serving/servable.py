"""One loaded version of a model, answering TF Serving's inference messages."""

import functools
import itertools
import os
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    inference_pb2,
    predict_pb2,
    prediction_log_pb2,
    regression_pb2,
)

from estrata import storage
from estrata.data.files.tfrecord import tf_records
from estrata.errors import DataError, ServingError
from estrata.prediction.examples import parsed_inputs
from estrata.prediction.saved_model import DEFAULT_SIGNATURE, SavedModel
from estrata.prediction.signatures import Arrays
from serving import memory, tensors
from serving.errors import RequestError
from serving.splitting import RequestSplitter

WARM_UP = "assets.extra/tf_serving_warmup_requests"
CLASSIFY, REGRESS = tf.saved_model.CLASSIFY_METHOD_NAME, tf.saved_model.REGRESS_METHOD_NAME
_MAX_WARMUP_RECORDS = 1000
# Estimated peak bytes per label or score, over its Python, protobuf and JSON copies.
_RESULT_BYTES = 320
_EXAMPLE_OVERHEAD_BYTES = 64
_WARMUP_LOG_TYPES = ("predict_log", "classify_log", "regress_log", "multi_inference_log")
_STATUS_NAMES = {getattr(tf.errors, name): name for name in dir(tf.errors) if name.isupper()}


def check_output_shapes(method: str, results: Arrays, rows: int) -> None:
    for alias, array in results.items():
        fits = array.ndim == 2 if method == CLASSIFY else array.shape[1:] in ((), (1,))
        if not fits or array.shape[:1] != (rows,):
            raise RequestError(f"Output {alias} has shape {list(array.shape)} for {rows} examples.")


class Servable:
    def __init__(self, name: str, version: int, path: str, **saved_model_kwargs: Any) -> None:
        self.name = name
        self.version = version
        self.model = SavedModel(path, **saved_model_kwargs)
        # The server may wrap `call` with a batcher.
        self.call: Callable[..., Arrays] = RequestSplitter(self.model).run

    def run(self, signature: str, inputs: Arrays, outputs: Sequence[str] = ()) -> Arrays:
        try:
            return self.call(signature, inputs, outputs)
        except tf.errors.OpError as error:
            code = _STATUS_NAMES.get(error.error_code, "UNKNOWN")
            message = error.message
            if "Could not parse example input" in message:
                message = self.with_example_hint(signature, message)
            raise RequestError(message, code) from None

    @functools.cached_property
    def _record_inputs(self) -> dict[str, list[str]]:
        graph_def, signatures = self.model.graph_def(), self.model.signatures
        return {name: sorted(parsed_inputs(graph_def, each)) for name, each in signatures.items()}

    def with_example_hint(self, name: str, message: str) -> str:
        """Appends a hint to an error message, if the signature takes serialized tf.Examples."""
        if not (aliases := self._record_inputs[name]):
            return message
        advice = (
            f"The input {aliases[0]!r} of {name} takes serialized tf.Examples, not plain features. "
            'Send each as bytes, which in JSON is {"b64": "..."}.'
        )
        methods = {other: each.method_name for other, each in self.model.signatures.items()}
        for other in (name, *sorted(methods)):
            if methods[other] in (CLASSIFY, REGRESS):
                advice += (
                    f" Or send plain features to :{methods[other].rpartition('/')[2]}, as "
                    f'{{"signature_name": "{other}", "examples": [{{"feature": 1.0}}]}}.'
                )
                break
        return f"{message[:400]} {advice}"  # `RequestError.brief` must not cut off the advice.

    def signature(self, name: str, code: str = "FAILED_PRECONDITION") -> tuple[str, Any]:
        name = name or DEFAULT_SIGNATURE
        if name not in self.model.signatures:
            raise RequestError(f'Serving signature key "{name}" not found.', code)
        return name, self.model.signatures[name]

    def _spec(self, signature: str = "") -> dict[str, Any]:
        return {"name": self.name, "version": {"value": self.version}, "signature_name": signature}

    def metadata(self) -> Any:
        response = get_model_metadata_pb2.GetModelMetadataResponse(model_spec=self._spec())
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=self.model.all_signatures)
        response.metadata["signature_def"].Pack(signatures)
        return response

    def predict(self, request: Any) -> Any:
        name, signature = self.signature(request.model_spec.signature_name)
        sent, needed = set(request.inputs), set(signature.inputs)
        if sent != needed:
            extra, missing = (",".join(sorted(names)) for names in (sent - needed, needed - sent))
            mismatch = (
                f"Inputs do not match the signature. Sent extra: {{{extra}}}. Missing but "
                f"required: {{{missing}}}."
            )
            raise RequestError(self.with_example_hint(name, mismatch))
        wanted = list(request.output_filter)
        for output in wanted:
            if output not in signature.outputs:
                raise RequestError(f"output tensor alias not found in signature: {output}")
            if wanted.count(output) > 1:
                raise RequestError(f"duplicate output tensor alias: {output}")
        inputs, declared = {}, signature.inputs
        for alias, tensor in request.inputs.items():
            if tensor.dtype != (dtype := declared[alias].dtype):
                mismatch = (
                    f"Input {alias} expects {tensors.type_name(dtype)}, but got "
                    f"{tensors.type_name(tensor.dtype)}."
                )
                raise RequestError(self.with_example_hint(name, mismatch))
            inputs[alias] = tensors.to_array(alias, tensor)
        response = predict_pb2.PredictResponse(model_spec=self._spec(name))
        for alias, array in self.run(name, inputs, wanted).items():
            tensors.fill(response.outputs[alias], array)
        return response

    def _run_examples(self, spec: Any, example_input: Any, method: str) -> tuple[str, int, Arrays]:
        name, signature = self.signature(spec.signature_name, "INVALID_ARGUMENT")
        # Like TF Serving, this ignores method_name, which TensorFlow 2 always sets to predict.
        outputs = set(signature.outputs)
        allowed = {"classes", "scores"} if method == CLASSIFY else {"outputs"}
        if list(signature.inputs) != ["inputs"] or not outputs or not outputs <= allowed:
            raise RequestError(
                f"Signature {name} must have the one input 'inputs', and outputs among "
                f"{sorted(allowed)}."
            )
        if signature.inputs["inputs"].dtype != tf.string.as_datatype_enum:
            raise RequestError(f"Signature {name} does not take serialized tf.Example strings.")
        with_context = example_input.example_list_with_context
        # Joining two serialized messages merges them, and the example's features win.
        context = with_context.context.SerializeToString()
        listed = example_input.example_list.examples or with_context.examples
        memory.reserve(len(listed) * (_EXAMPLE_OVERHEAD_BYTES + len(context)))
        examples = [context + example.SerializeToString() for example in listed]
        if not examples:
            raise RequestError("Input is empty.")
        results = self.run(name, {"inputs": np.array(examples, object)})
        check_output_shapes(method, results, len(examples))
        memory.reserve_arrays(results.values(), _RESULT_BYTES, each_text_byte=16)
        return name, len(examples), results

    def classify(self, request: Any) -> Any:
        name, count, results = self._run_examples(request.model_spec, request.input, CLASSIFY)
        response = classification_pb2.ClassificationResponse(model_spec=self._spec(name))
        aliases = {"label": "classes", "score": "scores"}
        fields = {field: results[a].tolist() for field, a in aliases.items() if a in results}
        for row in range(count):
            classes = response.result.classifications.add().classes
            for values in zip(*(column[row] for column in fields.values()), strict=False):
                classes.add(**dict(zip(fields, values, strict=True)))
        return response

    def regress(self, request: Any) -> Any:
        name, _, results = self._run_examples(request.model_spec, request.input, REGRESS)
        values = [{"value": value} for value in results["outputs"].ravel().tolist()]
        result = {"regressions": values}
        return regression_pb2.RegressionResponse(model_spec=self._spec(name), result=result)

    def multi_inference(self, request: Any) -> Any:
        names = [task.model_spec.signature_name or DEFAULT_SIGNATURE for task in request.tasks]
        if len(set(names)) < len(names):
            raise RequestError("Duplicate evaluation of a signature.")
        response = inference_pb2.MultiInferenceResponse()
        for task in request.tasks:
            if task.method_name not in (CLASSIFY, REGRESS):
                raise RequestError(
                    f"Unsupported signature method_name: {task.method_name}", "UNIMPLEMENTED"
                )
            single = types.SimpleNamespace(model_spec=task.model_spec, input=request.input)
            if task.method_name == CLASSIFY:
                answer, field = self.classify(single), "classification_result"
            else:
                answer, field = self.regress(single), "regression_result"
            response.results.add(model_spec=answer.model_spec, **{field: answer.result})
        return response

    def warm_up(self) -> None:
        """Replays the version's recorded requests. A failed request fails the load."""
        path = os.path.join(self.model.path, WARM_UP)
        if not storage.exists(path):
            return
        try:
            records = list(itertools.islice(tf_records(path, None), _MAX_WARMUP_RECORDS + 1))
            if len(records) > _MAX_WARMUP_RECORDS:
                raise RequestError(f"there are more than {_MAX_WARMUP_RECORDS} records")
            for log in map(prediction_log_pb2.PredictionLog.FromString, records):
                log_type = log.WhichOneof("log_type") or "nothing"
                if log_type not in _WARMUP_LOG_TYPES:
                    raise RequestError(f"a record holds {log_type}")
                getattr(self, log_type.removesuffix("_log"))(getattr(log, log_type).request)
        except (OSError, DataError, DecodeError, RequestError) as error:
            raise ServingError(f"The warm-up requests in {path} failed: {error}") from None
