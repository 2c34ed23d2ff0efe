"""Matches ops in a finished graph, and gives their consumers an equal, cheaper tensor.

No op is removed, so whatever a hook or a spec holds can still be fetched, and no op's seed moves.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf


def operations(*types: str) -> list[tf.Operation]:
    """The default graph's ops of these types, oldest first, outside conditions and loops."""
    return [
        op
        for op in tf.compat.v1.get_default_graph().get_operations()
        if op.type in types and op._get_control_flow_context() is None
    ]


def consumers(tensor: tf.Tensor, *types: str) -> list[tf.Operation]:
    """The ops of these types that read the tensor, by name."""
    found = {op for op in tensor.consumers() if op.type in types}
    return sorted(found, key=lambda op: op.name)


def source(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor before any `Identity` ops that wait for nothing else."""
    while tensor.op.type == "Identity" and not tensor.op.control_inputs:
        tensor = tensor.op.inputs[0]
    return tensor


def producer(tensor: tf.Tensor, *types: str, output: int = 0) -> tf.Operation | None:
    """The op that computes the tensor, if it has one of these types and can be skipped.

    One with a control input cannot: that may be an assertion, or an update that must come first.
    """
    tensor = source(tensor)
    op = tensor.op
    return (
        op if op.type in types and tensor.value_index == output and not op.control_inputs else None
    )


def constant(tensor: tf.Tensor) -> Any:
    """A small constant's value, as a Python number or list. None for any other tensor."""
    op = producer(tensor, "Const")
    if op is None or tensor.shape.num_elements() > 8:
        return None
    return tf.make_ndarray(op.get_attr("value")).tolist()


@contextlib.contextmanager
def in_place_of(op: tf.Operation) -> Iterator[None]:
    """New ops get the device and the control inputs of `op`, and names within its name.

    Grappler sorts the terms of a sum by name, so other names would round it differently.
    """
    graph = op.graph
    with (
        graph.name_scope(f"{op.name}/optimized/"),
        graph.device(None),
        graph.device(op.device),
        graph.control_dependencies(None),
        graph.control_dependencies(op.control_inputs),
    ):
        yield


def copy(op: tf.Operation, inputs: list[tf.Tensor]) -> tf.Tensor:
    """The output of an op like `op`, on other inputs."""
    attributes = {key: value for key, value in op.node_def.attr.items() if key[0] != "_"}
    with in_place_of(op):
        return op.graph.create_op(op.type, inputs, attrs=attributes).outputs[0]


def replace(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes the consumers of `old` read `new`, which must not be computed from it."""
    for op in old.consumers():
        for index, tensor in enumerate(op.inputs):
            if tensor is old:
                op._update_input(index, new)


def replace_control(old: tf.Operation, new: tf.Operation) -> None:
    """Makes the ops that wait for `old` wait for `new` instead."""
    for op in old._control_outputs:
        awaited = {new if control is old else control: None for control in op.control_inputs}
        op._remove_all_control_inputs()
        op._add_control_inputs(list(awaited))


def bypass(old: tf.Tensor, earlier: tf.Tensor) -> None:
    """Like `replace`, with a tensor that exists. Consumers still wait for the control inputs."""
    if old.op.control_inputs:
        with in_place_of(old.op):
            earlier = tf.identity(earlier)
    replace(old, earlier)
