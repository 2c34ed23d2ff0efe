"""Rules for ops that treat each element alone.

Of the arithmetic on floats, only what IEEE 754 rounds exactly is here. Eigen computes `log`, `exp`,
`sqrt` and the like in one way for a scalar and in another for a vector, and the last bit differs.
"""

import dataclasses

import tensorflow as tf

from estrata.optimization.inputs.values import (
    Dense,
    Ragged,
    Rule,
    Value,
    copy_op,
    is_shared,
    require,
    row_shape,
)

# Inputs after the first, if there are any, are settings.
_UNARY = """
    Abs AsString Ceil CheckNumerics DecodeBase64 Floor Invert IsFinite IsInf IsNan LogicalNot Neg
    OnesLike RegexFullMatch RegexReplace Round Sign Square StaticRegexFullMatch StaticRegexReplace
    StringLength StringLower StringStrip StringToHashBucket StringToHashBucketFast
    StringToHashBucketStrong StringToNumber StringUpper ZerosLike Bucketize
"""
_BROADCASTING = """
    Add AddV2 BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterEqual LeftShift Less
    LessEqual LogicalAnd LogicalOr Maximum Minimum Mul NotEqual RealDiv RightShift SelectV2 Sub
"""
_FOR_INTEGERS = "FloorDiv FloorMod Mod TruncateDiv TruncateMod"
_SUMS = ("Add", "AddV2")
_PRODUCTS = ("Mul", "Div", "RealDiv")
_FLOATS = (tf.float32, tf.float64)


def _has_plain_types(op: tf.Operation) -> bool:
    dtypes = [x.dtype for x in (*op.inputs, *op.outputs)]
    return all(x in _FLOATS or not (x.is_floating or x.is_complex) for x in dtypes)


def _unary(op: tf.Operation, x: Value, *settings: Value) -> Value:
    require(isinstance(x, Dense | Ragged) and is_shared(*settings) and _has_plain_types(op))
    require(all(row_shape(setting) == [] for setting in settings))
    values = copy_op(op, [x.values, *settings])[0]
    return dataclasses.replace(x, values=values, source=op.type)


def _cast(op: tf.Operation, x: Value) -> Value:
    result = op.outputs[0].dtype
    # A float that is out of a narrow integer's range has no defined result.
    require(not op.inputs[0].dtype.is_floating or result in (*_FLOATS, tf.int32, tf.int64, tf.bool))
    return _unary(op, x)


def _may_be_regrouped(op: tf.Operation, operands: tuple[Value, ...]) -> bool:
    """Grappler regroups (a + b) + c, (a * b) * c and a * c + b * c, by the operands' shapes."""
    sources = [getattr(operand, "source", "") for operand in operands]
    if not op.outputs[0].dtype.is_floating:
        return False
    if op.type in _SUMS:
        return any(x in _SUMS for x in sources) or all(x in _PRODUCTS for x in sources)
    return op.type == "Mul" and "Mul" in sources


def _broadcasting(op: tf.Operation, *operands: Value) -> Value:
    require(_has_plain_types(op) and not _may_be_regrouped(op, operands))
    require(op.type not in ("Equal", "NotEqual") or op.get_attr("incompatible_shape_error"))
    if ragged := next((x for x in operands if isinstance(x, Ragged)), None):
        inputs = [_along(ragged, operand) for operand in operands]
        return Ragged(copy_op(op, inputs)[0], ragged.splits, op.type)
    rank = max(len(row_shape(operand)) for operand in operands)
    require(rank < 5)  # The kernels broadcast up to five dimensions.
    inputs = [x if is_shared(x) else _with_rank(x, rank) for x in operands]
    return Dense(copy_op(op, inputs)[0], op.type)


def _along(ragged: Ragged, operand: Value) -> tf.Tensor:
    """An operand's element for each of the ragged values."""
    if isinstance(operand, Ragged):
        require(operand.splits is ragged.splits)
        return operand.values
    require(row_shape(operand) == [])
    return operand if is_shared(operand) else tf.repeat(operand.values, ragged.lengths())


def _with_rank(x: Dense, rank: int) -> tf.Tensor:
    values = x.values
    for _ in range(rank - len(x.shape)):
        values = tf.expand_dims(values, 1)
    return values


def _for_integers(op: tf.Operation, *operands: Value) -> Value:
    require(op.outputs[0].dtype.is_integer)
    return _broadcasting(op, *operands)


def _select(op: tf.Operation, condition: Value, x: Value, y: Value) -> Value:
    """TensorFlow 1's `where`, which does not broadcast."""
    shape = row_shape(x)
    require(None not in shape and shape == row_shape(y) and row_shape(condition) in ([], shape))
    inputs = [v if is_shared(v) else _with_rank(v, len(shape)) for v in (condition, x, y)]
    return Dense(tf.raw_ops.SelectV2(condition=inputs[0], t=inputs[1], e=inputs[2]))


def _join(op: tf.Operation, *parts: Value) -> Value:
    require(all(row_shape(part) == [] for part in parts))
    return Dense(copy_op(op, [x if is_shared(x) else x.values for x in parts])[0])


def _look_up(op: tf.Operation, table: Value, keys: Value, default: Value) -> Value:
    require(isinstance(keys, Dense | Ragged) and is_shared(default) and row_shape(default) == [])
    found = copy_op(op, [table, keys.values, default])[0]
    found.set_shape(keys.values.shape)
    return dataclasses.replace(keys, values=found, source=op.type)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_UNARY.split(), _unary),
    **dict.fromkeys(_BROADCASTING.split(), _broadcasting),
    **dict.fromkeys(_FOR_INTEGERS.split(), _for_integers),
    "Cast": _cast,
    "LookupTableFindV2": _look_up,
    "Select": _select,
    "StringJoin": _join,
    "Substr": _unary,
}
