"""Cells that run on any device, from the checkpoints of `CudnnLSTM` and `CudnnGRU`."""

from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.rnn.base import LayerRNNCell, Sized, depth, no_autograph
from estrata.compat.contrib.rnn.block import LSTMBlockCell


class CudnnCompatibleLSTMCell(LSTMBlockCell):
    def __init__(self, num_units: int, reuse: Any = None) -> None:
        super().__init__(num_units, forget_bias=0, reuse=reuse, name="cudnn_compatible_lstm_cell")


class CudnnCompatibleGRUCell(Sized, LayerRNNCell):
    """A GRU that applies the reset gate after the state's dense layer."""

    def __init__(self, num_units: int, reuse: Any = None, kernel_initializer: Any = None) -> None:
        super().__init__(_reuse=reuse)
        self._state_size = self._output_size = num_units
        self._kernel_initializer = tf.keras.initializers.get(kernel_initializer)

    def _dense(self, name: str, rows: int, columns: int, bias_start: float) -> Any:
        kernel = self.add_weight(f"{name}/kernel", [rows, columns], None, self._kernel_initializer)
        bias = self.add_weight(f"{name}/bias", [columns], None, tf.constant_initializer(bias_start))
        return kernel, bias

    def build(self, input_shape: Any) -> None:
        inputs, units = depth(input_shape), self._output_size
        self._gates = self._dense("gates", inputs + units, 2 * units, 1)
        self._of_input = self._dense("candidate/input_projection", inputs, units, 0)
        self._of_state = self._dense("candidate/hidden_projection", units, units, 0)
        self.built = True

    @no_autograph
    def call(self, inputs: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        dense = tf.nn.xw_plus_b
        reset, kept = tf.split(tf.sigmoid(dense(tf.concat([inputs, state], 1), *self._gates)), 2, 1)
        candidate = tf.tanh(dense(inputs, *self._of_input) + reset * dense(state, *self._of_state))
        state = kept * state + (1 - kept) * candidate
        return state, state
