"""Questions about a graph that a `model_fn` or `input_fn` has built."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import tensorflow as tf

Session: TypeAlias = tf.compat.v1.Session

_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "Identity"}
_SOURCES = ("IteratorGetNext", "Placeholder", "QueueDequeue", "OptionalGetValue")
_SUMS = {"Sum", "L2Loss"}
# A sum stays one through these, whichever of their inputs it is.
_LINEAR = {"Add", "AddV2", "AddN", "Sub", "Neg", "Mul", "Cast", "Identity", "Reshape", "Squeeze"}


def upstream(roots: Iterable[tf.Operation], through_control: bool = True) -> set[tf.Operation]:
    """Every operation that runs when the roots do; or, if not through control, that feeds them."""
    seen: set[tf.Operation] = set()
    pending = list(roots)
    while pending:
        op = pending.pop()
        if op not in seen:
            seen.add(op)
            pending += [tensor.op for tensor in op.inputs]
            if through_control:
                pending += op.control_inputs
    return seen


def as_op(value: Any) -> tf.Operation:
    return value if isinstance(value, tf.Operation) else tf.convert_to_tensor(value).op


def users(variable: tf.Variable) -> list[tf.Operation]:
    """Operations on a variable or its mirrors, other than those that set it up."""
    return [
        op
        for mirror in getattr(variable, "values", [variable])
        for op in mirror.op.outputs[0].consumers()
        if op is not mirror.initializer and "Initialized" not in op.type
    ]


def writers(variable: tf.Variable) -> list[tf.Operation]:
    """Operations that change a variable, or may: a loop or function can do anything with it."""
    return [op for op in users(variable) if op.type not in _READS]


def tensors_in(structure: Any) -> list[tf.Tensor]:
    return [x for x in tf.nest.flatten(structure, expand_composites=True) if tf.is_tensor(x)]


def batch_rows(batch: Any) -> tf.Tensor:
    """The rows in a batch: the leading dimension of its labels, or else of its features."""
    labels_first = batch[::-1] if isinstance(batch, tuple) else batch
    for leaf in tf.nest.flatten(labels_first):
        if isinstance(leaf, tf.RaggedTensor):
            return leaf.nrows(tf.int64)
        if tf.is_tensor(leaf) and leaf.shape.rank != 0:
            return tf.concat([tf.shape(leaf, tf.int64), [1]], 0)[0]
    return tf.constant(1, tf.int64)


def has_fixed_rows(batch: Any) -> bool:
    """Whether all batches are of one size, so that a last, short one must have been dropped."""
    sizes = {tensor.shape[0] for tensor in tensors_in(batch) if tensor.shape.rank}
    return None not in sizes and max(sizes, default=1) > 1


def is_summed(loss: Any) -> bool:
    """Whether a loss is a sum over the rows of its batch, and no mean. A penalty may be added."""

    def has_sum(op: tf.Operation) -> bool:
        if op.type in _SUMS:
            return any(each.type.startswith(_SOURCES) for each in upstream([op], False))
        return op.type in _LINEAR and any(has_sum(tensor.op) for tensor in op.inputs)

    return has_sum(as_op(loss))
