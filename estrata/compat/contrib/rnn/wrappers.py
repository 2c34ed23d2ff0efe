"""Cells that add something before or after another cell."""

from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.ops.rnn_cell_impl import assert_like_rnncell

from estrata.compat.contrib.rnn.base import Activation, Cell, depth, linear, no_autograph


class _Wrapper(Cell):
    """A base class for wrappers whose state is that of the wrapped cell."""

    def __init__(self, cell: Any, reuse: Any = None) -> None:
        super().__init__(_reuse=reuse)
        assert_like_rnncell("cell", cell)
        self._cell = cell
        self._state_size, self._output_size = cell.state_size, cell.output_size

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        return self._cell.zero_state(batch_size, dtype)


def _project(inputs: Any, size: int, activation: Activation | None) -> tf.Tensor:
    projected = linear(inputs, size, bias=True)
    return activation(projected) if activation else projected


def _check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1, not {size}.")


class EmbeddingWrapper(_Wrapper):
    """Takes ids, and gives the cell their embeddings."""

    def __init__(
        self,
        cell: Any,
        embedding_classes: int,
        embedding_size: int,
        initializer: Any = None,
        reuse: Any = None,
    ) -> None:
        super().__init__(cell, reuse)
        _check_positive(embedding_classes=embedding_classes, embedding_size=embedding_size)
        self._shape, self._initializer = [embedding_classes, embedding_size], initializer

    @no_autograph
    def call(self, inputs: tf.Tensor, state: Any) -> tuple[Any, Any]:
        unit_variance = tf.random_uniform_initializer(-(3**0.5), 3**0.5)
        initializer = self._initializer or tf.get_variable_scope().initializer or unit_variance
        dtype = tf.nest.flatten(state)[0].dtype
        with tf.device("/cpu:0"):
            table = tf.get_variable("embedding", self._shape, dtype, initializer)
            embedded = tf.nn.embedding_lookup(table, tf.reshape(inputs, [-1]))
        return self._cell(embedded, state)


class InputProjectionWrapper(_Wrapper):
    """A dense layer before the cell. `input_size` is ignored, as it was in 1.15."""

    def __init__(
        self,
        cell: Any,
        num_proj: int,
        activation: Activation | None = None,
        input_size: Any = None,
        reuse: Any = None,
    ) -> None:
        super().__init__(cell, reuse)
        self._num_proj, self._activation = num_proj, activation

    @no_autograph
    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        return self._cell(_project(inputs, self._num_proj, self._activation), state)


class OutputProjectionWrapper(_Wrapper):
    def __init__(
        self, cell: Any, output_size: int, activation: Activation | None = None, reuse: Any = None
    ) -> None:
        super().__init__(cell, reuse)
        _check_positive(output_size=output_size)
        self._output_size, self._activation = output_size, activation

    @no_autograph
    def call(self, inputs: Any, state: Any) -> tuple[tf.Tensor, Any]:
        output, state = self._cell(inputs, state)
        return _project(output, self._output_size, self._activation), state


class HighwayWrapper(_Wrapper):
    """Outputs `carry * input + transform * output`, where both gates depend on the input."""

    def __init__(
        self, cell: Any, couple_carry_transform_gates: bool = True, carry_bias_init: float = 1.0
    ) -> None:
        super().__init__(cell)
        self._is_coupled, self._carry_bias = couple_carry_transform_gates, carry_bias_init

    # Overrides `__call__` and not `call`, since the variables belong in the caller's scope.
    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> tuple[Any, Any]:
        outputs, state = self._cell(inputs, state, scope=scope)
        return tf.nest.map_structure(self._mix, inputs, outputs), state

    def _mix(self, x: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        x.shape.assert_is_compatible_with(output.shape)
        size = depth(x.shape)

        def gate(name: str, bias_init: float) -> tf.Tensor:
            kernel = tf.get_variable(f"{name}_w", [size, size])
            bias = tf.get_variable(
                f"{name}_b", [size], initializer=tf.constant_initializer(bias_init)
            )
            return tf.sigmoid(x @ kernel + bias)

        carry = gate("carry", self._carry_bias)
        transform = 1 - carry if self._is_coupled else gate("transform", -self._carry_bias)
        return carry * x + transform * output


class AttentionCellWrapper(Cell):
    """Attends to its own last `attn_length` outputs.

    The state holds the wrapped cell's state, the last attention, and those outputs concatenated.
    """

    def __init__(
        self,
        cell: Any,
        attn_length: int,
        attn_size: int | None = None,
        attn_vec_size: int | None = None,
        input_size: int | None = None,
        state_is_tuple: bool = True,
        reuse: Any = None,
    ) -> None:
        super().__init__(_reuse=reuse)
        assert_like_rnncell("cell", cell)
        _check_positive(attn_length=attn_length)
        if tf.nest.is_nested(cell.state_size) and not state_is_tuple:
            raise ValueError(f"A cell whose state is {cell.state_size} needs state_is_tuple=True.")
        self._cell, self._input_size, self._state_is_tuple = cell, input_size, state_is_tuple
        self._attn_length, self._output_size = attn_length, attn_size or cell.output_size
        self._attn_vec_size = attn_vec_size or self._output_size
        self._state_sizes = (cell.state_size, self._output_size, self._output_size * attn_length)
        self._state_size = self._state_sizes if state_is_tuple else sum(self._state_sizes)

    @no_autograph
    def call(self, inputs: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        size = self._output_size
        state = state if self._state_is_tuple else tf.split(state, self._state_sizes, 1)
        inner, attention, window = state
        inputs = linear([inputs, attention], self._input_size or depth(inputs.shape), bias=True)
        output, inner = self._cell(inputs, inner)
        attention = self._attend(inner, tf.reshape(window, [-1, self._attn_length, size]))
        with tf.variable_scope("attn_output_projection"):
            output = linear([output, attention], size, bias=True)
        parts = (inner, attention, tf.concat([window[:, size:], output], 1))
        return output, parts if self._state_is_tuple else tf.concat(parts, 1)

    def _attend(self, query: Any, past: tf.Tensor) -> tf.Tensor:
        units = self._attn_vec_size
        with tf.variable_scope("attention"):
            kernel = tf.get_variable("attn_w", [1, 1, self._output_size, units])
            vector = tf.get_variable("attn_v", [units])
            query = linear(query, units, bias=True)
        keys = tf.tensordot(past, tf.squeeze(kernel, [0, 1]), 1)
        weights = tf.nn.softmax(tf.reduce_sum(vector * tf.tanh(keys + query[:, None]), 2))
        return tf.reduce_sum(weights[:, :, None] * past, 1)
