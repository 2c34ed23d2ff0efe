import tensorflow as tf
from tensorflow.contrib import legacy_seq2seq, rnn

from ._inputs import error_of, variable


def decoder():
    def run(scope, loop_function=None):
        cell = rnn.BasicRNNCell(2)
        return legacy_seq2seq.rnn_decoder(steps, tf.ones([4, 2]), cell, loop_function, scope)

    steps = tf.unstack(variable("inputs", 3, 4, 2))
    return run(None), run("looped", lambda output, step: output * step)


def losses():
    logits = tf.unstack(variable("logits", 2, 3, 4))
    targets = tf.unstack(tf.constant([[0, 3, 1], [2, 2, 1]]))
    weights = tf.unstack(tf.constant([[1.0, 0.0, 0.5], [2.0, 0.0, 0.0]]))

    def own(labels, logits):
        return tf.reduce_sum(tf.one_hot(labels, 4) * logits, 1)

    return [
        legacy_seq2seq.sequence_loss_by_example(logits, targets, weights),
        legacy_seq2seq.sequence_loss(logits, targets, weights),
        legacy_seq2seq.sequence_loss(logits, targets, weights, False, False, own),
        error_of(legacy_seq2seq.sequence_loss, logits, targets[:1], weights),
    ]
