"""Recognises a SparseTensor with at most one id in each row, and gives its ids as a vector.

A column turns a dense feature into a SparseTensor without its missing values, and maps the values
to ids. Here the missing values are mapped too, to be overwritten later. That is exact where the
feature's shape is [batch, 1] and the mapping is made of elementwise ops that cannot fail.
"""

from typing import NamedTuple

import tensorflow as tf

from estrata.optimization.columns.safe_lookups import HASHES
from estrata.optimization.editing import constant, consumers, copy, producer, source
from estrata.optimization.shapes import dimensions, sizes

_ELEMENTWISE = {
    *HASHES,
    *("AsString", "Cast", "Identity", "Add", "AddV2", "Select", "SelectV2", "LogicalOr"),
    *("Equal", "NotEqual", "Less", "GreaterEqual"),
}


class DenseIds(NamedTuple):
    ids: tf.Tensor
    # None if every row has an id, and no id is negative.
    is_missing: tf.Tensor | None = None


def dense_ids(indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor) -> DenseIds | None:
    for recognise in (_of_feature, _of_cross, _of_buckets):
        if found := recognise(indices, values, shape):
            return found
    return None


def _of_cross(indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor) -> DenseIds | None:
    """A cross of dense features takes no value for a missing one."""
    cross = producer(indices, "SparseCross")
    if not cross or cross.get_attr("N") or not cross.get_attr("hashed_output"):
        return None
    if source(values) is not cross.outputs[1] or source(shape) is not cross.outputs[2]:
        return None
    return DenseIds(values) if all(map(_is_column, cross.inputs)) else None


def _of_buckets(indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor) -> DenseIds | None:
    """`bucketized_column` numbers the rows and columns, and gives each column its own buckets."""
    pair = _follow(indices, "Cast", "Transpose", "Pack")
    total = producer(values, "AddV2", "Add")
    if not (pair and total) or len(pair.inputs) != 2:
        return None
    rows = _follow(pair.inputs[0], "Reshape", "Tile", "ExpandDims", "Range")
    columns = _follow(pair.inputs[1], "Tile", "Range")
    buckets = _follow(total.inputs[0], "Reshape", "Bucketize")
    offsets = producer(total.inputs[1], "Mul")
    if not (rows and columns and buckets and offsets) or offsets.inputs[1] is not pair.inputs[1]:
        return None
    counts_rows = [sizes(x) for x in rows.inputs] == [[0], (sizes(shape) or [])[:1], [1]]
    has_one_column = [constant(x) for x in columns.inputs] == [0, 1, 1]
    is_whole = _is_column(buckets.outputs[0]) and sizes(shape) == dimensions(buckets.outputs[0])
    return DenseIds(total.inputs[0]) if counts_rows and has_one_column and is_whole else None


def _of_feature(indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor) -> DenseIds | None:
    where = producer(indices, "Where")
    is_present = where and producer(where.inputs[0], "NotEqual")
    if not is_present:
        return None
    feature, missing = is_present.inputs
    if not _is_column(feature) or missing.shape.rank != 0 or sizes(shape) != dimensions(feature):
        return None
    expanded = producer(feature, "ExpandDims")
    if expanded and constant(expanded.inputs[1]) in (-1, 1):
        flat = expanded.inputs[0]
    else:
        flat = tf.reshape(feature, [-1])
    mapped: dict[str, tf.Tensor | None] = {
        op.outputs[0].name: flat
        for op in consumers(feature, "GatherNd")
        if source(op.inputs[1]).op is where and not op.control_inputs
    }
    ids = _map_every_row(values, mapped)
    return None if ids is None else DenseIds(ids, tf.raw_ops.Equal(x=flat, y=missing))


def _map_every_row(tensor: tf.Tensor, mapped: dict[str, tf.Tensor | None]) -> tf.Tensor | None:
    """Computes for every row what `tensor` holds for the rows that have a value."""
    tensor = source(tensor)
    if tensor.name not in mapped:
        op = tensor.op
        is_table = op.type == "LookupTableFindV2" and op.inputs[0].op.type == "HashTableV2"
        mapped[tensor.name] = None
        if op.type == "Fill":
            shape = producer(op.inputs[0], "Shape")
            like = shape and _map_every_row(shape.inputs[0], mapped)
            if like is not None:
                mapped[tensor.name] = copy(op, [copy(shape, [like]), op.inputs[1]])
        elif op.type in _ELEMENTWISE or is_table:
            inputs = [x if x.shape.rank == 0 else _map_every_row(x, mapped) for x in op.inputs]
            if tensor.shape.rank == 1 and all(x is not None for x in inputs):
                mapped[tensor.name] = copy(op, inputs)
    return mapped[tensor.name]


def _is_column(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.rank == 2 and tensor.shape[1] == 1)


def _follow(tensor: tf.Tensor, *types: str) -> tf.Operation | None:
    """Goes back through the first inputs of ops of these types, and gives the last op."""
    op = producer(tensor, types[0])
    return _follow(op.inputs[0], *types[1:]) if op and types[1:] else op
