"""Functions that inspect the graph that a `model_fn` or `input_fn` has built."""

import re
from collections.abc import Container, Iterable
from typing import Any, TypeAlias

import tensorflow as tf

Session: TypeAlias = tf.compat.v1.Session

_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "Identity"}
_SOURCES = ("IteratorGetNext", "Placeholder", "QueueDequeue", "OptionalGetValue")
_SUMS = {"Sum", "L2Loss"}
# Applied to a sum over rows, these operations give a sum over rows.
_LINEAR = {"Add", "AddV2", "AddN", "Sub", "Neg", "Cast", "Identity", "Reshape", "Squeeze", "Pack"}
_LINEAR |= {"Select", "SelectV2"}
_PRODUCTS = {"Mul", "RealDiv", "DivNoNan"}


def upstream(roots: Iterable[tf.Operation], through_control: bool = True) -> set[tf.Operation]:
    """The roots and every operation that they depend on, by data or, optionally, by control."""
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


def operands(tensor: tf.Tensor) -> list[tf.Tensor]:
    """The inputs of a tensor. Each output of a custom gradient's IdentityN has just one."""
    inputs = list(tensor.op.inputs)
    return [inputs[tensor.value_index]] if tensor.op.type == "IdentityN" else inputs


def is_batch(tensor: tf.Tensor) -> bool:
    return tensor.op.type.startswith(_SOURCES) and tensor.dtype != tf.resource


def feeding(roots: Iterable[tf.Tensor], ends: Container[tf.Operation]) -> list[tf.Tensor]:
    """The roots and their inputs, back to the batch or to `ends`, in topological order."""
    seen = set()
    ordered, pending = [], [(root, False) for root in roots]
    while pending:
        tensor, is_finished = pending.pop()
        if is_finished:
            ordered.append(tensor)
        elif tensor.ref() not in seen:
            seen.add(tensor.ref())
            pending.append((tensor, True))
            if tensor.op not in ends and not is_batch(tensor):
                pending += [(operand, False) for operand in operands(tensor)]
    return ordered


def as_op(value: Any) -> tf.Operation:
    return value if isinstance(value, tf.Operation) else tf.convert_to_tensor(value).op


def users(variable: tf.Variable) -> list[tf.Operation]:
    """Returns the operations that use a variable or its mirrors, except for initialisation."""
    return [
        op
        for mirror in getattr(variable, "values", [variable])
        for op in mirror.op.outputs[0].consumers()
        if op is not mirror.initializer and "Initialized" not in op.type
    ]


def writers(variable: tf.Variable) -> list[tf.Operation]:
    """Operations that may change a variable, also inside TensorFlow 1's branches and loops."""
    writing_ops, pending = [], users(variable)
    handles = {mirror.op for mirror in getattr(variable, "values", [variable])}
    while pending:
        op = pending.pop()
        if op.type.endswith(("Switch", "Enter")):
            handles.add(op)
            pending += [user for output in op.outputs for user in output.consumers()]
        elif op.type not in _READS and not _only_reads(op, handles):
            writing_ops.append(op)
    return writing_ops


def _only_reads(op: tf.Operation, handles: Container[tf.Operation]) -> bool:
    """Whether a branch, loop or function call lists these variables as read-only."""
    listed = op.node_def.attr.get("_read_only_resource_inputs")
    indices = {index for index, tensor in enumerate(op.inputs) if tensor.op in handles}
    return listed is not None and indices <= set(listed.list.i)


def updates(variable: tf.Variable) -> list[tf.Operation]:
    """The `writers` that certainly assign to a variable, in any way."""
    return [op for op in writers(variable) if re.search("Assign|Scatter|Apply", op.type)]


def static_shape(tensor: tf.Tensor) -> list[int | None]:
    """The shape as plain integers, even in TensorFlow 1 mode. Empty if the rank is unknown."""
    return tensor.shape.as_list() if tensor.shape.rank else []


def tensors_in(structure: Any) -> list[tf.Tensor]:
    return [x for x in tf.nest.flatten(structure, expand_composites=True) if tf.is_tensor(x)]


def batch_rows(batch: Any) -> tf.Tensor:
    """The number of rows in a batch: the first dimension of its labels, or else its features."""
    labels_first = batch[::-1] if isinstance(batch, tuple) else batch
    for leaf in tf.nest.flatten(labels_first):
        if isinstance(leaf, tf.RaggedTensor):
            return leaf.nrows(tf.int64)
        # A scalar, or a tensor that is always empty, says nothing about the number of rows.
        if tf.is_tensor(leaf) and leaf.shape.rank != 0 and leaf.shape[:1] != [0]:
            return tf.concat([tf.shape(leaf, tf.int64), [1]], 0)[0]
    return tf.constant(1, tf.int64)


def has_fixed_rows(batch: Any) -> bool:
    """Whether all batches are of one size, so that a last, short one must have been dropped."""
    sizes = {tensor.shape.as_list()[0] for tensor in tensors_in(batch) if tensor.shape.rank}
    return None not in sizes and max(sizes, default=1) > 1


def fixed_rows(batch: Any) -> int | None:
    """The size of every batch, if the graph knows it."""
    leaves = [x for x in tf.nest.flatten(batch) if tf.is_tensor(x) and x.shape.rank]
    sizes = {leaf.shape.as_list()[0] for leaf in leaves if isinstance(leaf, tf.Tensor)} - {0}
    return sizes.pop() if len(sizes) == 1 else None


def _depends_on_batch(tensor: tf.Tensor) -> bool:
    return any(op.type.startswith(_SOURCES) for op in upstream([tensor.op], False))


def _holds_scalars(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank == 0 or (tensor.op.type == "Pack" and tensor.shape.rank == 1)


def _terms(losses: Iterable[tf.Operation]) -> list[tf.Operation]:
    """The terms that losses add up, ignoring constant factors and penalties on variables."""
    terms, pending = [], [op for op in losses if _depends_on_batch(op.outputs[0])]
    while pending:
        op = pending.pop()
        parts = [x.op for x in op.inputs if x.dtype.is_floating and _depends_on_batch(x)]
        is_scaled = op.type == "Mul" and len(parts) == 1
        # A sum of scalars, or of a list of them, only adds losses up.
        adds_losses = op.type == "Sum" and _holds_scalars(op.inputs[0])
        if parts and (op.type in _LINEAR or is_scaled or adds_losses):
            pending += parts
        else:
            terms.append(op)
    return terms


def _is_per_row(tensor: tf.Tensor) -> bool:
    """Whether a tensor has per-row values, not yet averaged or divided by a batch total."""
    op = tensor.op
    if op.type == "Mean":
        axes = tf.get_static_value(op.inputs[1])
        return axes is not None and 0 not in axes and bool(tensor.shape.rank)
    if op.type in _PRODUCTS and tensor.shape.rank != 0:
        return all(
            _is_per_row(x) for x in op.inputs if x.dtype.is_floating and _depends_on_batch(x)
        )
    return tensor.shape.rank != 0


def is_summed(loss: Any) -> bool:
    """Whether a loss is a sum over its batch's rows, not a mean. It may include a penalty."""
    terms = _terms([as_op(loss)])
    return bool(terms) and all(op.type in _SUMS and _is_per_row(op.inputs[0]) for op in terms)
