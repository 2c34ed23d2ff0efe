"""`TensorProto` messages to and from arrays, checked as TF Serving checks them."""

import base64
import math
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import tensor_pb2, types_pb2

from serving import memory
from serving.errors import RequestError

_FIELDS = {
    tf.float32: "float_val",
    tf.float64: "double_val",
    tf.string: "string_val",
    tf.bool: "bool_val",
    tf.int64: "int64_val",
    tf.uint32: "uint32_val",
    tf.uint64: "uint64_val",
    **dict.fromkeys((tf.int32, tf.int16, tf.int8, tf.uint16, tf.uint8), "int_val"),
}
_BY_ENUM = {
    dtype.as_datatype_enum: (np.dtype(dtype.as_numpy_dtype), field)
    for dtype, field in _FIELDS.items()
}
_BY_NUMPY = {numpy: (enum, field) for enum, (numpy, field) in _BY_ENUM.items()}
_MAX_AXES = 32  # NumPy's limit.
# A Python number and its slot in a list, or a value in a message and then on the wire.
_VALUE_BYTES = 48
as_text = np.frompyfunc(lambda raw: raw.decode(errors="replace"), 1, 1)


def to_b64(raw: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(raw).decode()}


def type_name(enum: int) -> str:
    return str(types_pb2.DataType.Name(enum)) if enum in types_pb2.DataType.values() else str(enum)


def to_array(name: str, tensor: Any) -> np.ndarray:
    if len(tensor.tensor_shape.dim) > _MAX_AXES:
        raise RequestError(f"Input {name} has more than {_MAX_AXES} axes.")
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    count = math.prod(shape)
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a negative size")
        dtype, field = _BY_ENUM.get(tensor.dtype, (None, ""))
        content, values = tensor.tensor_content, getattr(tensor, field, ())
        if content and dtype is not None and dtype.kind != "O":
            return np.frombuffer(content, dtype).reshape(shape)
        # A proto may list fewer values than its shape holds, or more.
        memory.reserve(_VALUE_BYTES * max(count, len(values)))
        if field and len(values) == count and not content:
            return np.fromiter(values[:], dtype, count).reshape(shape)
        return np.asarray(tf.make_ndarray(tensor))
    except (ValueError, TypeError, KeyError) as error:
        raise RequestError(f"tensor parsing error: {name} ({error})") from None


def fill(tensor: Any, array: np.ndarray, packed: bool = False) -> None:
    """Writes an array to a proto's typed field, as TF Serving replies, or faster if `packed`."""
    memory.reserve_arrays([array], _VALUE_BYTES, each_text_byte=4)
    if array.dtype not in _BY_NUMPY:
        tensor.CopyFrom(tf.make_tensor_proto(array))
        return
    tensor.dtype, field = _BY_NUMPY[array.dtype]
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    if array.dtype.kind == "O":
        texts = array.ravel().tolist()
        tensor.string_val.extend([x.encode() if isinstance(x, str) else x for x in texts])
    elif packed:
        tensor.tensor_content = array.tobytes()
    else:
        getattr(tensor, field).extend(array.ravel().tolist())


def to_proto(array: np.ndarray) -> Any:
    tensor = tensor_pb2.TensorProto()
    fill(tensor, array, packed=True)
    return tensor
