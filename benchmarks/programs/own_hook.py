"""A classifier fed by `numpy_input_fn`, with a hook of its own that reads every step's loss."""

from typing import Any

import numpy as np
import tensorflow as tf

tf1 = tf.compat.v1
CLASSES = 5


class LossHistory(tf.estimator.SessionRunHook):
    def begin(self) -> None:
        self.losses: list[float] = []
        self._loss = tf1.losses.get_total_loss()

    def before_run(self, run_context: Any) -> tf.estimator.SessionRunArgs:
        return tf.estimator.SessionRunArgs(self._loss)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.losses.append(run_values.results)
        if run_values.results < 1e-4:
            run_context.request_stop()


def write() -> None:
    random = np.random.default_rng(0)
    x = random.normal(size=(20_000, 30)).astype(np.float32)
    np.savez(
        "sensors.npz", x=x, y=np.argmax(x[:, :CLASSES] + random.normal(size=(len(x), CLASSES)), 1)
    )


def model_fn(features: Any, labels: Any, mode: str) -> tf.estimator.EstimatorSpec:
    # `numpy_input_fn` reseeds Python's generator, which the default initializer draws from.
    net, initializer = features["x"], tf1.glorot_uniform_initializer()
    for units in (100, 50):
        net = tf1.layers.dense(net, units, tf.nn.relu, kernel_initializer=initializer)
    logits = tf1.layers.dense(net, CLASSES, kernel_initializer=initializer)
    loss = tf1.losses.softmax_cross_entropy(tf.one_hot(labels, CLASSES), logits)
    train_op = tf1.train.GradientDescentOptimizer(0.05).minimize(loss, tf1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def build(config: tf.estimator.RunConfig) -> tuple[Any, ...]:
    data = np.load("sensors.npz")
    # Its shuffle takes no seed, and so would give other weights in every run.
    input_fn = tf1.estimator.inputs.numpy_input_fn(
        {"x": data["x"]}, data["y"], batch_size=128, num_epochs=None, shuffle=False
    )
    return tf.estimator.Estimator(model_fn, config=config), input_fn, LossHistory()
