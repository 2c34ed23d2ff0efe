"""A small model with every sort of metric, and the rows to evaluate it on."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
ROWS = 1000
X = np.random.default_rng(0).normal(size=ROWS).astype("f4")
Y = (X + np.random.default_rng(1).normal(size=ROWS) > 1.5).astype("f4")


def batches(ids, size=64, **options):
    return ids.batch(size, **options).map(lambda i: ({"x": tf.gather(X, i)}, tf.gather(Y, i)))


def whole():
    return batches(tf.data.Dataset.range(ROWS))


def largest(values):
    most = v1.Variable(-np.inf, collections=[v1.GraphKeys.LOCAL_VARIABLES], name="largest")
    return tf.identity(most), most.assign(tf.maximum(most, tf.reduce_max(values)))


def model_fn(features, labels, mode, params):
    weight = v1.get_variable("weight", initializer=0.5)
    logits = features["x"] * weight - 1
    losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
    loss = tf.reduce_sum(losses) + 3 * weight**2 if params.get("sum") else tf.reduce_mean(losses)
    if params.get("masked"):
        loss = v1.losses.compute_weighted_loss(losses, tf.cast(logits > -1, tf.float32)) + weight**2
    if mode == "train":
        train = v1.train.GradientDescentOptimizer(0.01).minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)
    recall = tf.keras.metrics.Recall()
    recall.update_state(labels, tf.sigmoid(logits))
    metrics = {
        "auc": v1.metrics.auc(labels, tf.sigmoid(logits)),
        "label": v1.metrics.mean(labels),
        "recall": recall,
        "by_class": v1.metrics.mean_per_class_accuracy(labels, tf.cast(logits > 0, tf.int64), 2),
    }
    if params.get("largest"):
        metrics["largest"] = largest(logits)
    if params.get("by_batch"):
        metrics["spread"] = v1.metrics.mean(tf.math.reduce_std(logits))
    return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)


def estimator(folder, **params):
    return tf.estimator.Estimator(model_fn, str(folder), params=params)
