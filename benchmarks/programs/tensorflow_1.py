"""A TensorFlow 1 program: a one-shot iterator, `input_layer` and `tf.contrib.layers`."""

from typing import Any

import numpy as np
import tensorflow as tf

NUMBERS = ["age", "income", "tenure", "calls"]
CATEGORIES = ["plan", "region", "device", "city"]
DEFAULTS = [[0.0]] * len(NUMBERS) + [[""]] * len(CATEGORIES) + [["no"]]


def write() -> None:
    random = np.random.default_rng(0)
    with open("churn.csv", "w") as file:
        for numbers in random.normal(size=(20_000, len(NUMBERS))):
            ids = random.integers([4, 12, 100, 3000])
            churned = "yes" if numbers[0] + ids[0] % 2 + random.normal() > 1 else "no"
            print(*numbers.round(3), *(f"k{i}" for i in ids), churned, sep=",", file=file)


def input_fn() -> Any:
    def parse_csv(line: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        columns = tf.decode_csv(line, record_defaults=DEFAULTS)
        features = dict(zip([*NUMBERS, *CATEGORIES, "churned"], columns, strict=True))
        label = features.pop("churned")
        return features, tf.to_int32(tf.equal(label, "yes"))

    dataset = tf.data.TextLineDataset("churn.csv").shuffle(buffer_size=10_000)
    dataset = dataset.map(parse_csv, num_parallel_calls=5).repeat().batch(100)
    return dataset.make_one_shot_iterator().get_next()


def feature_columns() -> list[Any]:
    fc = tf.feature_column
    columns = [fc.numeric_column(name) for name in NUMBERS]
    columns.append(fc.indicator_column(fc.bucketized_column(columns[0], [-1.0, 0.0, 1.0])))
    for name, size in (("plan", 4), ("region", 12)):
        values = [f"k{i}" for i in range(size)]
        columns.append(
            fc.indicator_column(fc.categorical_column_with_vocabulary_list(name, values))
        )
    for name, size in (("device", 500), ("city", 10_000)):
        columns.append(fc.embedding_column(fc.categorical_column_with_hash_bucket(name, size), 8))
    return columns


def model_fn(features: Any, labels: Any, mode: str, params: Any) -> tf.estimator.EstimatorSpec:
    net = tf.feature_column.input_layer(features, params["feature_columns"])
    for units in params["hidden_units"]:
        net = tf.contrib.layers.fully_connected(
            net, units, weights_regularizer=tf.contrib.layers.l2_regularizer(1e-4)
        )
    logits = tf.contrib.layers.fully_connected(net, 2, activation_fn=None)
    tf.losses.sparse_softmax_cross_entropy(labels, logits)
    loss = tf.losses.get_total_loss()
    accuracy = tf.metrics.accuracy(labels, tf.argmax(logits, 1))
    tf.summary.scalar("accuracy", accuracy[1])
    if mode == tf.estimator.ModeKeys.EVAL:
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops={"accuracy": accuracy})
    step = tf.train.get_global_step()
    optimizer = tf.train.AdagradOptimizer(tf.train.exponential_decay(0.1, step, 1000, 0.9))
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss, step))


def build(config: tf.estimator.RunConfig) -> tuple[Any, ...]:
    params = {"feature_columns": feature_columns(), "hidden_units": [64, 32]}
    return tf.estimator.Estimator(model_fn, config=config, params=params), input_fn
