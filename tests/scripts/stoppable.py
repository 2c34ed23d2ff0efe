"""A user's Estimator, which gets SIGTERM at a step: python stoppable.py MODEL_DIR [STEP]"""

import json
import os
import signal
import sys

import numpy as np
import tensorflow as tf

import estrata

model_dir, *stop_at = sys.argv[1:]


class Preempt(tf.estimator.SessionRunHook):
    def before_run(self, run_context):
        return tf.estimator.SessionRunArgs(tf.compat.v1.train.get_global_step())

    def after_run(self, run_context, run_values):
        if stop_at and run_values.results >= int(stop_at[0]):
            os.kill(os.getpid(), signal.SIGTERM)


def model_fn(features, labels, mode):
    prediction = features["x"] * tf.compat.v1.get_variable("slope", initializer=0.0)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"y": prediction})
    loss = tf.reduce_mean(tf.square(prediction - labels))
    optimizer = tf.compat.v1.train.AdamOptimizer(0.01)
    train_op = optimizer.minimize(loss, tf.compat.v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def input_fn():
    x = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    return tf.data.Dataset.from_tensor_slices(({"x": x}, 3 * x)).batch(10)


def serving_input_fn():
    inputs = {"x": tf.compat.v1.placeholder(tf.float32, [None])}
    return tf.estimator.export.ServingInputReceiver(inputs, inputs)


metrics, (export,) = estrata.train_and_evaluate(
    tf.estimator.Estimator(model_fn, model_dir),
    tf.estimator.TrainSpec(input_fn, max_steps=80, hooks=[Preempt()]),
    tf.estimator.EvalSpec(
        input_fn, exporters=tf.estimator.FinalExporter("final", serving_input_fn)
    ),
)
numbers = {name: float(value) for name, value in metrics.items()}
print(json.dumps({"metrics": numbers, "export": export.decode()}))
