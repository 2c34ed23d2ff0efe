"""Rules for ops that parse a record, and for the sparse tensors that they give."""

import functools
import itertools

import tensorflow as tf

from estrata.optimization.inputs.values import (
    Dense,
    Ragged,
    Rule,
    Sparse,
    SparseIndices,
    SparseShape,
    Value,
    constant,
    copy_op,
    is_shared,
    require,
    row_shape,
)


def _sparse_parts(rows: Ragged) -> list[Value]:
    return [SparseIndices(rows.splits), rows, SparseShape(rows.splits)]


def _parse_example(op: tf.Operation, records: Value, names: Value, *settings: Value) -> Value:
    """Every feature of varying length is parsed as a ragged one, which keeps each row's length."""
    require(isinstance(records, Dense) and records.shape == [] and is_shared(*settings))
    sparse_keys, dense_keys, ragged_keys = map(constant, settings[:3])
    require(not ragged_keys and not constant(names))
    shapes = [tf.TensorShape(shape).as_list() for shape in op.get_attr("dense_shapes")]
    require(all(shape == [None] or None not in shape for shape in shapes))
    fixed = [i for i, shape in enumerate(shapes) if shape != [None]]
    lists = [i for i, shape in enumerate(shapes) if shape == [None]]
    list_types = [*op.get_attr("sparse_types"), *(settings[3 + i].dtype for i in lists)]
    parsed = tf.raw_ops.ParseExampleV2(
        serialized=records.values,
        names=tf.constant([], tf.string),
        sparse_keys=tf.constant([], tf.string),
        dense_keys=tf.constant([dense_keys[i] for i in fixed], tf.string),
        ragged_keys=tf.constant([*sparse_keys, *(dense_keys[i] for i in lists)], tf.string),
        dense_defaults=[settings[3 + i] for i in fixed],
        num_sparse=0,
        sparse_types=[],
        ragged_value_types=list_types,
        ragged_split_types=[tf.int64] * len(list_types),
        dense_shapes=[shapes[i] for i in fixed],
    )
    ragged = list(map(Ragged, parsed.ragged_values, parsed.ragged_row_splits))
    dense: dict[int, Value] = dict(zip(fixed, map(Dense, parsed.dense_values), strict=True))
    dense |= zip(lists, ragged[len(sparse_keys) :], strict=True)
    sparse = zip(*map(_sparse_parts, ragged[: len(sparse_keys)]), strict=True)
    return [*itertools.chain(*sparse), *(dense[i] for i in range(len(shapes)))]


def _decode(op: tf.Operation, records: Value, *settings: Value) -> Value:
    require(isinstance(records, Dense) and is_shared(*settings))
    return [Dense(field) for field in copy_op(op, [records.values, *settings])]


def _split(op: tf.Operation, text: Value, separator: Value) -> Value:
    """Only the pieces have a rule. `split_pieces` finds them behind the other two outputs."""
    require(isinstance(text, Dense) and text.shape == [1] and is_shared(separator))
    indices, pieces, shape = copy_op(op, [tf.reshape(text.values, [-1]), separator])
    splits = tf.searchsorted(indices[:, 0], tf.range(shape[0] + 1), out_type=tf.int64)
    return [None, Ragged(pieces, splits), None]


@functools.cache
def _split_of_scalar() -> tf.Tensor:
    with tf.Graph().as_default():
        return tf.strings.split(tf.compat.v1.placeholder(tf.string, []))


def split_pieces(tensor: tf.Tensor) -> tf.Tensor | None:
    """If this is `tf.strings.split` of a scalar, returns the op's output that equals it.

    That function makes a ragged tensor of one row, and takes the row, in some thirty ops.
    """
    if tensor.op.type != "StridedSlice":
        return None
    splits = set()
    seen, pending = set(), [(tensor, _split_of_scalar())]
    while pending:
        found, expected = pending.pop()
        if (found.op.type, found.value_index) != (expected.op.type, expected.value_index):
            return None
        if found.op.type == "StringSplitV2":
            splits.add(found.op)
        elif (found.op, expected.op) not in seen:
            seen.add((found.op, expected.op))
            attrs = found.op.node_def.attr
            if any(attrs[name] != value for name, value in expected.op.node_def.attr.items()):
                return None
            pending += zip(found.op.inputs, expected.op.inputs, strict=True)
    return splits.pop().outputs[1] if len(splits) == 1 else None


def _whole(indices: Value, values: Value, shape: Value) -> Ragged:
    require(isinstance(indices, SparseIndices) and isinstance(shape, SparseShape))
    require(isinstance(values, Ragged) and indices.splits is values.splits is shape.splits)
    return Ragged(values.values, values.splits, values.source)


def _deserialize(op: tf.Operation, serialized: Value) -> Value:
    require(isinstance(serialized, Sparse))
    return _sparse_parts(serialized.rows)


def _serialize(op: tf.Operation, *parts: Value) -> Value:
    require(op.outputs[0].dtype == tf.variant)
    return Sparse(_whole(*parts))


def _to_dense(op: tf.Operation, indices: Value, shape: Value, values: Value, fill: Value) -> Value:
    require(row_shape(fill) == [])
    return _whole(indices, values, shape)


RULES: dict[str, Rule] = {
    "DecodeCSV": _decode,
    "DecodeRaw": _decode,
    "DeserializeSparse": _deserialize,
    "ParseExampleV2": _parse_example,
    "SerializeSparse": _serialize,
    "SparseToDense": _to_dense,
    "StringSplit": _split,
    "StringSplitV2": _split,
}
