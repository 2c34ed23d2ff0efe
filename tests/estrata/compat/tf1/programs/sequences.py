"""Recurrent networks."""

import numpy as np
import tensorflow as tf
from common import ROWS, batches, by, classify, config

random = np.random.RandomState(2)
WORDS = random.randint(0, 9, (ROWS, 5))
FEATURES = {"words": WORDS, "length": random.randint(2, 6, ROWS).astype(np.int32)}


def embedded(features):
    return tf.contrib.layers.embed_sequence(features["words"], vocab_size=9, embed_dim=4)


def input_fn():
    return batches(FEATURES, WORDS[:, 0] % 2)


def dynamic_rnn(model_dir):
    def model_fn(features, labels, mode):
        cell = tf.nn.rnn_cell.MultiRNNCell([tf.nn.rnn_cell.LSTMCell(4), tf.contrib.rnn.GRUCell(3)])
        _, state = tf.nn.dynamic_rnn(cell, embedded(features), features["length"], dtype=tf.float32)
        return classify(
            mode, tf.layers.dense(state[-1], 2), labels, by(tf.train.AdamOptimizer(0.02))
        )

    return tf.estimator.Estimator(model_fn, config=config(model_dir)), input_fn


def fused_lstm_with_crf(model_dir):
    def model_fn(features, labels, mode):
        lengths, steps = features["length"], tf.transpose(embedded(features), [1, 0, 2])
        forward = tf.contrib.rnn.LSTMBlockFusedCell(3)
        backward = tf.contrib.rnn.TimeReversedFusedRNN(tf.contrib.rnn.LSTMBlockFusedCell(3))
        outputs = [
            cell(steps, dtype=tf.float32, sequence_length=lengths)[0]
            for cell in (forward, backward)
        ]
        logits = tf.layers.dense(tf.transpose(tf.concat(outputs, -1), [1, 0, 2]), 3)
        likelihood, transitions = tf.contrib.crf.crf_log_likelihood(logits, labels, lengths)
        loss = -tf.reduce_mean(likelihood)
        if mode == tf.estimator.ModeKeys.TRAIN:
            train_op = by(tf.train.AdagradOptimizer(0.2))(loss)
            return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
        tags, _ = tf.contrib.crf.crf_decode(logits, transitions, lengths)
        metrics = {"accuracy": tf.metrics.accuracy(labels, tags, tf.sequence_mask(lengths, 5))}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)

    estimator = tf.estimator.Estimator(model_fn, config=config(model_dir))
    return estimator, lambda: batches(FEATURES, (WORDS % 3).astype(np.int32))


def keras_layers_in_a_model_fn(model_dir):
    def model_fn(features, labels, mode):
        net = tf.keras.layers.Embedding(9, 4).apply(features["words"])
        net = tf.keras.layers.Bidirectional(tf.keras.layers.LSTM(3, return_sequences=True))(net)
        logits = tf.keras.layers.Dense(2)(tf.keras.layers.GRU(3)(net))
        return classify(mode, logits, labels, by(tf.train.GradientDescentOptimizer(0.5)))

    return tf.estimator.Estimator(model_fn, config=config(model_dir)), input_fn


PROGRAMS = [dynamic_rnn, fused_lstm_with_crf, keras_layers_in_a_model_fn]
