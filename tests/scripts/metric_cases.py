"""Evaluates a model whose loss is its label on several inputs, and prints what came out."""

import itertools
import json
import sys

import tensorflow as tf

import estrata


def model_fn(features, labels, mode):
    loss = tf.reduce_mean(labels)
    if mode == "train":
        return tf.estimator.EstimatorSpec(
            mode, loss=loss, train_op=tf.compat.v1.train.get_global_step().assign_add(1)
        )
    mean = tf.keras.metrics.Mean()
    mean.update_state(labels)
    ones = tf.ones_like(labels)
    metrics = {"count": tf.compat.v1.metrics.true_positives(ones, ones), "keras_mean": mean}
    return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)


def ones(count):
    return tf.data.Dataset.from_tensor_slices(tf.ones(count))


def evaluate(name, labels, training=lambda: ones(2).batch(2), finish=lambda rows: rows, **spec):
    estimator = tf.estimator.Estimator(model_fn, f"{sys.argv[1]}/{name}")
    try:
        metrics, _ = estrata.train_and_evaluate(
            estimator,
            tf.estimator.TrainSpec(lambda: training().map(lambda y: (y, y))),
            tf.estimator.EvalSpec(lambda: finish(labels().map(lambda y: (y, y))), **spec),
        )
    except estrata.EstrataError as error:
        return name, str(error)
    (events,) = tf.io.gfile.glob(f"{estimator.eval_dir()}/events*")
    values = (
        value
        for event in tf.compat.v1.train.summary_iterator(events)
        for value in event.summary.value
    )
    logged = next(value.simple_value for value in values if value.tag == "loss")
    return name, {key: float(value) for key, value in metrics.items()} | {"logged_loss": logged}


def endless():
    return tf.data.Dataset.from_generator(
        lambda: itertools.repeat([1.0]), output_signature=tf.TensorSpec([1])
    )


cases = [
    evaluate(
        "short_last_batch", lambda: tf.data.Dataset.from_tensor_slices([0.0] * 10 + [1.0]).batch(10)
    ),
    evaluate(
        "many_rows",
        lambda: ones(1001).batch(1001).cache().repeat(19_980).concatenate(ones(20).batch(20)),
        steps=None,
    ),
    evaluate("empty", lambda: ones(0).batch(2)),
    evaluate("empty_training", lambda: ones(2).batch(2), lambda: ones(0).batch(2)),
    evaluate("default_steps", lambda: ones(500).filter(lambda y: y > 0).batch(2)),
    evaluate("repeated", lambda: ones(500).repeat().batch(2)),
    evaluate("seven_steps", lambda: ones(500).batch(2), steps=7),
    evaluate("taken", lambda: ones(500).repeat().take(900).batch(2)),
    evaluate(
        "one_shot",
        lambda: ones(500).repeat().batch(2),
        finish=lambda rows: tf.compat.v1.data.make_one_shot_iterator(rows).get_next(),
    ),
    evaluate("endless_generator", endless),
]
print(json.dumps(dict(cases)))
