"""Ways to run cells over whole sequences: stacked in both directions, or as a fused cell."""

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
    """Each layer reads both directions' outputs from the layer below."""
    layers = len(cells[0] or ())
    per_layer_lists = [*cells, *([None] * layers if each is None else each for each in states)]
    if not layers or any(len(each or ()) != layers for each in per_layer_lists):
        raise ValueError(
            "cells_fw, cells_bw and any initial states must each list one item for each layer, "
            f"but their lengths are {[len(each or ()) for each in per_layer_lists]}."
        )
    last_states = []
    with tf.variable_scope(scope or "stack_bidirectional_rnn"):
        for i, layer in enumerate(zip(*per_layer_lists, strict=True)):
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
    """Returns the top layer's list of outputs, and each layer's last state in each direction."""

    def run_layer(layer_inputs: Any, fw: Any, bw: Any, *states: Any) -> tuple[Any, Any, Any]:
        return tf.nn.static_bidirectional_rnn(
            fw, bw, layer_inputs, *states, dtype, sequence_length, tf.get_variable_scope()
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

    def run_layer(layer_inputs: Any, fw: Any, bw: Any, *states: Any) -> tuple[Any, Any, Any]:
        options = (dtype, parallel_iterations, swap_memory, time_major)
        outputs, last = tf.nn.bidirectional_dynamic_rnn(
            fw, bw, layer_inputs, sequence_length, *states, *options
        )
        return tf.concat(outputs, 2), *last

    states = (initial_states_fw, initial_states_bw)
    return _stack(run_layer, inputs, scope, (cells_fw, cells_bw), states)


class FusedRNNCell:
    """Takes a whole sequence, as [time, batch, depth] or as a list of [batch, depth]."""

    def __call__(
        self,
        inputs: Any,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> tuple[Any, Any]:
        """Returns every step's output, in the form of `inputs`, and the last state."""
        options = {"initial_state": initial_state, "dtype": dtype, "scope": scope}
        return self._run(inputs, sequence_length=sequence_length, **options)

    def _run(self, inputs: Any, **options: Any) -> tuple[Any, Any]:
        raise NotImplementedError


class FusedRNNCellAdaptor(FusedRNNCell):
    def __init__(self, cell: Any, use_dynamic_rnn: bool = False) -> None:
        self._cell, self._use_dynamic_rnn = cell, use_dynamic_rnn

    def _run(self, inputs: Any, **options: Any) -> tuple[Any, Any]:
        is_list = isinstance(inputs, list)
        if self._use_dynamic_rnn:
            stacked = tf.stack(inputs) if is_list else inputs
            outputs, state = tf.nn.dynamic_rnn(self._cell, stacked, time_major=True, **options)
            return tf.unstack(outputs) if is_list else outputs, state
        steps = inputs if is_list else tf.unstack(inputs)
        outputs, state = tf.nn.static_rnn(self._cell, steps, **options)
        return outputs if is_list else tf.stack(outputs), state


class TimeReversedFusedRNN(FusedRNNCell):
    """Runs a fused cell from each sequence's end to its start."""

    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def _run(self, inputs: Any, **options: Any) -> tuple[Any, Any]:
        def backwards(steps: Any) -> Any:
            # As in 1.15, a list is reversed in full, ignoring `sequence_length`.
            if isinstance(steps, list) or options["sequence_length"] is None:
                return steps[::-1]
            return tf.reverse_sequence(steps, options["sequence_length"], seq_axis=0, batch_axis=1)

        outputs, state = self._cell(backwards(inputs), **options)
        return backwards(outputs), state
