"""A decoder that keeps the best few sequences of each row, and the functions that order them."""

import logging
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from estrata.compat.contrib.rnn.base import size_of, tensor_of_rank
from estrata.compat.contrib.seq2seq.attention_wrapper import AttentionWrapperState
from estrata.compat.contrib.seq2seq.decoder import Decoder, check_cell_and_layer
from estrata.compat.contrib.seq2seq.helpers import embedding_fn

_log = logging.getLogger(__name__)
_map = tf.nest.map_structure


class BeamSearchDecoderState(NamedTuple):
    cell_state: Any
    log_probs: Any
    finished: Any
    lengths: Any
    accumulated_attention_probs: Any


class BeamSearchDecoderOutput(NamedTuple):
    scores: Any
    predicted_ids: Any
    parent_ids: Any


class FinalBeamSearchDecoderOutput(NamedTuple):
    """`predicted_ids` has complete sequences, best first. The other field is per step."""

    predicted_ids: Any
    beam_search_decoder_output: Any


def _map_batches(function: Any, nest: Any) -> Any:
    """Maps over a nest, but leaves alone each `TensorArray` and scalar, such as a step counter."""

    def apply(value: Any) -> Any:
        has_no_batch = isinstance(value, tf.TensorArray) or value.shape.rank == 0
        return value if has_no_batch else function(value)

    return _map(apply, nest)


def _mean_alignments(cell_state: Any) -> tf.Tensor:
    layers = [cell_state, *(cell_state if isinstance(cell_state, tuple) else ())]
    per_layer = [each.alignments for each in layers if isinstance(each, AttentionWrapperState)]
    if not per_layer:
        raise ValueError("coverage_penalty_weight needs a cell with an AttentionWrapper.")
    return tf.reduce_mean([tf.reduce_mean(tf.nest.flatten(each), 0) for each in per_layer], 0)


class BeamSearchDecoder(Decoder):
    """`initial_state`, and any memory, must be repeated `beam_width` times by `tile_batch`.

    A sequence scores `log(probability) / ((5 + length) / 6) ** length_penalty_weight`. A finished
    one adds `coverage_penalty_weight * sum(log(min(attention, 1)))`, over the memory.
    """

    def __init__(
        self,
        cell: Any,
        embedding: Any,
        start_tokens: Any,
        end_token: Any,
        initial_state: Any,
        beam_width: int,
        output_layer: Any = None,
        length_penalty_weight: Any = 0.0,
        coverage_penalty_weight: Any = 0.0,
        reorder_tensor_arrays: bool = True,
    ) -> None:
        check_cell_and_layer(cell, output_layer)
        self._cell, self._output_layer, self._beam_width = cell, output_layer, beam_width
        self._length_penalty_weight = length_penalty_weight
        self._coverage_penalty_weight = coverage_penalty_weight
        self._has_coverage = tf.is_tensor(coverage_penalty_weight) or coverage_penalty_weight != 0
        self._reorder_tensor_arrays = reorder_tensor_arrays
        self._embedding_fn = embedding_fn(embedding)
        self._end_token = tensor_of_rank(0, tf.int32, end_token=end_token)
        start_tokens = tensor_of_rank(1, tf.int32, start_tokens=start_tokens)
        self._batch_size, self._rows = tf.size(start_tokens), size_of(start_tokens, 0)
        self._start_tokens = tf.tile(start_tokens[:, None], [1, beam_width])
        self._start_inputs = self._embedding_fn(self._start_tokens)
        self._initial_cell_state = self._split(initial_state)
        self._dtype = tf.nest.flatten(self._initial_cell_state)[0].dtype

    batch_size = property(lambda self: self._batch_size)
    tracks_own_finished = property(lambda self: True)

    @property
    def output_size(self) -> Any:
        return BeamSearchDecoderOutput(*[tf.TensorShape([self._beam_width])] * 3)

    @property
    def output_dtype(self) -> Any:
        return BeamSearchDecoderOutput(self._dtype, tf.int32, tf.int32)

    def _split(self, nest: Any) -> Any:
        return _map_batches(lambda x: _reshape_front(x, 1, [self._rows, self._beam_width]), nest)

    def _merge(self, nest: Any) -> Any:
        return _map_batches(lambda x: _reshape_front(x, 2, [self._rows * self._beam_width]), nest)

    def initialize(self, name: Any = None) -> tuple[Any, Any, Any]:
        # The beams start identical, so extend only the first, to avoid duplicates.
        is_spare = tf.broadcast_to(tf.range(self._beam_width) > 0, [self._rows, self._beam_width])
        zeros = tf.zeros_like(is_spare, self._dtype)
        state = BeamSearchDecoderState(
            self._initial_cell_state,
            tf.where(is_spare, zeros - np.inf, zeros),
            is_spare,
            tf.zeros_like(is_spare, tf.int64),
            _mean_alignments(self._initial_cell_state) if self._has_coverage else (),
        )
        return is_spare, self._start_inputs, state

    def step(self, time: Any, inputs: Any, state: Any, name: Any = None) -> tuple[Any, ...]:
        with tf.name_scope(name, "BeamSearchDecoderStep"):
            logits, inner = self._split(self._cell(*self._merge((inputs, state.cell_state))))
            if self._output_layer is not None:
                logits = self._output_layer(logits)
            outputs, chosen = self._search(logits, state._replace(cell_state=inner))
            for new, old in zip(tf.nest.flatten(chosen), tf.nest.flatten(state), strict=True):
                if isinstance(new, tf.Tensor):  # A loop's variables must keep their shapes.
                    new.set_shape(old.shape)
            inputs = tf.cond(
                tf.reduce_all(chosen.finished),
                lambda: self._start_inputs,
                lambda: self._embedding_fn(outputs.predicted_ids),
            )
        return outputs, chosen, inputs, chosen.finished

    def _search(self, logits: tf.Tensor, state: Any) -> tuple[Any, BeamSearchDecoderState]:
        """Picks the best of all the extensions, which are [batch, beam, vocabulary]."""
        dtype, vocab_size, is_active = logits.dtype, size_of(logits, 2), ~state.finished
        is_end = tf.equal(tf.range(vocab_size), self._end_token)
        # A finished beam can only repeat the end token, at no cost.
        padding = tf.cast(~is_end, dtype) * dtype.min
        steps = tf.where_v2(is_active[..., None], tf.nn.log_softmax(logits), padding)
        log_probs = state.log_probs[..., None] + steps
        lengths = state.lengths[..., None] + tf.cast(is_active[..., None] & ~is_end, tf.int64)
        scores = log_probs / ((5 + tf.cast(lengths, dtype)) / 6) ** self._length_penalty_weight

        coverage = state.accumulated_attention_probs
        if self._has_coverage:
            coverage += _mean_alignments(state.cell_state) * tf.cast(is_active[..., None], dtype)
            # A position with no attention at all is padding.
            logs = tf.log(tf.where_v2(coverage > 0, tf.minimum(coverage, 1), 1))
            penalty = tf.reduce_sum(logs, 2) * tf.cast(state.finished, dtype)
            scores += self._coverage_penalty_weight * penalty[..., None]

        scores, best = tf.nn.top_k(tf.reshape(scores, [self._rows, -1]), self._beam_width)
        parents, ids = best // vocab_size, best % vocab_size
        lengths = state.lengths + tf.cast(is_active, tf.int64)
        grown = (state.cell_state, state.finished, lengths, coverage)
        inner, finished, lengths, coverage = _map_batches(
            lambda each: tf.gather(each, parents, batch_dims=1), grown
        )
        log_probs = tf.gather(tf.reshape(log_probs, [self._rows, -1]), best, batch_dims=1)
        finished |= tf.equal(ids, self._end_token)
        state = BeamSearchDecoderState(inner, log_probs, finished, lengths, coverage)
        return BeamSearchDecoderOutput(scores, ids, parents), state

    def finalize(self, outputs: Any, final_state: Any, sequence_lengths: Any) -> tuple[Any, Any]:
        def reorder(value: Any) -> Any:
            if not isinstance(value, tf.TensorArray) or not self._can_reorder(value.element_shape):
                return value
            return gather_tree_from_array(value.stack(), outputs.parent_ids, final_state.lengths)

        max_lengths = tf.reduce_max(final_state.lengths, 1)
        ids = gather_tree(outputs.predicted_ids, outputs.parent_ids, max_lengths, self._end_token)
        if self._reorder_tensor_arrays:
            final_state = final_state._replace(cell_state=_map(reorder, final_state.cell_state))
        return FinalBeamSearchDecoderOutput(ids, outputs), final_state

    def _can_reorder(self, shape: tf.TensorShape) -> bool:
        """Whether 1.15 reordered a `TensorArray` of this shape, which also made it a tensor."""
        if shape.rank:
            rows, *inner = shape.as_list()
            if rows is None or tf.is_tensor(self._rows):
                return True
            is_flat = rows == self._rows * self._beam_width
            if is_flat and (inner[:1] in ([], [None]) or self._beam_width == inner[0] == 1):
                return True
        _log.warning(
            "As in TensorFlow 1.15, a TensorArray of %s in the cell's state is not put in the "
            "order of the final beams. tf.contrib.seq2seq.python.ops.beam_search_decoder's "
            "gather_tree_from_array does that.",
            shape,
        )
        return False


def _reshape_front(tensor: tf.Tensor, axes: int, sizes: list[Any]) -> tf.Tensor:
    """Replaces the first `axes` axes, and keeps what is known of the others."""
    if tensor.shape.rank is None:
        raise ValueError(f"A beam search needs to know the rank of {tensor.name}.")
    return tf.reshape(tensor, sizes + [size_of(tensor, i) for i in range(axes, tensor.shape.rank)])


def tile_batch(t: Any, multiplier: Any, name: str | None = None) -> Any:
    """Repeats each row of each tensor in a nest: a, b becomes a, a, b, b."""

    def repeat(value: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(value)
        if not tensor.shape.rank:
            raise ValueError(f"tile_batch needs a batch axis, but got the shape {tensor.shape}.")
        copies = tf.tile(tensor[:, None], [1, multiplier] + [1] * (tensor.shape.rank - 1))
        return _reshape_front(copies, 2, [size_of(tensor, 0) * multiplier])

    with tf.name_scope(name, "tile_batch"):
        return tf.nest.map_structure(repeat, t)


def _steps(ids: tf.Tensor) -> tf.Tensor:
    return tf.range(tf.shape(ids)[0])[:, None, None]


def _ancestors(parent_ids: tf.Tensor, max_lengths: Any) -> tf.Tensor:
    """Returns the beam that each final beam descends from at each step, as [time, batch, beam]."""
    has_next = _steps(parent_ids) + 1 < tf.minimum(max_lengths, tf.shape(parent_ids)[0])[:, None]
    identity = tf.zeros_like(parent_ids) + tf.range(tf.shape(parent_ids)[2])
    links = tf.where_v2(has_next, tf.roll(parent_ids, -1, 0), identity)

    def step_back(beams: tf.Tensor, parents: tf.Tensor) -> tf.Tensor:
        return tf.gather(parents, beams, batch_dims=1)

    return tf.scan(step_back, links, identity[0], back_prop=False, reverse=True)


def gather_tree(
    step_ids: Any, parent_ids: Any, max_sequence_lengths: Any, end_token: Any, name: Any = None
) -> tf.Tensor:
    """Returns each final beam's ids, as [time, batch, beam], padded with `end_token`."""
    with tf.name_scope(name, "GatherTree"):
        step_ids = tf.convert_to_tensor(step_ids)
        max_lengths = tf.cast(max_sequence_lengths, tf.int32)
        beams = _ancestors(tf.convert_to_tensor(parent_ids), max_lengths)
        ids = tf.gather(step_ids, beams, batch_dims=2)
        has_ended = tf.cumsum(tf.cast(tf.equal(ids, end_token), tf.int32)) > 0
        ids = tf.where_v2(has_ended | (_steps(ids) >= max_lengths[:, None]), end_token, ids)
        ids.set_shape(step_ids.shape)
        return ids


def gather_tree_from_array(t: tf.Tensor, parent_ids: tf.Tensor, sequence_length: Any) -> tf.Tensor:
    """Puts values of [time, batch * beam, ...] in the order of the final beams."""
    lengths = tf.cast(sequence_length, tf.int32)
    beams = _ancestors(parent_ids, tf.reduce_max(lengths, 1))
    beams = tf.where_v2(_steps(beams) < lengths, beams, tf.range(tf.shape(beams)[2]))
    values = tf.reshape(t, tf.concat([tf.shape(beams), [-1]], 0))
    ordered = tf.reshape(tf.gather(values, beams, batch_dims=2), tf.shape(t))
    ordered.set_shape(t.shape)
    return ordered
