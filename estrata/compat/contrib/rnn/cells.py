"""`tf.contrib.rnn`'s NAS, UGRNN, SRU, IndRNN and cuDNN-compatible GRU cells."""

from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.rnn import base
from estrata.compat.contrib.rnn.base import Activation, LSTMStateTuple, depth, linear, no_autograph


class NASCell(base.LayerCell):
    """The cell that neural architecture search found: a tree over eight gates."""

    def __init__(
        self,
        num_units: int,
        num_proj: int | None = None,
        use_bias: bool = False,
        reuse: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(_reuse=reuse, **kwargs)
        self._output_size = num_proj or num_units
        self._state_size = LSTMStateTuple(num_units, self._output_size)
        self._num_units, self._num_proj, self._use_bias = num_units, num_proj, use_bias

    def build(self, input_shape: Any) -> None:
        columns = 8 * self._num_units
        self.recurrent_kernel = self.add_weight("recurrent_kernel", [self._output_size, columns])
        self.kernel = self.add_weight("kernel", [depth(input_shape), columns])
        if self._use_bias:
            self.bias = self.add_weight("bias", [columns], initializer=tf.zeros_initializer())
        if self._num_proj:
            shape = [self._num_units, self._num_proj]
            self.projection_weights = self.add_weight("projection_weights", shape)
        self.built = True

    @no_autograph
    def call(self, inputs: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        c, h = state
        sigmoid, relu, tanh = tf.sigmoid, tf.nn.relu, tf.tanh
        recurrent = h @ self.recurrent_kernel + (self.bias if self._use_bias else 0)
        pairs = zip(tf.split(inputs @ self.kernel, 8, 1), tf.split(recurrent, 8, 1), strict=True)
        activations = (sigmoid, relu, sigmoid, relu, tanh, sigmoid, tanh, sigmoid)
        # As in contrib, the fourth gate multiplies its two inputs, and the others add them.
        leaf = [activations[i](a * b if i == 3 else a + b) for i, (a, b) in enumerate(pairs)]
        c = tanh(tanh(leaf[0] * leaf[1]) + c) * tanh(leaf[2] + leaf[3])
        h = tanh(c * tanh(tanh(leaf[4] * leaf[5]) + sigmoid(leaf[6] + leaf[7])))
        h = h @ self.projection_weights if self._num_proj else h
        return h, LSTMStateTuple(c, h)


class UGRNNCell(base.Cell):
    """A plain RNN with one gate, which chooses between the old state and the new."""

    def __init__(
        self,
        num_units: int,
        initializer: Any = None,
        forget_bias: float = 1.0,
        activation: Activation = tf.tanh,
        reuse: Any = None,
    ) -> None:
        super().__init__(_reuse=reuse)
        self._state_size = self._output_size = num_units
        self._initializer, self._forget_bias = initializer, forget_bias
        self._activation = activation

    @no_autograph
    def call(self, inputs: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        size = 2 * self._output_size
        logits = linear([inputs, state], size, bias=True, kernel_initializer=self._initializer)
        gate, candidate = tf.split(logits, 2, 1)
        update = tf.sigmoid(gate + self._forget_bias)
        state = update * state + (1 - update) * self._activation(candidate)
        return state, state


class _SimpleCell(base.LayerCell):
    """A cell with one activation, and a state of the same size as its output."""

    def __init__(
        self,
        num_units: int,
        activation: Activation | None = None,
        reuse: Any = None,
        name: str | None = None,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(_reuse=reuse, name=name, dtype=dtype, **kwargs)
        self._state_size = self._output_size = num_units
        self._activation = activation or tf.tanh


class SRUCell(_SimpleCell):
    """The simple recurrent unit, whose gates depend on the input alone."""

    def build(self, input_shape: Any) -> None:
        units = self._output_size
        self._kernel = self.add_weight("kernel", [depth(input_shape), 4 * units])
        self._bias = self.add_weight("bias", [2 * units], initializer=tf.zeros_initializer())
        self.built = True

    @no_autograph
    def call(self, inputs: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        units = self._output_size
        candidate, gates, highway = tf.split(inputs @ self._kernel, [units, 2 * units, units], 1)
        forget, reset = tf.split(tf.sigmoid(gates + self._bias), 2, 1)
        state = forget * state + (1 - forget) * candidate
        return reset * self._activation(state) + (1 - reset) * highway, state


class IndRNNCell(_SimpleCell):
    """A plain RNN in which each unit sees only its own past."""

    def build(self, input_shape: Any) -> None:
        units, uniform = self._output_size, tf.random_uniform_initializer(-1, 1)
        self._kernel = self.add_weight("kernel_w", [depth(input_shape), units])
        self._recurrent = self.add_weight("kernel_u", [1, units], initializer=uniform)
        self._bias = self.add_weight("bias", [units], initializer=tf.zeros_initializer())
        self.built = True

    @no_autograph
    def call(self, inputs: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        state = self._activation(inputs @ self._kernel + state * self._recurrent + self._bias)
        return state, state


class CudnnCompatibleGRUCell(base.LayerCell):
    """Reads `CudnnGRU`'s checkpoints. The reset gate comes after the state's dense layer."""

    def __init__(self, num_units: int, reuse: Any = None, kernel_initializer: Any = None) -> None:
        super().__init__(_reuse=reuse)
        self._state_size = self._output_size = num_units
        self._kernel_initializer = tf.keras.initializers.get(kernel_initializer)

    def _dense(self, name: str, input_dim: int, units: int, bias_init: float) -> Any:
        shape = [input_dim, units]
        kernel = self.add_weight(f"{name}/kernel", shape, None, self._kernel_initializer)
        bias = self.add_weight(f"{name}/bias", [units], None, tf.constant_initializer(bias_init))
        return kernel, bias

    def build(self, input_shape: Any) -> None:
        inputs, units = depth(input_shape), self._output_size
        self._gates = self._dense("gates", inputs + units, 2 * units, 1)
        self._input_projection = self._dense("candidate/input_projection", inputs, units, 0)
        self._hidden_projection = self._dense("candidate/hidden_projection", units, units, 0)
        self.built = True

    @no_autograph
    def call(self, inputs: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        dense = tf.nn.xw_plus_b
        gates = tf.sigmoid(dense(tf.concat([inputs, state], 1), *self._gates))
        reset, update = tf.split(gates, 2, 1)
        projected = dense(inputs, *self._input_projection)
        candidate = tf.tanh(projected + reset * dense(state, *self._hidden_projection))
        state = update * state + (1 - update) * candidate
        return state, state
