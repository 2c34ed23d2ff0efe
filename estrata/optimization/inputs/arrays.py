"""Rules for ops that move a row's elements about. Most only shift an axis past that of the rows."""

from typing import Any

import numpy as np
import tensorflow as tf

from estrata.optimization.inputs.values import (
    Dense,
    Ragged,
    Rule,
    Value,
    as_dense,
    as_ragged,
    checked,
    constant,
    copy_op,
    for_each_row,
    is_shared,
    require,
    row_count,
    row_shape,
)

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _axis(axis: Any, rank: int) -> int:
    require(isinstance(axis, int) and -rank <= axis < rank)
    return int(axis % rank + 1)


def _dense(x: Value) -> Dense:
    require(isinstance(x, Dense))
    return as_dense(x)


def with_shape(x: Value, shape: tf.TensorShape) -> Value:
    """Checks what the function declares about a row's shape, so that later rules may rely on it."""
    if isinstance(x, Ragged) and shape.is_fully_defined():
        require(shape.rank == 1)
        return as_dense(x, shape.as_list()[0])
    if not isinstance(x, Dense | Ragged) or shape.rank is None:
        return x
    known = row_shape(x)
    require(shape.is_compatible_with(known))
    if isinstance(x, Ragged) or shape.merge_with(known).as_list() == known:
        return x
    return Dense(tf.ensure_shape(x.values, [None, *shape.as_list()]), x.source)


def _ensure_shape(op: tf.Operation, x: Value) -> Value:
    require(isinstance(x, Dense | Ragged))
    return with_shape(x, tf.TensorShape(op.get_attr("shape")))


def _reshape(op: tf.Operation, x: Value, shape: Value) -> Value:
    sizes = constant(shape)
    require(isinstance(sizes, list))
    if isinstance(x, Ragged):
        if sizes == [-1]:
            return x
        require(-1 not in sizes)
        x = as_dense(x, int(np.prod(sizes)))
    if None not in (known := _dense(x).shape):
        sizes = list(np.broadcast_to(False, np.array(known, int)).reshape(sizes).shape)
    values = tf.reshape(x.values, [row_count([x]), *sizes])
    values.set_shape([None, *(None if size < 0 else size for size in sizes)])
    return Dense(values, x.source)


def _expand_dims(op: tf.Operation, x: Value, axis: Value) -> Value:
    position = _axis(constant(axis), len(_dense(x).shape) + 1)
    return Dense(tf.expand_dims(x.values, position), x.source)


def _squeeze(op: tf.Operation, x: Value) -> Value:
    shape = _dense(x).shape
    axes = op.get_attr("squeeze_dims")
    require(axes or None not in shape)
    axes = [_axis(i, len(shape)) for i in axes or [i for i, n in enumerate(shape) if n == 1]]
    return Dense(tf.squeeze(x.values, axes), x.source) if axes else x


def _pack(op: tf.Operation, *parts: Value) -> Value:
    rows = [_dense(for_each_row(part, parts)) for part in parts]
    axis = _axis(op.get_attr("axis"), len(rows[0].shape) + 1)
    source = rows[0].source if len(rows) == 1 else ""
    return Dense(tf.stack([row.values for row in rows], axis), source)


def _unpack(op: tf.Operation, x: Value) -> Value:
    rows = as_dense(x, op.get_attr("num"))
    axis = _axis(op.get_attr("axis"), len(rows.shape))
    return [Dense(part, x.source) for part in copy_op(op, [rows.values], axis=axis)]


def _concat(op: tf.Operation, *inputs: Value) -> Value:
    parts = [for_each_row(part, inputs) for part in inputs[:-1]]
    axis = _axis(constant(inputs[-1]), len(row_shape(parts[0])))
    if any(isinstance(part, Ragged) for part in parts):
        return Ragged.of(tf.concat([as_ragged(part).tensor() for part in parts], 1))
    return Dense(tf.concat([_dense(part).values for part in parts], axis))


def _split(op: tf.Operation, axis: Value, x: Value) -> Value:
    position = tf.constant(_axis(constant(axis), len(_dense(x).shape)))
    return [Dense(part, x.source) for part in copy_op(op, [position, x.values])]


def _strided_slice(op: tf.Operation, x: Value, *bounds: Value) -> Value:
    begin, end, strides = map(constant, bounds)
    masks = {name: op.get_attr(name) for name in _MASKS}
    if isinstance(x, Ragged):
        require(strides == [1] and not masks["ellipsis_mask"] and not masks["new_axis_mask"])
        if masks["shrink_axis_mask"]:
            require(not masks["begin_mask"])
            return _element(x, begin[0])
        start = None if masks["begin_mask"] else begin[0]
        stop = None if masks["end_mask"] else end[0]
        return Ragged.of(x.tensor()[:, start:stop], x.source)
    masks = {name: mask << 1 | (name in _MASKS[:2]) for name, mask in masks.items()}
    shifted = [tf.constant(b, bounds[0].dtype) for b in ([0, *begin], [0, *end], [1, *strides])]
    return Dense(copy_op(op, [_dense(x).values, *shifted], **masks)[0], x.source)


def _element(x: Ragged, index: int) -> Dense:
    positions = (x.splits[:-1] if index >= 0 else x.splits[1:]) + index
    exists = x.lengths() > (index if index >= 0 else -index - 1)
    return Dense(tf.gather(x.values, checked(exists, positions)))


def _slice(op: tf.Operation, x: Value, begin: Value, size: Value) -> Value:
    return Dense(tf.slice(_dense(x).values, [0, *constant(begin)], [-1, *constant(size)]), x.source)


def _transpose(op: tf.Operation, x: Value, order: Value) -> Value:
    axes = [_axis(axis, len(_dense(x).shape)) for axis in constant(order)]
    return Dense(tf.transpose(x.values, [0, *axes]), x.source)


def _reverse(op: tf.Operation, x: Value, axes: Value) -> Value:
    shifted = [_axis(axis, len(_dense(x).shape)) for axis in constant(axes)]
    return Dense(tf.reverse(x.values, shifted), x.source)


def _tile(op: tf.Operation, x: Value, multiples: Value) -> Value:
    return Dense(tf.tile(_dense(x).values, [1, *constant(multiples)]), x.source)


def _pad(op: tf.Operation, x: Value, paddings: Value, *fill: Value) -> Value:
    require(is_shared(*fill))
    widths = tf.constant([[0, 0], *constant(paddings)], paddings.dtype)
    return Dense(copy_op(op, [_dense(x).values, widths, *fill])[0], x.source)


def _one_hot(op: tf.Operation, indices: Value, *settings: Value) -> Value:
    require(is_shared(*settings))
    axis = _axis(op.get_attr("axis"), len(_dense(indices).shape) + 1)
    return Dense(copy_op(op, [indices.values, *settings], axis=axis)[0])


def _gather(op: tf.Operation, params: Value, indices: Value, axis: Value) -> Value:
    position = _axis(constant(axis), len(row_shape(params)))
    require(op.get_attr("batch_dims") == 0)
    if is_shared(indices):
        return Dense(tf.gather(_dense(params).values, indices, axis=position))
    require(is_shared(params) and position == 1)
    return Dense(tf.gather(params, _dense(indices).values))


def _shape(op: tf.Operation, x: Value) -> Value:
    dtype = op.outputs[0].dtype
    if isinstance(x, Ragged):
        return Dense(tf.cast(x.lengths(), dtype)[:, None])
    require(None not in _dense(x).shape)
    return tf.constant(x.shape, dtype)


def _size(op: tf.Operation, x: Value) -> Value:
    if isinstance(x, Ragged):
        return Dense(tf.cast(x.lengths(), op.outputs[0].dtype))
    return tf.constant(np.prod(constant(_shape(op, x)), dtype=int), op.outputs[0].dtype)


def _reduce(op: tf.Operation, x: Value, axes: Value) -> Value:
    """A sum of floats depends on the order of its terms, which the kernel picks by the shape."""
    require(op.outputs[0].dtype.is_integer or op.outputs[0].dtype.is_bool)
    shifted = [_axis(axis, len(_dense(x).shape)) for axis in np.ravel(constant(axes)).tolist()]
    return Dense(copy_op(op, [_dense(x).values, tf.constant(shifted, axes.dtype)])[0])


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Identity", "Snapshot", "StopGradient"], lambda op, x: x),
    **dict.fromkeys(["All", "Any", "Max", "Min", "Sum"], _reduce),
    "ConcatV2": _concat,
    "EnsureShape": _ensure_shape,
    "ExpandDims": _expand_dims,
    "GatherV2": _gather,
    "OneHot": _one_hot,
    "Pack": _pack,
    "Pad": _pad,
    "PadV2": _pad,
    "Reshape": _reshape,
    "ReverseV2": _reverse,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unpack": _unpack,
}
