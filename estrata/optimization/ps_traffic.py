"""Bundles the small tensors that cross between a trainer and a ps, since each costs a gRPC call.

Tensors are serialized on one side and parsed on the other, so their values are the same. A bundle
is sent when all its tensors are ready, which is safe because they have these in common:

- Their number of earlier crossings, so that none of them is computed from another.
- The ops with effects that they depend on. So a hook that runs part of the graph by itself takes
  no batch, draws no random number and needs no feed that it did not before.
"""

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from estrata.optimization import switch

# Copying a larger tensor into a bundle costs more than a call of its own.
_MAX_BYTES = 1 << 18
_ASSUMED_ROWS = 1024
# TensorFlow marks these as stateful, but running one changes nothing.
_WITHOUT_EFFECTS = {"VarHandleOp", "VariableV2", "ReadVariableOp", "VariableShape", "Assert"}
_WITHOUT_EFFECTS |= {"ResourceGather", "ResourceGatherNd"}
_WITHOUT_EFFECTS |= {"HashTableV2", "LookupTableFindV2", "LookupTableSizeV2"}

Tasks = dict[tf.Operation, str]
Bundle = dict[tf.Tensor, list[tuple[tf.Operation, int]]]  # With the inputs that each tensor is.


class _History(NamedTuple):
    """What comes before an op's outputs."""

    crossings: int = 0
    effects: frozenset[tf.Operation] = frozenset()
    # The branches that must be taken for there to be any: each one's condition and side.
    branches: frozenset[tuple[tf.Tensor, int]] = frozenset()


def _upstream(roots: Iterable[tf.Operation]) -> list[tf.Operation]:
    """The roots and all that they depend on. But for loops, each comes after its inputs."""
    seen, ordered = set(), []
    pending = [(root, False) for root in roots]
    while pending:
        op, is_finished = pending.pop()
        if is_finished:
            ordered.append(op)
        elif op not in seen:
            seen.add(op)
            pending.append((op, True))
            pending += [(each, False) for each in (*(x.op for x in op.inputs), *op.control_inputs)]
    return ordered


def _is_handle(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype == tf.resource or tensor.dtype != tensor.dtype.base_dtype)


def _tasks(ops: list[tf.Operation]) -> Tasks:
    """Where each op will run, or "" if that is open. A wrong guess costs only time."""
    tasks: Tasks = {}
    for op in ops:
        device = tf.DeviceSpec.from_string(op.device)
        asked = f"/job:{device.job}/task:{device.task or 0}" if device.job else ""
        # An op runs beside the variable that it uses, whatever device it asks for.
        tasks[op] = next((tasks.get(x.op, "") for x in op.inputs if _is_handle(x)), asked)
    return tasks


def _crosses(tensor: tf.Tensor, reader: tf.Operation, tasks: Tasks) -> bool:
    """Whether a tensor that is computed once in a step goes to another task."""
    source, target = tasks[tensor.op], tasks[reader]
    return bool(source and target and source != target and not tensor.op._control_flow_context)


def _branches(
    op: tf.Operation, known: dict[tf.Operation, _History]
) -> frozenset[tuple[tf.Tensor, int]]:
    needs = [known[each].branches for each in op.control_inputs]
    for tensor in op.inputs:
        source = tensor.op
        if source.type.endswith("Switch") and source.inputs[1].op.type != "LoopCond":
            needs.append(known[source].branches | {(source.inputs[1], tensor.value_index)})
        elif not source.type.endswith("NextIteration"):
            needs.append(known[source].branches)
    return (
        frozenset.intersection(*needs) if op.type.endswith("Merge") else frozenset().union(*needs)
    )


def _history(op: tf.Operation, known: dict[tf.Operation, _History], tasks: Tasks) -> _History:
    before = [known[each] for each in (*(x.op for x in op.inputs), *op.control_inputs)]
    crossings = [known[x.op].crossings + _crosses(x, op, tasks) for x in op.inputs]
    has_effect = op.type == "Placeholder" or (op._is_stateful and op.type not in _WITHOUT_EFFECTS)
    return _History(
        max([0, *crossings, *(each.crossings for each in before)]),
        frozenset([op] if has_effect else []).union(*(each.effects for each in before)),
        _branches(op, known),
    )


def _histories(ops: list[tf.Operation], tasks: Tasks) -> dict[tf.Operation, _History]:
    known = dict.fromkeys(ops, _History())
    has_loops = any(op.type.endswith("NextIteration") for op in ops)
    while True:
        earlier = dict(known)
        for op in ops:
            known[op] = _history(op, known, tasks)
        if not has_loops or known == earlier:
            return known


def _is_small(tensor: tf.Tensor) -> bool:
    if _is_handle(tensor) or tensor.dtype == tf.variant:
        return False
    sizes = tensor.shape.as_list() if tensor.shape.rank else []
    rows = _ASSUMED_ROWS if None in sizes else 1
    return bool(rows * math.prod(filter(None, sizes)) * tensor.dtype.size <= _MAX_BYTES)


def _send_together(tensors: Bundle, source: str, target: str, has_batch: bool) -> None:
    with tf.device(f"{source}/device:CPU:0"):
        bundle = tf.stack([tf.io.serialize_tensor(tensor) for tensor in tensors])
    with tf.device(f"{target}/device:CPU:0"):
        for part, (tensor, readers) in zip(tf.unstack(bundle), tensors.items(), strict=True):
            received = tf.io.parse_tensor(part, tensor.dtype)
            if not has_batch:  # A batch's shape may come from a wrong `set_shape`.
                received = tf.ensure_shape(received, tensor.shape)
            for reader, index in readers:
                reader._update_input(index, received)


def bundle_tensors(step: tf.Operation) -> None:
    """Rewrites the part of a finished graph that `step` runs."""
    graph = step.graph
    variables = [*tf.compat.v1.global_variables(), *tf.compat.v1.local_variables()]
    if not (switch.is_enabled() and any("/job:ps" in each.device for each in variables)):
        return
    ops = _upstream([step])
    if any(op.type.endswith("Enter") and not op._control_flow_context for op in ops):
        return  # An imported graph does not say which of its ops are inside a loop.
    tasks = _tasks(ops)
    histories = _histories(ops, tasks)
    # These run while some variables cannot yet be read.
    initializers = [each.initializer for each in variables]
    initializers += graph.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)
    early = set(_upstream(tf.nest.flatten(initializers)))
    bundles: dict[tuple[str, str, _History], Bundle] = collections.defaultdict(dict)
    for op in ops:
        for index, tensor in enumerate(op.inputs):
            history = histories[tensor.op]
            if op in early or history.branches or tensor.op.type.endswith("Switch"):
                continue
            if _crosses(tensor, op, tasks) and _is_small(tensor):
                route = (tasks[tensor.op], tasks[op], history)
                bundles[route].setdefault(tensor, []).append((op, index))
    with graph.name_scope("bundles/"), graph.device(None), graph.control_dependencies(None):
        for (source, target, history), tensors in bundles.items():
            if len(tensors) > 1:
                _send_together(tensors, source, target, has_batch=bool(history.effects))
                switch.note("bundled the tensors that cross to and from a ps")
