"""Layers of bidirectional RNNs, each of which reads both directions of the one below."""

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

Stacked = tuple[Any, tuple[Any, ...], tuple[Any, ...]]


def _stack(
    run_layer: Callable[..., tuple[Any, Any, Any]],
    inputs: Any,
    scope: Any,
    cells: tuple[Any, Any],
    states: tuple[Any, Any],
) -> Stacked:
    layers = len(cells[0] or ())
    columns = [*cells, *([None] * layers if each is None else each for each in states)]
    if not layers or any(len(each or ()) != layers for each in columns):
        raise ValueError(
            "cells_fw, cells_bw and any initial states must each list one item for each layer, "
            f"but their lengths are {[len(each or ()) for each in columns]}."
        )
    last_states = []
    with tf.variable_scope(scope or "stack_bidirectional_rnn"):
        for i, layer in enumerate(zip(*columns, strict=True)):
            with tf.variable_scope(f"cell_{i}"):
                inputs, *last = run_layer(inputs, *layer)
            last_states.append(last)
    forward, backward = zip(*last_states, strict=True)
    return inputs, forward, backward


def stack_bidirectional_rnn(
    cells_fw: list[Any],
    cells_bw: list[Any],
    inputs: list[tf.Tensor],
    initial_states_fw: list[Any] | None = None,
    initial_states_bw: list[Any] | None = None,
    dtype: Any = None,
    sequence_length: Any = None,
    scope: Any = None,
) -> Stacked:
    """Gives the top layer's list of outputs, and each layer's last state in each direction."""

    def run_layer(below: Any, fw: Any, bw: Any, *states: Any) -> tuple[Any, Any, Any]:
        return tf.nn.static_bidirectional_rnn(
            fw, bw, below, *states, dtype, sequence_length, tf.get_variable_scope()
        )

    states = (initial_states_fw, initial_states_bw)
    return _stack(run_layer, inputs, scope, (cells_fw, cells_bw), states)


def stack_bidirectional_dynamic_rnn(
    cells_fw: list[Any],
    cells_bw: list[Any],
    inputs: tf.Tensor,
    initial_states_fw: list[Any] | None = None,
    initial_states_bw: list[Any] | None = None,
    dtype: Any = None,
    sequence_length: Any = None,
    parallel_iterations: int | None = None,
    time_major: bool = False,
    scope: Any = None,
    swap_memory: bool = False,
) -> Stacked:
    """As `stack_bidirectional_rnn`, with one tensor for the inputs and one for the outputs."""

    def run_layer(below: Any, fw: Any, bw: Any, *states: Any) -> tuple[Any, Any, Any]:
        options = (dtype, parallel_iterations, swap_memory, time_major)
        outputs, last = tf.nn.bidirectional_dynamic_rnn(
            fw, bw, below, sequence_length, *states, *options
        )
        return tf.concat(outputs, 2), *last

    states = (initial_states_fw, initial_states_bw)
    return _stack(run_layer, inputs, scope, (cells_fw, cells_bw), states)
