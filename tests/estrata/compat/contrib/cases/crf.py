import numpy as np
import tensorflow as tf
from tensorflow.contrib import crf

from ._inputs import numbers, unsized, variable

TAGS = np.array([[2, 0, 1, 1, 0], [1, 2, 0, 0, 0], [2, 1, 1, 0, 0], [0, 2, 2, 1, 2]])
LENGTHS = np.array([4, 1, 0, 5])


def _all(inputs, tags, lengths):
    likelihood, transitions = crf.crf_log_likelihood(inputs, tags, lengths)
    return likelihood, crf.crf_decode(inputs, transitions, lengths)


def likelihood_and_decoding():
    inputs = unsized(variable("inputs", 4, 5, 3), axes=2)
    return _all(inputs, unsized(TAGS, axes=2), unsized(LENGTHS.astype(np.int32)))


def known_sizes():
    inputs = variable("inputs", 4, 5, 3) * 3
    return _all(inputs, tf.constant(TAGS, tf.int32), tf.constant(LENGTHS))


def one_step():
    inputs = unsized(variable("inputs", 4, 1, 3), axes=2)
    return _all(inputs, unsized(TAGS[:, :1], axes=2), unsized([1, 1, 0, 1]))


def scores():
    inputs, transitions = variable("inputs", 4, 5, 3), variable("transitions", 3, 3)
    tags, lengths = tf.constant(TAGS), tf.constant(LENGTHS)
    allowed = tf.constant((numbers("allowed", 4, 5, 3) > 0) | np.eye(3, dtype=bool)[TAGS])
    return [
        crf.crf_unary_score(tags, lengths, inputs),
        crf.crf_binary_score(tags, lengths, transitions),
        crf.crf_sequence_score(inputs, tags, lengths, transitions),
        crf.crf_log_norm(inputs, lengths, transitions),
        crf.crf_multitag_sequence_score(inputs, allowed, lengths, transitions),
    ]


def cells():
    inputs, state, transitions = variable("x", 4, 3), variable("s", 4, 3), variable("t", 3, 3)
    pointers, best = crf.CrfDecodeForwardRnnCell(transitions)(inputs, state)
    backward = crf.CrfDecodeBackwardRnnCell(3)
    forward = crf.CrfForwardRnnCell(transitions)
    return [
        (forward(inputs, state), forward.state_size, forward.output_size),
        (pointers, best),
        (backward(pointers, tf.constant([[2], [0], [1], [2]])), backward.state_size),
    ]


def viterbi():
    transitions = numbers("transitions", 4, 4)
    return [crf.viterbi_decode(numbers("scores", steps, 4), transitions) for steps in (1, 2, 9)]
