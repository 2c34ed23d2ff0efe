"""A head for rows that have any number of classes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow_estimator.python.estimator import model_fn
from tensorflow_estimator.python.estimator.canned import head as canned

from estrata.compat.contrib import lookup
from estrata.compat.contrib.estimator import heads


def multi_label_head(
    n_classes: int,
    weight_column: Any = None,
    thresholds: Sequence[float] | None = None,
    label_vocabulary: Sequence[str] | None = None,
    loss_reduction: str = heads.MEAN,
    loss_fn: Callable[..., tf.Tensor] | None = None,
    classes_for_class_based_metrics: Sequence[Any] | None = None,
    name: str | None = None,
) -> Any:
    """A row's loss is the mean over classes of the sigmoid cross entropy.

    Labels are 0 or 1 for each class, or a SparseTensor of the ids or names of a row's classes.
    """
    reported = list(classes_for_class_based_metrics or ())
    # TensorFlow 2's head has the same arguments, and checks them. It needs Keras's optimizers.
    tf.estimator.MultiLabelHead(
        n_classes, None, thresholds, label_vocabulary, "sum", loss_fn, reported
    )
    if loss_reduction not in set(tf.losses.Reduction.all()) - {tf.losses.Reduction.NONE}:
        raise ValueError(f"loss_reduction must give one number, and cannot be {loss_reduction!r}.")
    names = list(label_vocabulary or ())
    ids = [names.index(each) if isinstance(each, str) else each for each in reported]
    return _MultiLabelHead(
        n_classes, weight_column, list(thresholds or ()), names, loss_reduction, loss_fn, ids, name
    )


@dataclasses.dataclass(eq=False)
class _MultiLabelHead(canned._Head):
    _classes: int
    _weight_column: Any
    _thresholds: list[float]
    _vocabulary: list[str]
    _loss_reduction: str
    _loss_fn: Callable[..., tf.Tensor] | None
    _reported_ids: list[int]
    _name: str | None

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def logits_dimension(self) -> int:
        return self._classes

    def _key(self, key: str) -> str:
        return f"{key}/{self._name}" if self._name else key

    def _indicators(self, labels: Any) -> tf.Tensor:
        if labels is None:
            raise ValueError("The head needs labels to train or evaluate, and was given None.")
        if not isinstance(labels, tf.SparseTensor):
            return canned._assert_range(labels, 2, "Dense labels must be 0 or 1.")
        ids = labels.values
        if ids.dtype == tf.string:
            ids = lookup.string_to_index(ids, self._vocabulary, name="class_id_lookup")
        ids = canned._assert_range(ids, self._classes, "A label is not one of the classes.")
        return tf.cast(tf.sparse.to_indicator(labels.with_values(ids), self._classes), tf.int64)

    def create_loss(self, features: Any, mode: str, logits: Any, labels: Any) -> Any:
        logits = tf.convert_to_tensor(logits)
        labels = canned._check_dense_labels_match_logits_and_reshape(
            self._indicators(labels), logits, self._classes
        )
        if self._loss_fn:
            by_row = canned._call_loss_fn(self._loss_fn, labels, logits, features)
        else:
            by_class = tf.nn.sigmoid_cross_entropy_with_logits(
                labels=tf.cast(labels, logits.dtype), logits=logits
            )
            by_row = tf.reduce_mean(by_class, axis=-1, keepdims=True)
        weights = canned._get_weights_and_check_match_logits(features, self._weight_column, logits)
        loss = tf.losses.compute_weighted_loss(by_row, weights, reduction=self._loss_reduction)
        return canned.LossSpec(loss, by_row, weights, labels)

    def _metrics(
        self, labels: Any, probabilities: Any, weights: Any, by_row: Any, penalty: Any
    ) -> dict[str, Any]:
        metrics = {}

        def add(key: str, metric: Callable[..., Any], *values: Any, **named: Any) -> None:
            metrics[self._key(key)] = metric(*values, name=key, **named)

        with tf.name_scope("metrics"):
            rows = (labels, probabilities, weights)
            add("average_loss", tf.metrics.mean, by_row, weights)
            add("auc", tf.metrics.auc, *rows)
            add("auc_precision_recall", tf.metrics.auc, *rows, curve="PR")
            if penalty is not None:
                add("regularization_loss", tf.metrics.mean, penalty)
            for threshold in self._thresholds:
                suffix = f"positive_threshold_{threshold:g}"
                add(f"accuracy/{suffix}", canned._accuracy_at_threshold, *rows, threshold)
                add(f"precision/{suffix}", canned._precision_at_threshold, *rows, threshold)
                add(f"recall/{suffix}", canned._recall_at_threshold, *rows, threshold)
            for i in self._reported_ids:
                suffix = self._vocabulary[i] if self._vocabulary else f"class{i}"
                rows = (labels[..., i : i + 1], probabilities[..., i : i + 1], weights)
                add(f"probability_mean/{suffix}", canned._predictions_mean, *rows[1:])
                add(f"auc/{suffix}", canned._auc, *rows)
                add(f"auc_precision_recall/{suffix}", canned._auc, *rows, curve="PR")
        return metrics

    def _export_outputs(self, predictions: dict[str, tf.Tensor]) -> dict[str, Any]:
        scores = predictions["probabilities"]
        classify = canned._classification_output(scores, self._classes, self._vocabulary)
        return {
            tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY: classify,
            "classification": classify,
            "predict": tf.estimator.export.PredictOutput(predictions),
        }

    def _create_tpu_estimator_spec(
        self,
        features: Any,
        mode: str,
        logits: Any,
        labels: Any = None,
        optimizer: Any = None,
        train_op_fn: Any = None,
        regularization_losses: Sequence[tf.Tensor] | None = None,
    ) -> Any:
        """What the base class makes its `create_estimator_spec` from."""
        spec = model_fn._TPUEstimatorSpec
        with tf.name_scope(self._name, "head"):
            logits = canned._check_logits_final_dim(logits, self._classes)
            probabilities = tf.sigmoid(logits, name="predictions/probabilities")
            predictions = {"logits": logits, "probabilities": probabilities}
            if mode == tf.estimator.ModeKeys.PREDICT:
                return spec(mode, predictions, export_outputs=self._export_outputs(predictions))
            loss, by_row, weights, labels = self.create_loss(features, mode, logits, labels)
            penalty = tf.add_n(regularization_losses) if regularization_losses else None
            loss = loss if penalty is None else loss + penalty
            if mode == tf.estimator.ModeKeys.EVAL:
                tensors = {"labels": labels, "probabilities": probabilities, "weights": weights}
                tensors |= {"by_row": by_row, "penalty": penalty}
                metrics = canned._create_eval_metrics_tuple(self._metrics, tensors)
                return spec(mode, predictions, loss, eval_metrics=metrics)
            train_op = canned._append_update_ops(heads.minimize(loss, optimizer, train_op_fn))
        with tf.name_scope(""):
            tf.summary.scalar(self._key("loss"), loss)
        return spec(mode, predictions, loss, train_op)
