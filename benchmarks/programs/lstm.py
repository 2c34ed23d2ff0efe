"""An LSTM that classifies lines of text, which are split, looked up and padded."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

tf1 = tf.compat.v1
WORDS = 5000


def write() -> None:
    random = np.random.default_rng(0)
    Path("words.txt").write_text("".join(f"w{word}\n" for word in range(WORDS)))
    with open("sentences.tsv", "w") as file:
        for length in random.integers(4, 21, size=10_000):
            words = random.zipf(1.3, length) % (2 * WORDS)
            print(int(2 in words), " ".join(f"w{word}" for word in words), sep="\t", file=file)


def input_fn() -> tf.data.Dataset:
    words = tf.lookup.TextFileInitializer(
        "words.txt",
        tf.string,
        tf.lookup.TextFileIndex.WHOLE_LINE,
        tf.int64,
        tf.lookup.TextFileIndex.LINE_NUMBER,
    )
    vocabulary = tf.lookup.StaticVocabularyTable(words, num_oov_buckets=1)

    def parse(line: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        fields = tf.strings.split(line, "\t")
        ids = vocabulary.lookup(tf.strings.split(fields[1]))
        return {"ids": ids, "length": tf.size(ids)}, tf.strings.to_number(fields[0], tf.int32)

    sentences = tf.data.TextLineDataset("sentences.tsv").map(parse).shuffle(1000).repeat()
    return sentences.padded_batch(32, ({"ids": [None], "length": []}, [])).prefetch(1)


def model_fn(features: Any, labels: Any, mode: str) -> tf.estimator.EstimatorSpec:
    embeddings = tf1.get_variable("embeddings", [WORDS + 1, 32])
    _, state = tf1.nn.dynamic_rnn(
        tf1.nn.rnn_cell.LSTMCell(64),
        tf.nn.embedding_lookup(embeddings, features["ids"]),
        sequence_length=features["length"],
        dtype=tf.float32,
    )
    loss = tf1.losses.sparse_softmax_cross_entropy(labels, tf1.layers.dense(state.h, 2))
    variables = tf1.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 5.0)
    train_op = tf1.train.AdamOptimizer().apply_gradients(
        zip(gradients, variables, strict=True), tf1.train.get_global_step()
    )
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def build(config: tf.estimator.RunConfig) -> tuple[Any, ...]:
    return tf.estimator.Estimator(model_fn, config=config), input_fn
