"""TF Serving's JSON: requests to arrays and examples, and arrays to replies."""

import base64
import contextlib
import functools
import itertools
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
import tensorflow as tf

from serving import memory
from serving.errors import RequestError
from serving.tensors import as_text, to_b64, type_name

_UNSUPPORTED = ("float16", "bfloat16", "uint16", "complex64", "complex128", "variant", "resource")
_ACCEPTED: dict[str, set[type]] = {
    "f": {int, float},
    "i": {int},
    "u": {int},
    "b": {bool},
    "O": {str, dict},
}

# The memory that each JSON punctuation mark may cost, once parsed and flattened.
_MARK_BYTES = {b",": 56, b"[": 96, b"{": 192, b":": 48, b'"': 32}
_NOT_MARKS = bytes(byte for byte in range(256) if bytes([byte]) not in _MARK_BYTES)
# orjson first builds a tree of its own, which is too much to spend on a long request.
_ORJSON_UP_TO, _ORJSON_COPIES = 1 << 20, 12


def _loads(body: bytes | bytearray) -> Any:
    if len(body) <= _ORJSON_UP_TO:
        memory.reserve(_ORJSON_COPIES * len(body))
        with contextlib.suppress(orjson.JSONDecodeError):  # Five times as fast, but knows no NaN.
            return orjson.loads(body)
    return json.loads(body)


def dumps(reply: Any) -> bytes:
    text = orjson.dumps(reply)
    if b"null" not in text:  # orjson writes null for NaN and the infinities.
        return text
    del text
    return json.dumps(reply).encode()


def _parsed_bytes(body: bytes | bytearray) -> int:
    # One wide character makes Python store a whole text in four bytes per character.
    has_escapes = b"\\" in body and b"\\u" in body
    width = 1 if body.isascii() and not has_escapes and b"\0" not in body else 4
    marks = body.translate(None, _NOT_MARKS)
    return 2 * width * len(body) + sum(size * marks.count(m) for m, size in _MARK_BYTES.items())


def parse(body: bytes | bytearray) -> dict[str, Any]:
    memory.reserve(len(body))
    memory.reserve(_parsed_bytes(body))
    try:
        request = _loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"JSON Parse error: {error}") from None
    if not isinstance(request, dict):
        raise RequestError("The request is not a JSON object.")
    if not isinstance(request.get("signature_name", ""), str):
        raise RequestError("'signature_name' key must be a string value.")
    return request


def _abbreviate(value: Any) -> str:
    """The start of a value, without writing out the rest of it."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return json.dumps(value[:100] if isinstance(value, str) else value)[:100]


def _is_binary(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["b64"] and isinstance(value["b64"], str)


def _bytes(value: Any) -> bytes:
    with contextlib.suppress(ValueError):
        if isinstance(value, str):
            return value.encode()
        if _is_binary(value):
            return base64.b64decode(value["b64"], validate=True)
    raise RequestError(f"JSON Value: {_abbreviate(value)} is neither text nor valid base64.")


def _all_bytes(values: list[Any]) -> list[bytes]:
    try:
        return list(map(str.encode, values))
    except (TypeError, UnicodeError):
        return list(map(_bytes, values))


@functools.cache
def _numpy_type(enum: int) -> np.dtype[Any]:
    if tf.as_dtype(enum).name in _UNSUPPORTED:
        raise RequestError(
            f"Conversion of JSON to type {type_name(enum)} is not supported.", "UNIMPLEMENTED"
        )
    return np.dtype(tf.as_dtype(enum).as_numpy_dtype)


def _array(name: str, value: Any, info: Any) -> np.ndarray:
    dtype = _numpy_type(info.dtype)
    shape = []
    level = [value]
    while level and isinstance(level[0], list):
        shape.append(len(level[0]))
        is_even = all(isinstance(item, list) and len(item) == shape[-1] for item in level)
        if not is_even or len(shape) > 32:
            raise RequestError(f"Input {name}: lists must be nested evenly, and of equal sizes.")
        level = list(itertools.chain.from_iterable(level)) if level[1:2] else level[0]
    if not set(map(type, level)) <= _ACCEPTED[dtype.kind]:
        wrong = next(item for item in level if type(item) not in _ACCEPTED[dtype.kind])
        raise RequestError(
            f"Input {name}: JSON Value: {_abbreviate(wrong)} is not of expected type: "
            f"{type_name(info.dtype)}"
        )
    if dtype.kind == "O":
        level = _all_bytes(level)
    try:
        if dtype.kind in "iu" and level:
            limits = np.iinfo(dtype)
            if min(level) < limits.min or max(level) > limits.max:
                raise OverflowError
        with np.errstate(over="ignore"):
            return np.fromiter(level, dtype, len(level)).reshape(shape)
    except OverflowError:
        raise RequestError(
            f"Input {name}: a value is out of range for {type_name(info.dtype)}."
        ) from None


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not _is_binary(value)


def predict_inputs(request: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if ("instances" in request) == ("inputs" in request):
        raise RequestError("The request needs exactly one of the keys 'instances' and 'inputs'.")
    columns = request.get("inputs")
    if "instances" in request:
        columns = rows = request["instances"]
        if not isinstance(rows, list) or not rows:
            raise RequestError("'instances' must be a list with at least one value.")
        if _is_named(rows[0]):
            names = set(inputs)
            for index, row in enumerate(rows):
                if not isinstance(row, dict) or row.keys() != names:
                    raise RequestError(
                        f"Failed to process element: {index} of 'instances' list. It needs "
                        f"exactly the keys {sorted(inputs)}."
                    )
            columns = {name: [row[name] for row in rows] for name in inputs}
    if not _is_named(columns):
        if len(inputs) != 1:
            raise RequestError(
                f"The signature has the inputs {sorted(inputs)}, so each value needs its name."
            )
        columns = dict.fromkeys(inputs, columns)
    assert isinstance(columns, dict)
    if missing := sorted(set(inputs) - set(columns)):
        raise RequestError(f"Missing named input: {missing[0]} in 'inputs' object.")
    return {name: _array(name, columns[name], info) for name, info in inputs.items()}


def _example(features: Any) -> Any:
    if not isinstance(features, dict):
        raise RequestError("An example must be a JSON object.")
    memory.reserve(256 * (1 + len(features)))
    example = tf.train.Example()
    for name, given in features.items():
        values = given if isinstance(given, list) else [given]
        memory.reserve(48 * len(values))
        feature = example.features.feature[name]
        value_types = set(map(type, values))
        try:
            if value_types <= {int, bool} and value_types:
                feature.int64_list.value.extend(map(int, values))
            elif value_types == {float}:
                feature.float_list.value.extend(values)
            elif value_types <= {str, dict}:
                feature.bytes_list.value.extend(map(_bytes, values))
            else:
                raise ValueError("the values are null, nested or of mixed types")
        except ValueError as error:
            raise RequestError(f"Feature {name}: {error}.") from None
    return example


def fill_examples(request: Mapping[str, Any], target: Any) -> None:
    if not isinstance(request.get("examples"), list) or not request["examples"]:
        raise RequestError("'examples' must be a list with at least one example.")
    examples = target.example_list
    if "context" in request:
        examples = target.example_list_with_context
        examples.context.CopyFrom(_example(request["context"]))
    examples.examples.extend(map(_example, request["examples"]))


def shortest(values: np.ndarray) -> np.ndarray:
    """Rounds float32s as TF Serving prints them: to 6 digits if that is exact, otherwise to 9."""
    listed = values.ravel().tolist()
    short = np.array([float(f"{value:.6g}") for value in listed])
    for index in np.flatnonzero(short.astype(np.float32) != values.ravel()):
        short[index] = float(f"{listed[index]:.9g}")
    return short.reshape(values.shape)


def _to_json_values(name: str, array: np.ndarray) -> Any:
    if array.dtype.kind == "c":
        raise RequestError(f"Output {name} is complex, which JSON cannot hold.", "UNIMPLEMENTED")
    if array.dtype.kind != "O":
        return (shortest(array) if array.dtype == np.float32 else array).tolist()
    convert = np.frompyfunc(to_b64, 1, 1) if name.endswith("_bytes") else as_text
    return np.asarray(convert(array), object).tolist()


def predict_reply(outputs: Mapping[str, np.ndarray], by_row: bool) -> dict[str, Any]:
    sizes = {array.shape[:1] for array in outputs.values()}
    if by_row and (len(sizes) > 1 or () in sizes):
        raise RequestError(
            "The outputs share no first dimension, so they cannot be listed by row. Use 'inputs'."
        )
    # A control character takes six bytes in JSON, and the reply is copied about three times.
    memory.reserve_arrays(outputs.values(), each_value=128, each_text_byte=20)
    lists = sum(math.prod(array.shape[:-1]) * array.ndim for array in outputs.values())
    memory.reserve(64 * lists)
    columns = {name: _to_json_values(name, array) for name, array in outputs.items()}
    if len(columns) == 1:
        return {"predictions" if by_row else "outputs": next(iter(columns.values()))}
    if by_row:
        memory.reserve(sizes.pop()[0] * (256 + 4 * len("".join(columns))))
        rows = zip(*columns.values(), strict=True)
        return {"predictions": [dict(zip(columns, row, strict=True)) for row in rows]}
    return {"outputs": columns}
