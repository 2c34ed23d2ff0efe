"""`dynamic_decode`, which runs a decoder in a loop, and `BasicDecoder`."""

import abc
import contextlib
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.python.ops.rnn_cell_impl import assert_like_rnncell

from estrata.compat.contrib.rnn.base import tensor_of_rank, transpose_batch_time
from estrata.compat.contrib.seq2seq.helpers import Helper

_map = tf.nest.map_structure


class Decoder(abc.ABC):
    @property
    def batch_size(self) -> Any:
        raise NotImplementedError

    @property
    def output_size(self) -> Any:
        raise NotImplementedError

    @property
    def output_dtype(self) -> Any:
        raise NotImplementedError

    @property
    def tracks_own_finished(self) -> bool:
        """Unless this is true, a row that has finished stays finished."""
        return False

    @abc.abstractmethod
    def initialize(self, name: Any = None) -> tuple[Any, Any, Any]:
        """Returns which rows have finished already, the first inputs and the first state."""

    @abc.abstractmethod
    def step(self, time: Any, inputs: Any, state: Any, name: Any = None) -> tuple[Any, ...]:
        """Returns the outputs, the next state, the next inputs, and which rows have finished."""

    def finalize(self, outputs: Any, final_state: Any, sequence_lengths: Any) -> tuple[Any, Any]:
        """May change the outputs, which are time-major, and the last state."""
        raise NotImplementedError


def check_cell_and_layer(cell: Any, output_layer: Any) -> None:
    assert_like_rnncell("cell", cell)
    if output_layer is not None and not hasattr(output_layer, "compute_output_shape"):
        raise TypeError(f"output_layer must be a Layer, not {output_layer!r}.")


class BasicDecoderOutput(NamedTuple):
    rnn_output: Any
    sample_id: Any


class BasicDecoder(Decoder):
    """Runs a cell and then `output_layer`, on the inputs that a helper picks."""

    def __init__(
        self, cell: Any, helper: Helper, initial_state: Any, output_layer: Any = None
    ) -> None:
        check_cell_and_layer(cell, output_layer)
        if not isinstance(helper, Helper):
            raise TypeError(f"helper must be a Helper, not {helper!r}.")
        self._cell, self._helper = cell, helper
        self._initial_state, self._output_layer = initial_state, output_layer

    @property
    def batch_size(self) -> Any:
        return self._helper.batch_size

    def _rnn_output_size(self) -> Any:
        if self._output_layer is None:
            return self._cell.output_size
        batches = _map(tf.TensorShape([None]).concatenate, self._cell.output_size)
        return _map(lambda shape: shape[1:], self._output_layer.compute_output_shape(batches))

    @property
    def output_size(self) -> Any:
        return BasicDecoderOutput(self._rnn_output_size(), self._helper.sample_ids_shape)

    @property
    def output_dtype(self) -> Any:
        dtype = tf.nest.flatten(self._initial_state)[0].dtype
        dtypes = _map(lambda _: dtype, self._rnn_output_size())
        return BasicDecoderOutput(dtypes, self._helper.sample_ids_dtype)

    def initialize(self, name: Any = None) -> tuple[Any, Any, Any]:
        return *self._helper.initialize(), self._initial_state

    def step(self, time: Any, inputs: Any, state: Any, name: Any = None) -> tuple[Any, ...]:
        with tf.name_scope(name, "BasicDecoderStep"):
            outputs, state = self._cell(inputs, state)
            if self._output_layer is not None:
                outputs = self._output_layer(outputs)
            step_values = {"time": time, "outputs": outputs, "state": state}
            ids = self._helper.sample(**step_values)
            finished, inputs, state = self._helper.next_inputs(**step_values, sample_ids=ids)
        return BasicDecoderOutput(outputs, ids), state, inputs, finished


class _Loop(NamedTuple):
    time: tf.Tensor
    finished: tf.Tensor
    inputs: Any
    state: Any
    lengths: tf.Tensor
    outputs: Any


def _advance(decoder: Decoder, impute_finished: bool, loop: _Loop) -> _Loop:
    def keep_if_finished(old: Any, new: Any) -> Any:
        if isinstance(old, tf.TensorArray):
            return new
        new.set_shape(old.shape)
        return new if new.shape.rank == 0 else tf.where(loop.finished, old, new)

    outputs, state, inputs, finished = decoder.step(loop.time, loop.inputs, loop.state)
    if impute_finished:
        outputs = _map(lambda each: tf.where(loop.finished, tf.zeros_like(each), each), outputs)
        state = _map(keep_if_finished, loop.state, state)
    return _Loop(
        time=loop.time + 1,
        finished=finished if decoder.tracks_own_finished else loop.finished | finished,
        inputs=inputs,
        state=state,
        lengths=tf.where(loop.finished, loop.lengths, tf.zeros_like(loop.lengths) + loop.time + 1),
        outputs=_map(lambda array, each: array.write(loop.time, each), loop.outputs, outputs),
    )


def _start(decoder: Decoder) -> _Loop:
    finished, inputs, state = decoder.initialize()
    batch = tf.TensorShape([tf.get_static_value(tf.convert_to_tensor(decoder.batch_size))])

    def new_array(size: Any, dtype: tf.DType) -> tf.TensorArray:
        shape = batch.concatenate(size) if isinstance(size, tf.TensorShape) and size.rank else None
        return tf.TensorArray(dtype, 0, dynamic_size=True, element_shape=shape)

    finished = tf.convert_to_tensor(finished)
    arrays = _map(new_array, decoder.output_size, decoder.output_dtype)
    return _Loop(tf.constant(0), finished, inputs, state, tf.zeros_like(finished, tf.int32), arrays)


def dynamic_decode(
    decoder: Decoder,
    output_time_major: bool = False,
    impute_finished: bool = False,
    maximum_iterations: Any = None,
    parallel_iterations: int = 32,
    swap_memory: bool = False,
    scope: Any = None,
) -> tuple[Any, Any, tf.Tensor]:
    """Steps until every row has finished. Returns the outputs, the last state and the lengths.

    With `impute_finished`, a finished row keeps its state, and its outputs are zero.
    """
    if not isinstance(decoder, Decoder):
        raise TypeError(f"decoder must be a Decoder, not {decoder!r}.")
    with tf.variable_scope(scope, "decoder") as variables:
        # Fetch the weights from a ps once, unless an outer loop may be changing them.
        if not variables.caching_device and not tf.get_default_graph()._get_control_flow_context():
            variables.set_caching_device(lambda op: op.device)
        if maximum_iterations is not None:
            maximum_iterations = tensor_of_rank(0, tf.int32, maximum_iterations=maximum_iterations)
        last = tf.while_loop(
            lambda *loop: ~tf.reduce_all(_Loop(*loop).finished),
            lambda *loop: _advance(decoder, impute_finished, _Loop(*loop)),
            _start(decoder),
            parallel_iterations=parallel_iterations,
            swap_memory=swap_memory,
            maximum_iterations=maximum_iterations,
        )
        outputs, state = _map(lambda array: array.stack(), last.outputs), last.state
        with contextlib.suppress(NotImplementedError):
            outputs, state = decoder.finalize(outputs, state, last.lengths)
        if not output_time_major:
            outputs = _map(transpose_batch_time, outputs)
    return outputs, state, last.lengths
