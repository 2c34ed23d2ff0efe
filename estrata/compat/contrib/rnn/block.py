"""Cells that run as one op. TensorFlow still has the kernels, but not all of their gradients."""

import contextlib
from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.rnn.base import LayerCell, LSTMStateTuple, depth, no_autograph, size_of

_Layer: Any = tf.layers.Layer
_PEEPHOLES = {"wci": "w_i_diag", "wcf": "w_f_diag", "wco": "w_o_diag"}


def _lstm_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor]:
    names = ("x", "cs_prev", "h_prev", "w", *_PEEPHOLES, "b", "i", "cs", "f", "o", "ci", "co")
    forward = dict(zip(names, [*op.inputs, *op.outputs[:-1]], strict=True))
    d_cs, d_gates, *d_peepholes = tf.raw_ops.LSTMBlockCellGrad(
        **forward,
        cs_grad=gradients[1],
        h_grad=gradients[-1],
        use_peephole=op.get_attr("use_peephole"),
    )
    x, h = forward["x"], forward["h_prev"]
    d_inputs = tf.matmul(d_gates, forward["w"], transpose_b=True)
    d_x, d_h = tf.split(d_inputs, [depth(x.shape), -1], 1)
    d_w, d_b = _affine_gradients(x, h, d_gates)
    return [d_x, d_cs, d_h, d_w, *d_peepholes, d_b]


def _gru_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor]:
    names = ("x", "h_prev", "w_ru", "w_c", "b_ru", "b_c", "r", "u", "c")
    forward = dict(zip(names, [*op.inputs, *op.outputs[:-1]], strict=True))
    d_x, d_h, d_candidate, d_gates = tf.raw_ops.GRUBlockCellGrad(**forward, d_h=gradients[-1])
    x, h = forward["x"], forward["h_prev"]
    d_w_ru, d_b_ru = _affine_gradients(x, h, d_gates)
    d_w_c, d_b_c = _affine_gradients(x, h * forward["r"], d_candidate)
    return [d_x, d_h, d_w_ru, d_w_c, d_b_ru, d_b_c]


def _affine_gradients(x: tf.Tensor, h: tf.Tensor, d_output: tf.Tensor) -> list[tf.Tensor]:
    """Returns the gradients for the kernel and the bias in `concat(x, h) @ kernel + bias`."""
    d_kernel = tf.matmul(tf.concat([x, h], 1), d_output, transpose_a=True)
    return [d_kernel, tf.reduce_sum(d_output, 0)]


for _op, _gradient in {"LSTMBlockCell": _lstm_gradient, "GRUBlockCell": _gru_gradient}.items():
    with contextlib.suppress(KeyError):  # The program already registered a gradient for this op.
        tf.RegisterGradient(_op)(_gradient)


class LSTMWeights:
    """The settings and variables that the ops `LSTMBlockCell` and `BlockLSTM` both take."""

    add_weight: Any

    def _configure(
        self, num_units: int, forget_bias: float, cell_clip: float | None, use_peephole: bool
    ) -> None:
        self._num_units, self._forget_bias = num_units, forget_bias
        self._cell_clip = -1 if cell_clip is None else cell_clip
        self._use_peephole = use_peephole

    def build(self, input_shape: Any) -> None:
        units = self._num_units
        self._kernel = self.add_weight("kernel", [depth(input_shape) + units, 4 * units])
        self._bias = self.add_weight("bias", [4 * units], initializer=tf.zeros_initializer())
        peepholes = _PEEPHOLES if self._use_peephole else {}
        self._peepholes = {key: self.add_weight(name, [units]) for key, name in peepholes.items()}
        self.built = True

    def _op_arguments(self, x: tf.Tensor, state: Any) -> dict[str, Any]:
        if len(state) != 2:
            raise ValueError(f"An LSTM's state must be a pair (c, h), not {state}.")
        peepholes = self._peepholes or dict.fromkeys(_PEEPHOLES, tf.zeros(self._num_units, x.dtype))
        return {
            "x": x,
            "cs_prev": state[0],
            "h_prev": state[1],
            "w": self._kernel,
            "b": self._bias,
            **peepholes,
            "forget_bias": self._forget_bias,
            "cell_clip": self._cell_clip,
            "use_peephole": self._use_peephole,
        }


class LSTMBlockCell(LSTMWeights, LayerCell):
    """An LSTM with the variables of `LSTMCell`."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        dtype: Any = None,
        reuse: Any = None,
        name: str = "lstm_cell",
    ) -> None:
        super().__init__(_reuse=reuse, dtype=dtype, name=name)
        self._configure(num_units, forget_bias, cell_clip, use_peephole)
        self._state_size, self._output_size = LSTMStateTuple(num_units, num_units), num_units

    @no_autograph
    def call(self, inputs: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        step = tf.raw_ops.LSTMBlockCell(**self._op_arguments(inputs, state))
        return step.h, LSTMStateTuple(step.cs, step.h)


class CudnnCompatibleLSTMCell(LSTMBlockCell):
    """Reads `CudnnLSTM`'s checkpoints."""

    def __init__(self, num_units: int, reuse: Any = None) -> None:
        super().__init__(num_units, forget_bias=0, reuse=reuse, name="cudnn_compatible_lstm_cell")


class LSTMBlockFusedCell(LSTMWeights, _Layer):
    """An LSTM over the whole sequence in one op. Outputs past a sequence's length are zero."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        reuse: Any = None,
        dtype: Any = None,
        name: str = "lstm_fused_cell",
    ) -> None:
        super().__init__(_reuse=reuse, dtype=dtype, name=name)
        self._configure(num_units, forget_bias, cell_clip, use_peephole)
        self.input_spec = tf.layers.InputSpec(ndim=3)

    @property
    def num_units(self) -> int:
        return self._num_units

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not isinstance(inputs, list):
            return super().__call__(inputs, *args, **kwargs)
        outputs, state = super().__call__(tf.stack(inputs), *args, **kwargs)
        return tf.unstack(outputs), state

    @no_autograph
    def call(
        self,
        inputs: tf.Tensor,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
    ) -> tuple[tf.Tensor, Any]:
        steps, batch = size_of(inputs, 0), size_of(inputs, 1)
        if initial_state is None:
            if dtype is None:
                raise ValueError("Give either initial_state or dtype.")
            initial_state = [tf.zeros([batch, self._num_units], dtype)] * 2
        longest = steps if sequence_length is None else tf.reduce_max(sequence_length)
        result = tf.raw_ops.BlockLSTM(
            seq_len_max=tf.cast(longest, tf.int64), **self._op_arguments(inputs, initial_state)
        )
        if sequence_length is None:
            return result.h, LSTMStateTuple(result.cs[-1], result.h[-1])

        lengths = tf.ensure_shape(tf.cast(sequence_length, tf.int32), [None])
        # Pick each row's state after its last step. Step 0 is the initial state, for empty rows.
        ends = tf.stack([lengths, tf.range(batch)], 1)
        last = [
            tf.gather_nd(tf.concat([tf.expand_dims(first, 0), rest], 0), ends)
            for first, rest in zip(initial_state, (result.cs, result.h), strict=True)
        ]
        is_within = tf.range(steps)[:, None, None] < lengths[:, None]
        return result.h * tf.cast(is_within, result.h.dtype), LSTMStateTuple(*last)


class GRUBlockCell(LayerCell):
    """A GRU. `cell_size` is an older name for `num_units`."""

    _VARIABLES = ("w_ru", "b_ru", "w_c", "b_c")

    def __init__(
        self,
        num_units: int | None = None,
        cell_size: int | None = None,
        reuse: Any = None,
        name: str = "gru_cell",
    ) -> None:
        super().__init__(_reuse=reuse, name=name)
        if (num_units is None) == (cell_size is None):
            raise ValueError("Give either num_units or cell_size.")
        self._state_size = self._output_size = num_units or cell_size

    def build(self, input_shape: Any) -> None:
        units = self._output_size
        rows = depth(input_shape) + units
        w_ru, b_ru, w_c, b_c = self._VARIABLES
        self._op_weights = {
            "w_ru": self.add_weight(w_ru, [rows, 2 * units]),
            "b_ru": self.add_weight(b_ru, [2 * units], initializer=tf.ones_initializer()),
            "w_c": self.add_weight(w_c, [rows, units]),
            "b_c": self.add_weight(b_c, [units], initializer=tf.zeros_initializer()),
        }
        self.built = True

    @no_autograph
    def call(self, inputs: tf.Tensor, h_prev: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        h = tf.raw_ops.GRUBlockCell(x=inputs, h_prev=h_prev, **self._op_weights).h
        return h, h


class GRUBlockCellV2(GRUBlockCell):
    """A GRU with the variables of `GRUCell`."""

    _VARIABLES = ("gates/kernel", "gates/bias", "candidate/kernel", "candidate/bias")
