"""tf-slim has these, but calls names that TensorFlow has since moved."""

import numpy as np
import tensorflow as tf
from tensorflow.contrib import metrics

from ._inputs import numbers

ROWS, CLASSES = 12, 4


def _batch(values):
    """One of two batches, by the step."""
    batch = tf.gather(values, tf.train.get_or_create_global_step())
    return tf.placeholder_with_default(batch, [None, *values.shape[2:]])


def _binary():
    scores = 1 / (1 + np.exp(-numbers("scores", 2, ROWS)))
    labels = scores + 0.3 * numbers("noise", 2, ROWS) > 0.5
    return _batch(scores), _batch(labels), _batch(np.abs(numbers("weights", 2, ROWS)))


def _stream(**pairs):
    values, updates = metrics.aggregate_metric_map(pairs)
    updates = tf.group(updates)
    advance = tf.assign(tf.train.get_or_create_global_step(), 1)
    for fetches in (updates, values, advance, updates, values):  # noqa: UP028  (It is sent values.)
        yield fetches


def _each(names, *arguments, **options):
    return {name: getattr(metrics, name)(*arguments, **options) for name in names.split()}


def of_decisions():
    scores, labels, weights = _binary()
    names = """
        streaming_accuracy streaming_precision streaming_recall streaming_true_positives
        streaming_true_negatives streaming_false_positives streaming_false_negatives
        streaming_false_positive_rate streaming_false_negative_rate
    """
    yield from _stream(**_each(names, scores > 0.5, labels, weights=weights))


def at_thresholds():
    scores, labels, _ = _binary()
    names = """
        streaming_true_positives_at_thresholds streaming_true_negatives_at_thresholds
        streaming_false_positives_at_thresholds streaming_false_negatives_at_thresholds
        streaming_precision_at_thresholds streaming_recall_at_thresholds
        streaming_false_positive_rate_at_thresholds streaming_false_negative_rate_at_thresholds
    """
    yield from _stream(**_each(names, scores, labels, [0.3, 0.6]))


def of_curves():
    scores, labels, weights = _binary()
    given = {"labels": labels, "predictions": scores}
    targets = "streaming_sensitivity_at_specificity streaming_specificity_at_sensitivity"
    binned = "f1_score streaming_auc streaming_curve_points precision_recall_at_equal_thresholds"
    yield from _stream(
        **_each(binned, num_thresholds=9, **given),
        **_each(targets, scores, labels, 0.6, num_thresholds=9),
        **_each("precision_at_recall recall_at_precision", labels, scores, 0.7, num_thresholds=9),
        strict=metrics.recall_at_precision(labels, scores, 0.7, weights, 9, strict_mode=True),
        histogram=metrics.auc_using_histogram(labels, scores, [0.0, 1.0], 10),
    )


def exact_auc():
    scores, labels, _ = _binary()
    names = "streaming_dynamic_auc auc_with_confidence_intervals"
    yield from _stream(**_each(names, tf.cast(labels, tf.int64), scores))


def of_numbers():
    x, y = (_batch(numbers(name, 2, ROWS, 2)) for name in "xy")
    pairs = """
        streaming_mean_absolute_error streaming_mean_squared_error streaming_covariance
        streaming_root_mean_squared_error streaming_pearson_correlation
    """
    yield from _stream(
        **_each(pairs, x, y),
        **_each("streaming_mean count", x),
        concat=metrics.streaming_concat(x, max_size=20),
        tensor=metrics.streaming_mean_tensor(tf.reduce_max(x, 0)),
        relative=metrics.streaming_mean_relative_error(x, y, tf.abs(y)),
        cosine=metrics.streaming_mean_cosine_distance(x, y, 1),
        less=metrics.streaming_percentage_less(x, 0.2),
    )


def of_classes():
    logits = _batch(numbers("logits", 2, ROWS, CLASSES))
    labels = _batch(numbers("labels", 2, ROWS, CLASSES).argmax(2))
    best, top = tf.argmax(logits, 1), tf.cast(tf.nn.top_k(logits, 2).indices, tf.int64)
    at_k = """
        streaming_sparse_recall_at_k streaming_sparse_precision_at_k
        streaming_sparse_average_precision_at_k
    """
    at_top_k = """
        streaming_sparse_precision_at_top_k sparse_recall_at_top_k
        streaming_sparse_average_precision_at_top_k
    """
    yield from _stream(
        **_each(at_k, logits, labels[:, None], 2),
        **_each(at_top_k, top_k_predictions=top, labels=labels[:, None]),
        recall=metrics.streaming_recall_at_k(logits, labels, 2),
        iou=metrics.streaming_mean_iou(best, labels, CLASSES),
        kappa=metrics.cohen_kappa(labels, best, CLASSES),
    )


def of_one_batch():
    a, b = tf.constant([[0, 1, 2], [2, 2, 3]]), tf.constant([[0, 2, 4], [2, 1, 1]])
    sets = _each("set_difference set_intersection set_union", a, b)
    return [
        metrics.accuracy(a, b),
        metrics.confusion_matrix(a[0], b[0]),
        metrics.confusion_matrix(a[0], b[0], 6, tf.float32, "name", [0.5, 1.0, 2.0]),
        metrics.set_size(sets["set_union"]),
        {name: tf.sparse.to_dense(each) for name, each in sets.items()},
        metrics.aggregate_metrics((1, 2), (3, 4)),
    ]
