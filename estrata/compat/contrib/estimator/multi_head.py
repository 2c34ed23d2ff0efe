"""Several named heads as one, whose loss is the weighted sum of theirs."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow_estimator.python.estimator.canned import head as canned

from estrata.compat.contrib.estimator import heads as single

_DEFAULT = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY


def multi_head(heads: Sequence[Any], head_weights: Sequence[float] | None = None) -> Any:
    names = [head.name for head in heads]
    if not (names and all(names) and len(set(names)) == len(names)):
        raise ValueError(f"multi_head needs heads that each have a name of their own, not {names}.")
    if head_weights and len(head_weights) != len(heads):
        raise ValueError(f"There are {len(heads)} heads, but {len(head_weights)} head_weights.")
    return _MultiHead(heads, head_weights or [1.0] * len(heads))


def _export_outputs(specs: Mapping[str, Any]) -> dict[str, Any]:
    """Each head's, under its name. The first head's is the default, and `predict` has them all."""
    outputs = {
        name if key == _DEFAULT else f"{name}/{key}": output
        for name, spec in specs.items()
        for key, output in spec.export_outputs.items()
    }
    together = {
        f"{name}/{key}": tensor
        for name in specs
        for key, tensor in getattr(outputs.get(f"{name}/predict"), "outputs", {}).items()
    }
    default, predict = outputs[next(iter(specs))], tf.estimator.export.PredictOutput(together)
    return {**outputs, _DEFAULT: default, "predict": predict}


class _MultiHead(canned._Head):
    def __init__(self, heads: Sequence[Any], weights: Sequence[float]) -> None:
        self._heads = {head.name: head for head in heads}
        self._weights = dict(zip(self._heads, weights, strict=True))

    @property
    def name(self) -> str:
        return "_".join(self._heads)

    @property
    def logits_dimension(self) -> int:
        return sum(head.logits_dimension for head in self._heads.values())

    def _by_head(self, logits: Any) -> Mapping[str, tf.Tensor]:
        if isinstance(logits, dict):
            return logits
        widths = [head.logits_dimension for head in self._heads.values()]
        return dict(zip(self._heads, tf.split(logits, widths, axis=-1), strict=True))

    def _weighted(self, parts: Mapping[str, Any], field: str) -> dict[str, tf.Tensor]:
        return {name: getattr(part, field) * self._weights[name] for name, part in parts.items()}

    def create_loss(self, features: Any, mode: str, logits: Any, labels: Any) -> Any:
        logits = self._by_head(logits)
        losses = {
            name: head.create_loss(features, mode, logits[name], labels[name])
            for name, head in self._heads.items()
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
        if labels is not None and not isinstance(labels, dict):
            raise ValueError(f"The labels must be a dictionary with the keys {list(self._heads)}.")
        logits = self._by_head(logits)
        specs = {
            name: head.create_estimator_spec(
                features, mode, logits[name], labels and labels[name], train_op_fn=_no_training
            )
            for name, head in self._heads.items()
        }
        predictions = {
            (name, key): value
            for name, spec in specs.items()
            for key, value in spec.predictions.items()
        }
        if mode == tf.estimator.ModeKeys.PREDICT:
            outputs = _export_outputs(specs)
            return tf.estimator.EstimatorSpec(mode, predictions, export_outputs=outputs)
        loss = tf.add_n(list(self._weighted(specs, "loss").values()))
        if mode == tf.estimator.ModeKeys.TRAIN:
            with tf.name_scope(""):
                tf.summary.scalar("loss", loss)
            train_op = single.minimize(loss, optimizer, train_op_fn)
            return tf.estimator.EstimatorSpec(mode, predictions, loss, train_op)
        metrics = {}
        with tf.name_scope("merge_eval"):
            for name, spec in specs.items():
                metrics[f"loss/{name}"] = tf.metrics.mean(spec.loss, name=f"loss/{name}")
                metrics.update(spec.eval_metric_ops)
        return tf.estimator.EstimatorSpec(mode, predictions, loss, eval_metric_ops=metrics)


def _no_training(loss: tf.Tensor) -> tf.Operation:
    return tf.no_op()
