"""Habits of stock scripts that go wrong on a cluster. python stock_habits.py MODEL_DIR HABIT"""

import json
import sys

import tensorflow as tf

import estrata

v1 = tf.compat.v1
model_dir, habit = sys.argv[1:]


def model_fn(features, mode, config):
    weight = v1.get_variable("w", initializer=0.0)
    loss = tf.reduce_mean(tf.square(weight - features))
    if mode != "train":
        return tf.estimator.EstimatorSpec(mode, loss=loss)
    optimizer, hooks = v1.train.GradientDescentOptimizer(0.1), []
    if habit == "sync_replicas":
        optimizer = v1.train.SyncReplicasOptimizer(optimizer, 2, 2)
        hooks.append(optimizer.make_session_run_hook(config.is_chief, num_tokens=0))
    train_op = optimizer.minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=hooks)


def uneven(input_context):
    return tf.data.Dataset.from_tensors([3.0]).repeat(4 + 6 * input_context.input_pipeline_id)


def endless():
    return tf.data.Dataset.from_tensors([3.0]).repeat()


def call(input_fn, max_steps=None, hooks=()):
    metrics, _ = estrata.train_and_evaluate(
        tf.estimator.Estimator(model_fn, model_dir),
        tf.estimator.TrainSpec(input_fn, max_steps, hooks),
        tf.estimator.EvalSpec(endless, steps=1),
    )
    return metrics and int(metrics["global_step"])


if habit == "sync_replicas":
    steps = [call(endless, 30), call(uneven)]
else:
    saver = tf.estimator.CheckpointSaverHook(model_dir, save_steps=100, checkpoint_basename="mine")
    steps = [call(uneven, hooks=[saver]) for _ in range(2)]
if estrata.is_chief():
    print("steps", json.dumps(steps))
