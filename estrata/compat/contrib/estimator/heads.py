"""The heads of `tf.contrib.estimator`. Their loss is by default a mean, and not a sum."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow_estimator.python.estimator import model_fn
from tensorflow_estimator.python.estimator.canned import head as canned

from estrata.compat.contrib import lookup
from estrata.compat.contrib.signatures import Redeclared

MEAN = tf.losses.Reduction.SUM_OVER_BATCH_SIZE

multi_class_head = Redeclared(
    canned._multi_class_head_with_softmax_cross_entropy_loss, loss_reduction=MEAN
)
binary_classification_head = Redeclared(
    canned._binary_logistic_head_with_sigmoid_cross_entropy_loss, loss_reduction=MEAN
)
regression_head = Redeclared(canned._regression_head, loss_reduction=MEAN)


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
    """Returns a regression head for continuous labels from 0 to 1."""

    def loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        labels = canned._assert_range(labels, 2, "Labels must be from 0 to 1.")
        return tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits)

    return regression_head(weight_column, 1, loss_reduction, loss, tf.sigmoid, name)


def _minimize(loss: tf.Tensor, optimizer: Any, train_op_fn: Any) -> tf.Operation:
    """The train op of a head's `create_estimator_spec`."""
    if (optimizer is None) == (train_op_fn is None):
        raise ValueError("To train, give a head either optimizer or train_op_fn.")
    if optimizer is None:
        return train_op_fn(loss)
    return optimizer.minimize(loss, global_step=tf.train.get_global_step())


@dataclasses.dataclass(eq=False)
class MultiLabelHead(canned._Head):
    """A head for multi-label classification, where a row can have any number of classes.

    A row's loss is the mean over classes of the sigmoid cross entropy. Labels are 0 or 1 for each
    class, or a SparseTensor of the ids or names of a row's classes.
    """

    n_classes: int
    weight_column: Any = None
    thresholds: Sequence[float] | None = None
    label_vocabulary: Sequence[str] | None = None
    loss_reduction: str = MEAN
    loss_fn: Callable[..., tf.Tensor] | None = None
    classes_for_class_based_metrics: Sequence[Any] | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        # TensorFlow 2's head checks the arguments. It cannot train, as it needs a Keras optimizer.
        checked = tf.estimator.MultiLabelHead(**{**vars(self), "loss_reduction": "sum"})
        self._reported_ids = checked._classes_for_class_based_metrics
        reduction = self.loss_reduction
        if reduction not in set(tf.losses.Reduction.all()) - {tf.losses.Reduction.NONE}:
            raise ValueError(f"loss_reduction must give one number, and cannot be {reduction!r}.")

    @property
    def logits_dimension(self) -> int:
        return self.n_classes

    def _indicators(self, labels: Any) -> tf.Tensor:
        if labels is None:
            raise ValueError("The head needs labels to train or evaluate, and was given None.")
        if not isinstance(labels, tf.SparseTensor):
            return canned._assert_range(labels, 2, "Dense labels must be 0 or 1.")
        ids = labels.values
        if ids.dtype == tf.string:
            ids = lookup.string_to_index(ids, self.label_vocabulary or [], name="class_id_lookup")
        ids = canned._assert_range(ids, self.n_classes, "A label is not one of the classes.")
        return tf.cast(tf.sparse.to_indicator(labels.with_values(ids), self.n_classes), tf.int64)

    def create_loss(self, features: Any, mode: str, logits: Any, labels: Any) -> Any:
        logits = tf.convert_to_tensor(logits)
        labels = canned._check_dense_labels_match_logits_and_reshape(
            self._indicators(labels), logits, self.n_classes
        )
        if self.loss_fn:
            row_losses = canned._call_loss_fn(self.loss_fn, labels, logits, features)
        else:
            class_losses = tf.nn.sigmoid_cross_entropy_with_logits(
                labels=tf.cast(labels, logits.dtype), logits=logits
            )
            row_losses = tf.reduce_mean(class_losses, axis=-1, keepdims=True)
        weights = canned._get_weights_and_check_match_logits(features, self.weight_column, logits)
        loss = tf.losses.compute_weighted_loss(row_losses, weights, reduction=self.loss_reduction)
        return canned.LossSpec(loss, row_losses, weights, labels)

    def _metrics(
        self, labels: Any, probabilities: Any, weights: Any, row_losses: Any, penalty: Any
    ) -> dict[str, Any]:
        metrics = {}

        def add(key: str, metric: Callable[..., Any], *values: Any, **keywords: Any) -> None:
            metrics[canned._summary_key(self.name, key)] = metric(*values, name=key, **keywords)

        with tf.name_scope("metrics"):
            rows = (labels, probabilities, weights)
            add("average_loss", tf.metrics.mean, row_losses, weights)
            add("auc", tf.metrics.auc, *rows)
            add("auc_precision_recall", tf.metrics.auc, *rows, curve="PR")
            if penalty is not None:
                add("regularization_loss", tf.metrics.mean, penalty)
            for threshold in self.thresholds or ():
                suffix = f"positive_threshold_{threshold:g}"
                add(f"accuracy/{suffix}", canned._accuracy_at_threshold, *rows, threshold)
                add(f"precision/{suffix}", canned._precision_at_threshold, *rows, threshold)
                add(f"recall/{suffix}", canned._recall_at_threshold, *rows, threshold)
            for i in self._reported_ids:
                suffix = self.label_vocabulary[i] if self.label_vocabulary else f"class{i}"
                rows = (labels[..., i : i + 1], probabilities[..., i : i + 1], weights)
                add(f"probability_mean/{suffix}", canned._predictions_mean, *rows[1:])
                add(f"auc/{suffix}", canned._auc, *rows)
                add(f"auc_precision_recall/{suffix}", canned._auc, *rows, curve="PR")
        return metrics

    def _export_outputs(self, predictions: dict[str, tf.Tensor]) -> dict[str, Any]:
        scores = predictions["probabilities"]
        classify = canned._classification_output(scores, self.n_classes, self.label_vocabulary)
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
        """The base class's `create_estimator_spec` calls this."""
        spec = model_fn._TPUEstimatorSpec
        with tf.name_scope(self.name, "head"):
            logits = canned._check_logits_final_dim(logits, self.n_classes)
            probabilities = tf.sigmoid(logits, name="predictions/probabilities")
            predictions = {"logits": logits, "probabilities": probabilities}
            if mode == tf.estimator.ModeKeys.PREDICT:
                return spec(mode, predictions, export_outputs=self._export_outputs(predictions))
            loss, row_losses, weights, labels = self.create_loss(features, mode, logits, labels)
            penalty = tf.add_n(regularization_losses) if regularization_losses else None
            loss = loss if penalty is None else loss + penalty
            if mode == tf.estimator.ModeKeys.EVAL:
                tensors = {"labels": labels, "probabilities": probabilities, "weights": weights}
                tensors |= {"row_losses": row_losses, "penalty": penalty}
                metrics = canned._create_eval_metrics_tuple(self._metrics, tensors)
                return spec(mode, predictions, loss, eval_metrics=metrics)
            train_op = canned._append_update_ops(_minimize(loss, optimizer, train_op_fn))
        with tf.name_scope(""):
            tf.summary.scalar(canned._summary_key(self.name, "loss"), loss)
        return spec(mode, predictions, loss, train_op)


class MultiHead(tf.estimator.MultiHead, canned._Head):
    """Combines several named heads. The loss is the weighted sum of their losses.

    TensorFlow 2's class does the checks and merges the exports, but cannot train 1.x's heads.
    """

    def __init__(self, heads: Sequence[Any], head_weights: Sequence[float] | None = None) -> None:
        super().__init__(heads, head_weights)
        names = [head.name for head in heads]
        if not all(names) or len(set(names)) < len(names):
            raise ValueError(f"multi_head needs heads with different names, not {names}.")
        self._weights = dict(zip(names, head_weights or [1.0] * len(heads), strict=True))

    def _split_logits(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        # Unlike the base class's slices, these keep their static shapes.
        parts = tf.split(logits, [head.logits_dimension for head in self._heads], axis=-1)
        return {head.name: part for head, part in zip(self._heads, parts, strict=True)}

    def _weighted(self, parts: Mapping[str, Any], field: str) -> dict[str, tf.Tensor]:
        return {name: getattr(part, field) * self._weights[name] for name, part in parts.items()}

    def create_loss(self, features: Any, mode: str, logits: Any, labels: Any) -> Any:
        logits = self._check_logits_and_labels(logits, labels)
        losses = {
            head.name: head.create_loss(features, mode, logits[head.name], labels[head.name])
            for head in self._heads
        }
        return canned.LossSpec(
            tf.add_n(list(self._weighted(losses, "training_loss").values())),
            self._weighted(losses, "unreduced_loss"),
            self._weighted(losses, "weights"),
            {name: loss.processed_labels for name, loss in losses.items()},
        )

    def create_estimator_spec(
        self,
        features: Any,
        mode: str,
        logits: Any,
        labels: Any = None,
        optimizer: Any = None,
        train_op_fn: Any = None,
    ) -> Any:
        logits = self._check_logits_and_labels(logits, labels)
        specs = {}
        for head in self._heads:
            head_labels = labels and labels[head.name]
            specs[head.name] = head.create_estimator_spec(
                features, mode, logits[head.name], head_labels, train_op_fn=lambda _: tf.no_op()
            )
        predictions = {
            (name, key): value
            for name, spec in specs.items()
            for key, value in spec.predictions.items()
        }
        if mode == tf.estimator.ModeKeys.PREDICT:
            outputs = self._merge_predict_export_outputs(list(specs.values()))
            return tf.estimator.EstimatorSpec(mode, predictions, export_outputs=outputs)
        loss = tf.add_n(list(self._weighted(specs, "loss").values()))
        if mode == tf.estimator.ModeKeys.TRAIN:
            with tf.name_scope(""):
                tf.summary.scalar("loss", loss)
            train_op = _minimize(loss, optimizer, train_op_fn)
            return tf.estimator.EstimatorSpec(mode, predictions, loss, train_op)
        metrics = {}
        with tf.name_scope("merge_eval"):
            for name, spec in specs.items():
                metrics[f"loss/{name}"] = tf.metrics.mean(spec.loss, name=f"loss/{name}")
                metrics.update(spec.eval_metric_ops)
        return tf.estimator.EstimatorSpec(mode, predictions, loss, eval_metric_ops=metrics)
