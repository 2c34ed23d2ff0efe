"""A program that holds 20 MB of rows in memory, and evaluates them after every few steps."""

from typing import Any

import numpy as np
import psutil
import tensorflow as tf

tf1 = tf.compat.v1
STEPS = 5


def model_fn(features: Any, labels: Any, mode: str) -> tf.estimator.EstimatorSpec:
    loss = tf1.losses.mean_squared_error(labels, tf1.layers.dense(features, 1))
    train_op = tf1.train.AdagradOptimizer(0.01).minimize(loss, tf1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def resident_bytes(model_dir: str, style: str, evaluations: int) -> list[int]:
    x = np.random.default_rng(0).normal(size=(50_000, 100)).astype(np.float32)
    sizes = []

    def rows() -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices((x, x[:, :1])).repeat().batch(100)

    class Gauge(tf.estimator.SessionRunHook):
        def end(self, session: Any) -> None:
            sizes.append(psutil.Process().memory_info().rss)

    config = tf.estimator.RunConfig(model_dir, save_checkpoints_steps=STEPS, keep_checkpoint_max=1)
    estimator = tf.estimator.Estimator(model_fn, config=config)
    if style == "train_and_evaluate":
        tf.estimator.train_and_evaluate(
            estimator,
            tf.estimator.TrainSpec(rows, STEPS * evaluations),
            tf.estimator.EvalSpec(rows, steps=5, hooks=[Gauge()], throttle_secs=0),
        )
    else:
        for _ in range(evaluations):
            estimator.train(rows, steps=STEPS)
            estimator.evaluate(rows, steps=5, hooks=[Gauge()])
    return sizes
