"""From the network's outputs to losses, predictions and evaluation metrics."""

from typing import Any

import numpy as np
import tensorflow as tf

from trainer.data.schema import Schema
from trainer.data.stored import Statistics
from trainer.evaluation.metrics import SMALLEST_PROBABILITY

_AUC_BINS = 16_384
_AUC_LOGIT_RANGE = 16.0


class Head:
    """Outputs of zero predict the training mean, or the classes' shares."""

    def __init__(self, schema: Schema, statistics: Statistics) -> None:
        self._schema = schema
        self._mean = np.array(statistics.label_mean)
        self._scale = np.array(statistics.label_scale)
        self._is_regression = schema.task == "regression"

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        """[rows, labels] float32, on the scale that the loss uses."""
        return tf.cast(
            (labels - self._mean) / self._scale if self._is_regression else labels, tf.float32
        )

    def _logits(self, outputs: tf.Tensor) -> tf.Tensor:
        prior = np.log(self._mean).astype(np.float32)
        return outputs + (prior[1] - prior[0] if self._schema.outputs == 1 else prior)

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """[rows, 1]: squared error in standard units, or log loss."""
        if self._is_regression:
            squares = tf.math.squared_difference(outputs, targets)
            return (
                squares if self._schema.outputs == 1 else tf.reduce_mean(squares, 1, keepdims=True)
            )
        if self._schema.outputs == 1:
            return tf.nn.softplus(self._logits(outputs) * (1 - 2 * targets))
        classes = tf.cast(targets[:, 0], tf.int32)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(classes, self._logits(outputs))
        return losses[:, None]

    def scores(self, outputs: tf.Tensor) -> tf.Tensor:
        """[rows, labels] in the labels' units, or [rows, classes] probabilities."""
        if self._is_regression:
            return tf.cast(outputs, tf.float64) * self._scale + self._mean
        logits = self._logits(outputs)
        return (
            tf.sigmoid(tf.concat([-logits, logits], 1))
            if self._schema.outputs == 1
            else tf.nn.softmax(logits)
        )

    def predictions(self, scores: tf.Tensor) -> dict[str, tf.Tensor]:
        if self._is_regression:
            return {"prediction": scores[:, 0] if self._schema.outputs == 1 else scores}
        return {
            "prediction": tf.gather(self._schema.classes, tf.argmax(scores, 1)),
            "probabilities": scores,
        }

    def evaluation(
        self, scores: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor
    ) -> tuple[tf.Tensor, dict[str, Any]]:
        """Each row's loss, and weighted metrics that accumulate in float64."""
        scores = tf.cast(scores, tf.float64)
        total, add_weight = _running_sum(weights)

        def mean(values: tf.Tensor) -> tuple[tf.Tensor, tf.Operation]:
            running, add = _running_sum(tf.einsum("i...,i->i...", values, weights))
            return running / total, tf.group(add, add_weight)

        if self._is_regression:
            errors, centred = scores - labels, labels - self._mean
            moments, update = mean(tf.stack([errors**2, tf.abs(errors), centred, centred**2], 1))
            squared, absolute, first, second = tf.unstack(moments)
            values = {
                "rmse": tf.sqrt(squared),
                "mae": absolute,
                "r2": 1 - tf.math.divide_no_nan(squared, second - first**2),
            }
            losses = tf.reduce_mean((errors / self._scale) ** 2, 1)
            return losses, {name: (tf.reduce_mean(value), update) for name, value in values.items()}
        classes = tf.cast(labels[:, 0], tf.int64)
        chances = tf.gather(scores, classes, batch_dims=1)
        losses = -tf.math.log(
            tf.clip_by_value(chances, SMALLEST_PROBABILITY, 1 - SMALLEST_PROBABILITY)
        )
        right = tf.cast(tf.equal(tf.argmax(scores, 1), classes), tf.float64)
        means, update = mean(tf.stack([right, losses], 1))
        found = {"accuracy": (means[0], update), "log_loss": (means[1], update)}
        if len(self._schema.classes) == 2:
            found["auc"] = _auc(scores, classes, weights)
        return losses, found


def _running_sum(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Operation]:
    total = tf.compat.v1.Variable(
        tf.zeros(rows.shape[1:], tf.float64),
        trainable=False,
        collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
    )
    return total.read_value(), total.assign_add(tf.reduce_sum(rows, 0), read_value=False)


def _auc(
    probabilities: tf.Tensor, classes: tf.Tensor, weights: tf.Tensor
) -> tuple[tf.Tensor, tf.Operation]:
    logits = tf.math.log(probabilities[:, 1] + 1e-30) - tf.math.log(probabilities[:, 0] + 1e-30)
    place = tf.clip_by_value(logits / (2 * _AUC_LOGIT_RANGE) + 0.5, 0, 1) * (_AUC_BINS - 1)
    counts = tf.math.unsorted_segment_sum(
        weights, classes * _AUC_BINS + tf.cast(place, tf.int64), 2 * _AUC_BINS
    )
    histograms, update = _running_sum(tf.reshape(counts, [1, 2, _AUC_BINS]))
    downs, ups = tf.unstack(histograms)
    wins = tf.reduce_sum(ups * (tf.cumsum(downs) - downs / 2))
    return tf.math.divide_no_nan(wins, tf.reduce_sum(ups) * tf.reduce_sum(downs)), update
