"""The heads and optimizers of tf.contrib.estimator, called as a model_fn calls them."""

import numpy as np
import tensorflow as tf
from tensorflow.contrib import estimator

from ._inputs import error_of, in_turn, numbers, variable

MODES = tf.estimator.ModeKeys
WEIGHTS = {"weight": np.float32([[1], [2], [0], [0.5]])}
SUM = tf.losses.Reduction.SUM


def _signatures(spec):
    inputs = {"examples": tf.placeholder(tf.string)}
    outputs = spec.export_outputs.items()
    return {name: sorted(each.as_signature_def(inputs).outputs) for name, each in outputs}


def _all_modes(head, labels, **options):
    logits = variable("logits", 4, head.logits_dimension)
    optimizer = tf.train.GradientDescentOptimizer(0.5)
    predict = head.create_estimator_spec(WEIGHTS, MODES.PREDICT, logits)
    evaluate = head.create_estimator_spec(WEIGHTS, MODES.EVAL, logits, labels, **options)
    train = head.create_estimator_spec(WEIGHTS, MODES.TRAIN, logits, labels, optimizer, **options)
    loss = head.create_loss(WEIGHTS, MODES.TRAIN, logits, labels)
    metrics = evaluate.eval_metric_ops
    yield [head.name, predict.predictions, _signatures(predict), evaluate.loss, train.loss]
    yield [loss.training_loss, loss.unreduced_loss, loss.processed_labels]
    yield tf.group([update for _, update in metrics.values()])
    yield {name: value for name, (value, _) in metrics.items()}
    yield train.train_op


def multi_class():
    head = estimator.multi_class_head(3, "weight", ["a", "b", "c"], name="kind")
    yield from _all_modes(head, tf.constant(["a", "c", "b", "c"]))


def binary():
    head = estimator.binary_classification_head("weight", [0.3], loss_reduction=SUM)
    yield from _all_modes(head, tf.constant([0, 1, 1, 0]))


def multi_label():
    head = estimator.multi_label_head(3, "weight", [0.4], classes_for_class_based_metrics=[1])
    labels = tf.constant([[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 1]])
    yield from _all_modes(head, labels, regularization_losses=[tf.constant(0.5)])


def multi_label_by_name():
    def loss_fn(labels, logits):
        return tf.reduce_sum((tf.to_float(labels) - logits) ** 2, -1, keepdims=True)

    head = estimator.multi_label_head(2, None, None, ["a", "b"], SUM, loss_fn, ["b"], "tags")
    labels = tf.SparseTensor([[0, 0], [0, 1], [2, 0]], ["b", "a", "a"], [4, 2])
    yield from _all_modes(head, labels)


def several_heads():
    heads = [
        estimator.regression_head("weight", 2, inverse_link_fn=tf.tanh, name="size"),
        estimator.poisson_regression_head(name="count"),
        estimator.logistic_regression_head("weight", name="share"),
    ]
    labels = {
        "size": tf.constant(numbers("size", 4, 2)),
        "count": tf.constant([0.0, 3.0, 1.0, 7.0]),
        "share": tf.constant([0.0, 0.3, 1.0, 0.7]),
    }
    yield from _all_modes(estimator.multi_head(heads, [1.0, 0.5, 2.0]), labels)


def refused_heads():
    named = estimator.regression_head(name="a")
    return [
        error_of(estimator.multi_head, []),
        error_of(estimator.multi_head, [estimator.regression_head()]),
        error_of(estimator.multi_head, [named], [1.0, 2.0]),
        error_of(estimator.multi_label_head, 1),
        error_of(estimator.multi_label_head, 2, thresholds=[1.5]),
        error_of(estimator.multi_label_head, 2, label_vocabulary=["a"]),
        error_of(estimator.multi_label_head, 2, loss_reduction="none"),
    ]


def clipping():
    optimizer = estimator.clip_gradients_by_norm(tf.train.MomentumOptimizer(0.1, 0.9), 0.5)
    loss = tf.reduce_sum(tf.gather(variable("table", 4, 2), [0, 2]) * variable("x", 2))
    train_op = optimizer.minimize(loss, tf.train.create_global_step())
    yield [train_op, optimizer.get_name(), optimizer.get_slot_names()]
    yield train_op


def _tower_model(features, labels, mode, params):
    rows = tf.gather(variable("table", 4, 2), features["id"]) * variable("scale", 2)
    predictions = {"y": tf.reduce_sum(rows, 1) * params["gain"]}
    if mode == MODES.PREDICT:
        return tf.estimator.EstimatorSpec(mode, predictions)
    loss = tf.losses.mean_squared_error(labels, predictions["y"])
    if mode == MODES.EVAL:
        metrics = {"error": tf.metrics.mean_absolute_error(labels, predictions["y"])}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    optimizer = params["wrap"](tf.train.AdamOptimizer(0.1))
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def _towers(mode, count, wrap=estimator.TowerOptimizer, **options):
    tf.train.get_or_create_global_step()
    model_fn = estimator.replicate_model_fn(_tower_model, devices=["/cpu:0"] * count, **options)
    features, labels = {"id": tf.constant([0, 1, 1, 3, 0, 2])}, tf.constant(numbers("y", 6))
    return model_fn(features, labels, mode, {"gain": 2.0, "wrap": wrap})


def _training(spec):
    yield from in_turn([spec.loss, spec.train_op] * 3)


def one_tower():
    yield from _training(_towers(MODES.TRAIN, 1))


def three_towers():
    yield from _training(_towers(MODES.TRAIN, 3))


def summed_towers():
    yield from _training(_towers(MODES.TRAIN, 2, loss_reduction=SUM))


def evaluating_towers():
    spec = _towers(MODES.EVAL, 3)
    value, update = spec.eval_metric_ops["error"]
    yield from in_turn([spec.loss, update, value, update, value])


def predicting_towers():
    with tf.Graph().as_default():
        refusal = error_of(_towers, MODES.TRAIN, 2, wrap=lambda optimizer: optimizer)
    return _towers(MODES.PREDICT, 2).predictions, refusal
