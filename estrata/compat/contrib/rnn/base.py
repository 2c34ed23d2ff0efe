"""Base classes and helpers for the RNN cells.

A cell's variables are named after its class or `name`, so neither may change.
"""

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

# Read as attributes, as programs do. Importing from `nn.rnn_cell` gives different classes.
RNNCell: Any = tf.nn.rnn_cell.RNNCell
LayerRNNCell: Any = tf.nn.rnn_cell.GRUCell.__base__
LSTMStateTuple: Any = tf.nn.rnn_cell.LSTMStateTuple

Activation = Callable[[tf.Tensor], tf.Tensor]

# Keras would rewrite each `call` with AutoGraph, which takes longer than building the graph.
no_autograph = tf.autograph.experimental.do_not_convert


class Cell(RNNCell):
    """A base class. Subclasses set `_state_size` and `_output_size` in their constructors."""

    _state_size: Any
    _output_size: Any

    @property
    def state_size(self) -> Any:
        return self._state_size

    @property
    def output_size(self) -> Any:
        return self._output_size


class LayerCell(Cell, LayerRNNCell):
    """A cell that makes its variables in `build`."""


def depth(shape: Any) -> int:
    """The size of the last axis, which a variable's shape depends on."""
    size = tf.dimension_value(shape[-1])
    if size is None:
        raise ValueError(f"The last axis of a cell's input must have a known size, not {shape}.")
    return size


def size_of(tensor: tf.Tensor, axis: int) -> Any:
    """Returns the size of an axis: an int if it is static, or else a tensor."""
    known = tf.dimension_value(tensor.shape[axis])
    return tf.shape(tensor)[axis] if known is None else known


def transpose_batch_time(x: tf.Tensor) -> tf.Tensor:
    """Swaps the first two axes, if there are two."""
    rank = x.shape.rank
    if rank is None:
        return tf.transpose(x, tf.concat([[1, 0], tf.range(2, tf.rank(x))], 0))
    return tf.transpose(x, [1, 0, *range(2, rank)]) if rank >= 2 else x


def linear(
    args: Any,
    output_size: int,
    bias: bool,
    bias_initializer: Any = None,
    kernel_initializer: Any = None,
) -> tf.Tensor:
    return Linear(args, output_size, bias, bias_initializer, kernel_initializer)(args)


class Linear:
    """`concat(args) @ kernel + bias`, with variables in the scope that it was made in."""

    def __init__(
        self,
        args: Any,
        output_size: int,
        build_bias: bool,
        bias_initializer: Any = None,
        kernel_initializer: Any = None,
    ) -> None:
        sizes = [depth(each.shape) for each in tf.nest.flatten(args)]
        dtype, shape = tf.nest.flatten(args)[0].dtype.base_dtype, [sum(sizes), output_size]
        self._weights = tf.get_variable("kernel", shape, dtype, kernel_initializer)
        self._biases = None
        if build_bias:
            with tf.variable_scope(tf.get_variable_scope()) as scope:
                scope.set_partitioner(None)
                initializer = bias_initializer or tf.zeros_initializer()
                self._biases = tf.get_variable("bias", [output_size], dtype, initializer)

    def __call__(self, args: Any) -> tf.Tensor:
        product = tf.concat(tf.nest.flatten(args), 1) @ self._weights
        return product if self._biases is None else product + self._biases


def tensor_of_rank(rank: int, dtype: Any = None, **argument: Any) -> tf.Tensor:
    """Converts the one keyword argument to a tensor and checks its rank. Errors use its name."""
    ((name, value),) = argument.items()
    tensor = tf.convert_to_tensor(value, dtype, name)
    if tensor.shape.rank != rank:
        raise ValueError(f"{name} must have rank {rank}, but its shape is {tensor.shape}.")
    return tensor
