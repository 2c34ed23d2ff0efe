"""`tf.contrib.crf`: a linear-chain conditional random field.

A tag path's score is `sum(inputs[t, tag[t]]) + sum(transition_params[tag[t], tag[t + 1]])`, up
to the sequence's length. `inputs` are [batch, time, tags], and tags are [batch, time].
"""

from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from estrata.compat.contrib.rnn.base import Cell, depth


def _sum_at(scores: tf.Tensor, indices: tf.Tensor, counts: Any) -> tf.Tensor:
    """Sums the flattened `scores` at the first `counts` of each row's `indices`."""
    is_within = tf.sequence_mask(counts, tf.shape(indices)[1])
    picked = tf.gather(tf.reshape(scores, [-1]), tf.where_v2(is_within, indices, 0))
    return tf.reduce_sum(tf.where_v2(is_within, picked, tf.zeros([], picked.dtype)), 1)


def crf_unary_score(tag_indices: Any, sequence_lengths: Any, inputs: Any) -> tf.Tensor:
    """The inputs' part of each path's score."""
    batch, steps, tags = tf.unstack(tf.shape(inputs), 3)
    starts = tf.reshape(tf.range(batch * steps) * tags, [batch, steps])
    return _sum_at(inputs, starts + tf.cast(tag_indices, tf.int32), sequence_lengths)


def crf_binary_score(tag_indices: Any, sequence_lengths: Any, transition_params: Any) -> tf.Tensor:
    """The transitions' part of each path's score."""
    tags = tf.cast(tag_indices, tf.int32)
    indices = tags[:, :-1] * tf.shape(transition_params)[0] + tags[:, 1:]
    return _sum_at(transition_params, indices, _transition_counts(sequence_lengths))


def crf_sequence_score(
    inputs: Any, tag_indices: Any, sequence_lengths: Any, transition_params: Any
) -> tf.Tensor:
    unary = crf_unary_score(tag_indices, sequence_lengths, inputs)
    return unary + crf_binary_score(tag_indices, sequence_lengths, transition_params)


def crf_multitag_sequence_score(
    inputs: Any, tag_bitmap: Any, sequence_lengths: Any, transition_params: Any
) -> tf.Tensor:
    """The log-sum-exp of the scores of the paths that keep to the tags marked in `tag_bitmap`."""
    allowed = tf.where_v2(tag_bitmap, inputs, -np.inf)
    return crf_log_norm(allowed, sequence_lengths, transition_params)


def crf_log_norm(inputs: Any, sequence_lengths: Any, transition_params: Any) -> tf.Tensor:
    """The log-sum-exp of every path's score, or zero for an empty sequence."""
    inputs = tf.convert_to_tensor(inputs)
    cell = CrfForwardRnnCell(transition_params)
    _, alphas = _forward(cell, inputs, sequence_lengths, inputs.dtype)
    total = tf.reduce_logsumexp(alphas, 1)
    return tf.where(tf.greater(sequence_lengths, 0), total, tf.zeros_like(total))


def crf_log_likelihood(
    inputs: Any, tag_indices: Any, sequence_lengths: Any, transition_params: Any = None
) -> tuple[tf.Tensor, Any]:
    """Returns each path's log probability, and `transition_params`, which is created if None."""
    if transition_params is None:
        transition_params = tf.get_variable("transitions", [depth(inputs.shape)] * 2)
    score = crf_sequence_score(inputs, tag_indices, sequence_lengths, transition_params)
    return score - crf_log_norm(inputs, sequence_lengths, transition_params), transition_params


def crf_decode(
    potentials: Any, transition_params: Any, sequence_length: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each sequence's best path, padded with zeros, and its score."""
    potentials = tf.convert_to_tensor(potentials)
    cell = CrfDecodeForwardRnnCell(transition_params)
    pointers, scores = _forward(cell, potentials, sequence_length, tf.int32)
    last_step = _transition_counts(sequence_length)
    steps = tf.range(tf.shape(potentials)[1])

    def step_back(later_tags: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        earlier_tags = tf.gather(pointers[:, step], later_tags, batch_dims=1)
        return tf.where(step < last_step, earlier_tags, later_tags)

    last_tags = tf.argmax(scores, 1, output_type=tf.int32)
    tags = tf.transpose(tf.scan(step_back, steps, last_tags, back_prop=False, reverse=True))
    tags = tf.where_v2(steps <= last_step[:, None], tags, 0)
    tags.set_shape(potentials.shape[:2])
    return tags, tf.reduce_max(scores, 1)


def viterbi_decode(score: np.ndarray, transition_params: np.ndarray) -> tuple[list[Any], Any]:
    """`crf_decode` in NumPy, for one sequence's scores of [time, tags]."""
    best, pointers = score[0], []
    for step in score[1:]:
        paths = best[:, None] + transition_params
        pointers.append(paths.argmax(0).astype(np.int32))
        best = (step + paths.max(0)).astype(score.dtype)
    tags = [best.argmax()]
    while pointers:
        tags.append(pointers.pop()[tags[-1]])
    return tags[::-1], best.max()


def _transition_counts(sequence_lengths: Any) -> tf.Tensor:
    return tf.maximum(tf.cast(sequence_lengths, tf.int32) - 1, 0)


def _forward(cell: Any, inputs: tf.Tensor, sequence_lengths: Any, dtype: Any) -> tuple[Any, Any]:
    # The first step becomes the initial state. Padding at the end keeps the loop from being empty.
    rest = tf.pad(inputs[:, 1:], [[0, 0], [0, 1], [0, 0]])
    return tf.nn.dynamic_rnn(cell, rest, _transition_counts(sequence_lengths), inputs[:, 0], dtype)


class _TransitionCell(Cell):
    """A cell whose state holds, for each tag, the score of the paths that end in that tag."""

    def __init__(self, transition_params: Any) -> None:
        super().__init__()
        self._transitions = tf.convert_to_tensor(transition_params)
        self._state_size = self._output_size = depth(self._transitions.shape)

    def _add_transitions(self, state: tf.Tensor) -> tf.Tensor:
        """Returns scores of shape [batch, this tag, next tag]."""
        return tf.expand_dims(state, 2) + self._transitions


class CrfForwardRnnCell(_TransitionCell):
    """A step of the forward algorithm."""

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        alphas = inputs + tf.reduce_logsumexp(self._add_transitions(state), 1)
        return alphas, alphas


class CrfDecodeForwardRnnCell(_TransitionCell):
    """A step of Viterbi's algorithm. Its output is the best tag before each tag."""

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        paths = self._add_transitions(state)
        return tf.argmax(paths, 1, output_type=tf.int32), inputs + tf.reduce_max(paths, 1)


class CrfDecodeBackwardRnnCell(Cell):
    """Follows `CrfDecodeForwardRnnCell`'s outputs one step back, from tags of [batch, 1]."""

    _state_size = _output_size = 1

    def __init__(self, num_tags: int) -> None:
        super().__init__()

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        tags = tf.gather(inputs, state, batch_dims=1)
        return tags, tags
