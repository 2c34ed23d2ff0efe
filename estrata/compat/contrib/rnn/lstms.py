"""Variants of the LSTM."""

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.rnn import base
from estrata.compat.contrib.rnn.base import Activation, LSTMStateTuple, depth, linear, no_autograph


def _sharded(name: str, rows: int, columns: int, dtype: Any, shards: int) -> tf.Tensor:
    if shards > rows:
        raise ValueError(f"{name} has {rows} rows, which is too few for {shards} shards.")
    sizes = [len(range(i, rows, shards)) for i in range(shards)]
    parts = [tf.get_variable(f"{name}_{i}", [size, columns], dtype) for i, size in enumerate(sizes)]
    return tf.concat(parts, 0)


class _LayerNormCell(base.Cell):
    """A base class. Subclasses set `_layer_norm`, `_norm_gain` and `_norm_shift`."""

    def _norm(self, x: tf.Tensor, scope: str) -> tf.Tensor:
        if not self._layer_norm:
            return x
        shape, constant = [depth(x.shape)], tf.constant_initializer
        with tf.variable_scope(scope):
            gamma = tf.get_variable("gamma", shape, x.dtype, constant(self._norm_gain))
            beta = tf.get_variable("beta", shape, x.dtype, constant(self._norm_shift))
        mean, variance = tf.nn.moments(x, [1], keepdims=True)
        epsilon = 1e-3 if x.dtype == tf.float16 else 1e-12
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, epsilon)


class LayerNormBasicLSTMCell(_LayerNormCell):
    """Normalises each gate and the state, and drops out only the candidate."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        input_size: Any = None,
        activation: Activation = tf.tanh,
        layer_norm: bool = True,
        norm_gain: float = 1.0,
        norm_shift: float = 0.0,
        dropout_keep_prob: Any = 1.0,
        dropout_prob_seed: int | None = None,
        reuse: Any = None,
    ) -> None:
        super().__init__(_reuse=reuse)
        self._state_size, self._output_size = LSTMStateTuple(num_units, num_units), num_units
        self._num_units, self._forget_bias, self._activation = num_units, forget_bias, activation
        self._layer_norm, self._norm_gain, self._norm_shift = layer_norm, norm_gain, norm_shift
        self._keep_prob, self._seed = dropout_keep_prob, dropout_prob_seed

    @no_autograph
    def call(self, inputs: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        c, h = state
        gates = linear([inputs, h], 4 * self._num_units, bias=False)
        if not self._layer_norm:  # Unlike `linear`'s, this bias starts with random values.
            gates += tf.get_variable("bias", [4 * self._num_units], gates.dtype)
        scopes = ("input", "transform", "forget", "output")
        in_gate, candidate, forget, out_gate = map(self._norm, tf.split(gates, 4, 1), scopes)
        candidate = self._activation(candidate)
        if tf.is_tensor(self._keep_prob) or self._keep_prob < 1:
            candidate = tf.nn.dropout(candidate, rate=1 - self._keep_prob, seed=self._seed)
        c = tf.sigmoid(forget + self._forget_bias) * c + tf.sigmoid(in_gate) * candidate
        c = self._norm(c, "state")
        h = tf.sigmoid(out_gate) * self._activation(c)
        return h, LSTMStateTuple(c, h)


class CoupledInputForgetGateLSTMCell(_LayerNormCell):
    """The input gate is one minus the forget gate. `initializer` is ignored, as it was in 1.15."""

    def __init__(
        self,
        num_units: int,
        use_peepholes: bool = False,
        initializer: Any = None,
        num_proj: int | None = None,
        proj_clip: float | None = None,
        num_unit_shards: int = 1,
        num_proj_shards: int = 1,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Activation = tf.tanh,
        reuse: Any = None,
        layer_norm: bool = False,
        norm_gain: float = 1.0,
        norm_shift: float = 0.0,
    ) -> None:
        super().__init__(_reuse=reuse)
        self._output_size = num_proj or num_units
        self._state_sizes = LSTMStateTuple(num_units, self._output_size)
        self._state_size = self._state_sizes if state_is_tuple else sum(self._state_sizes)
        self._num_units, self._forget_bias, self._activation = num_units, forget_bias, activation
        self._use_peepholes, self._state_is_tuple = use_peepholes, state_is_tuple
        self._num_proj, self._proj_clip = num_proj, proj_clip
        self._unit_shards, self._proj_shards = num_unit_shards, num_proj_shards
        self._layer_norm, self._norm_gain, self._norm_shift = layer_norm, norm_gain, norm_shift

    def _gate(self, logits: tf.Tensor, peephole: str, c: tf.Tensor) -> tf.Tensor:
        if self._use_peepholes:
            logits += c * tf.get_variable(peephole, [self._num_units], c.dtype)
        return tf.sigmoid(logits)

    @no_autograph
    def call(self, inputs: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        units, dtype = self._num_units, inputs.dtype
        c, h = state if self._state_is_tuple else tf.split(state, list(self._state_sizes), 1)
        joined = tf.concat([inputs, h], 1)
        gates = joined @ _sharded("W", depth(joined.shape), 3 * units, dtype, self._unit_shards)
        # Checkpoints have the bias even where it is unused.
        bias = tf.get_variable("B", [3 * units], dtype, tf.zeros_initializer())
        gates = tf.split(gates if self._layer_norm else gates + bias, 3, 1)
        candidate, forget, out_gate = map(self._norm, gates, ("transform", "forget", "output"))
        keep_gate = self._gate(forget + self._forget_bias, "W_F_diag", c)
        c = self._norm(keep_gate * c + (1 - keep_gate) * self._activation(candidate), "state")
        h = self._gate(out_gate, "W_O_diag", c) * self._activation(c)
        if self._num_proj:
            h @= _sharded("W_P", units, self._num_proj, dtype, self._proj_shards)
            if self._proj_clip is not None:
                h = tf.clip_by_value(h, -self._proj_clip, self._proj_clip)
        return h, LSTMStateTuple(c, h) if self._state_is_tuple else tf.concat([c, h], 1)


class ConvLSTMCell(base.Cell):
    """An LSTM whose gates are convolutions. `initializers` is ignored, as it was in 1.15."""

    def __init__(
        self,
        conv_ndims: int,
        input_shape: Sequence[int],
        output_channels: int,
        kernel_shape: Sequence[int],
        use_bias: bool = True,
        skip_connection: bool = False,
        forget_bias: float = 1.0,
        initializers: Any = None,
        name: str = "conv_lstm_cell",
    ) -> None:
        super().__init__(name=name)
        *space, channels = input_shape
        if len(space) != conv_ndims:
            raise ValueError(f"input_shape {input_shape} must be {conv_ndims} sizes and channels.")
        state = tf.TensorShape([*space, output_channels])
        self._state_size = LSTMStateTuple(state, state)
        skipped = channels if skip_connection else 0
        self._output_size = tf.TensorShape([*space, output_channels + skipped])
        self._kernel_shape, self._use_bias = kernel_shape, use_bias
        self._skip_connection, self._forget_bias = skip_connection, forget_bias

    @no_autograph
    def call(self, inputs: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        c, h = state
        joined, channels = tf.concat([inputs, h], -1), 4 * depth(c.shape)
        shape = [*self._kernel_shape, depth(joined.shape), channels]
        gates = tf.nn.convolution(joined, tf.get_variable("kernel", shape, joined.dtype), "SAME")
        if self._use_bias:
            gates += tf.get_variable("biases", [channels], joined.dtype, tf.zeros_initializer())
        in_gate, candidate, forget, out_gate = tf.split(gates, 4, -1)
        c = tf.sigmoid(forget + self._forget_bias) * c + tf.sigmoid(in_gate) * tf.tanh(candidate)
        h = tf.sigmoid(out_gate) * tf.tanh(c)
        h = tf.concat([h, inputs], -1) if self._skip_connection else h
        return h, LSTMStateTuple(c, h)


class Conv1DLSTMCell(ConvLSTMCell):
    def __init__(self, name: str = "conv_1d_lstm_cell", **kwargs: Any) -> None:
        super().__init__(1, name=name, **kwargs)


class Conv2DLSTMCell(ConvLSTMCell):
    def __init__(self, name: str = "conv_2d_lstm_cell", **kwargs: Any) -> None:
        super().__init__(2, name=name, **kwargs)


class Conv3DLSTMCell(ConvLSTMCell):
    def __init__(self, name: str = "conv_3d_lstm_cell", **kwargs: Any) -> None:
        super().__init__(3, name=name, **kwargs)
