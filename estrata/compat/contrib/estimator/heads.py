"""The heads inside 1.x's canned Estimators. Here, the loss is by default a mean and not a sum."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow_estimator.python.estimator.canned import head as canned

MEAN = tf.losses.Reduction.SUM_OVER_BATCH_SIZE


def multi_class_head(
    n_classes: int,
    weight_column: Any = None,
    label_vocabulary: Sequence[str] | None = None,
    loss_reduction: str = MEAN,
    loss_fn: Callable[..., tf.Tensor] | None = None,
    name: str | None = None,
) -> Any:
    return canned._multi_class_head_with_softmax_cross_entropy_loss(
        n_classes, weight_column, label_vocabulary, loss_reduction, loss_fn, name
    )


def binary_classification_head(
    weight_column: Any = None,
    thresholds: Sequence[float] | None = None,
    label_vocabulary: Sequence[str] | None = None,
    loss_reduction: str = MEAN,
    loss_fn: Callable[..., tf.Tensor] | None = None,
    name: str | None = None,
) -> Any:
    return canned._binary_logistic_head_with_sigmoid_cross_entropy_loss(
        weight_column, thresholds, label_vocabulary, loss_reduction, loss_fn, name
    )


def regression_head(
    weight_column: Any = None,
    label_dimension: int = 1,
    loss_reduction: str = MEAN,
    loss_fn: Callable[..., tf.Tensor] | None = None,
    inverse_link_fn: Callable[[tf.Tensor], tf.Tensor] | None = None,
    name: str | None = None,
) -> Any:
    return canned._regression_head(
        weight_column, label_dimension, loss_reduction, loss_fn, inverse_link_fn, name
    )


def poisson_regression_head(
    weight_column: Any = None,
    label_dimension: int = 1,
    loss_reduction: str = MEAN,
    compute_full_loss: bool = True,
    name: str | None = None,
) -> Any:
    def loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_poisson_loss(labels, logits, compute_full_loss)

    return regression_head(weight_column, label_dimension, loss_reduction, loss, tf.exp, name)


def logistic_regression_head(
    weight_column: Any = None, loss_reduction: str = MEAN, name: str | None = None
) -> Any:
    """For labels anywhere from 0 to 1."""

    def loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        labels = canned._assert_range(labels, 2, "Labels must be from 0 to 1.")
        return tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits)

    return regression_head(weight_column, 1, loss_reduction, loss, tf.sigmoid, name)


def minimize(loss: tf.Tensor, optimizer: Any, train_op_fn: Any) -> tf.Operation:
    """The train op of a head's `create_estimator_spec`."""
    if (optimizer is None) == (train_op_fn is None):
        raise ValueError("To train, give a head either optimizer or train_op_fn.")
    if optimizer is None:
        return train_op_fn(loss)
    return optimizer.minimize(loss, global_step=tf.train.get_global_step())
