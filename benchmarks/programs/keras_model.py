"""A Keras regression model through `model_to_estimator`, on a CSV file with a header."""

from typing import Any

import numpy as np
import tensorflow as tf

COLUMNS = 12


def write() -> None:
    numbers = np.random.default_rng(0).normal(size=(20_000, COLUMNS))
    prices = np.sin(numbers[:, 0]) + numbers[:, 1] * numbers[:, 2]
    header = ",".join([*(f"x{i}" for i in range(COLUMNS)), "price"])
    np.savetxt("houses.csv", np.c_[numbers, prices], "%.4f", ",", header=header, comments="")


def parse(line: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    fields = tf.io.decode_csv(line, [[0.0]] * (COLUMNS + 1))
    return {"numbers": tf.stack(fields[:-1])}, tf.stack(fields[-1:])


def input_fn() -> tf.data.Dataset:
    rows = tf.data.TextLineDataset("houses.csv").skip(1)
    rows = rows.map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    return rows.shuffle(10_000).batch(64).repeat().prefetch(tf.data.AUTOTUNE)


def build(config: tf.estimator.RunConfig) -> tuple[Any, ...]:
    tf.keras.utils.set_random_seed(config.tf_random_seed)
    model = tf.keras.Sequential(
        [
            tf.keras.Input([COLUMNS], name="numbers"),
            tf.keras.layers.Dense(128, "relu"),
            tf.keras.layers.BatchNormalization(),
            tf.keras.layers.Dense(64, "relu"),
            tf.keras.layers.Dropout(0.2),
            tf.keras.layers.Dense(1),
        ]
    )
    model.compile(tf.keras.optimizers.legacy.Adam(), "mse", metrics=["mae"])
    return tf.keras.estimator.model_to_estimator(model, config=config), input_fn
