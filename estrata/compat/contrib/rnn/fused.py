"""Cells that take a whole sequence, as [time, batch, depth] or as a list of [batch, depth]."""

import abc
from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.rnn.base import LSTMStateTuple, no_autograph, size_of
from estrata.compat.contrib.rnn.block import LSTMWeights

_Layer: Any = tf.layers.Layer


class FusedRNNCell(abc.ABC):
    @abc.abstractmethod
    def __call__(
        self,
        inputs: Any,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> tuple[Any, Any]:
        """Gives every step's output, in the form of `inputs`, and the last state."""


class FusedRNNCellAdaptor(FusedRNNCell):
    """Runs an ordinary cell over the sequence."""

    def __init__(self, cell: Any, use_dynamic_rnn: bool = False) -> None:
        self._cell, self._use_dynamic_rnn = cell, use_dynamic_rnn

    def __call__(
        self,
        inputs: Any,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> tuple[Any, Any]:
        is_list = isinstance(inputs, list)
        options = {"sequence_length": sequence_length, "dtype": dtype, "scope": scope}
        if self._use_dynamic_rnn:
            whole = tf.stack(inputs) if is_list else inputs
            outputs, state = tf.nn.dynamic_rnn(
                self._cell, whole, initial_state=initial_state, time_major=True, **options
            )
            return tf.unstack(outputs) if is_list else outputs, state
        steps = inputs if is_list else tf.unstack(inputs)
        outputs, state = tf.nn.static_rnn(self._cell, steps, initial_state, **options)
        return outputs if is_list else tf.stack(outputs), state


class TimeReversedFusedRNN(FusedRNNCell):
    """Runs a fused cell from each sequence's end to its start."""

    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def __call__(
        self,
        inputs: Any,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> tuple[Any, Any]:
        def backwards(steps: Any) -> Any:
            # As in 1.15, a list is reversed whole, whatever the lengths.
            if isinstance(steps, list) or sequence_length is None:
                return steps[::-1]
            return tf.reverse_sequence(steps, sequence_length, seq_axis=0, batch_axis=1)

        outputs, state = self._cell(
            backwards(inputs),
            initial_state=initial_state,
            dtype=dtype,
            sequence_length=sequence_length,
            scope=scope,
        )
        return backwards(outputs), state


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
        run = tf.raw_ops.BlockLSTM(
            seq_len_max=tf.cast(longest, tf.int64), **self._op_arguments(inputs, initial_state)
        )
        if sequence_length is None:
            return run.h, LSTMStateTuple(run.cs[-1], run.h[-1])

        lengths = tf.ensure_shape(tf.cast(sequence_length, tf.int32), [None])
        ends = tf.stack([lengths, tf.range(batch)], 1)
        last = [
            tf.gather_nd(tf.concat([tf.expand_dims(first, 0), rest], 0), ends)
            for first, rest in zip(initial_state, (run.cs, run.h), strict=True)
        ]
        is_within = tf.range(steps)[:, None, None] < lengths[:, None]
        return run.h * tf.cast(is_within, run.h.dtype), LSTMStateTuple(*last)
