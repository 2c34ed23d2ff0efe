"""The evaluator's loss and metrics, which are those of the one table, called from the graph."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from estrata.evaluation.metrics import metrics_of
from estrata.sums import added_up
from estrata.types import Floats
from trainer.data.manifest import Manifest
from trainer.model.encoding import Columns, as_arrays
from trainer.model.thresholds import Chooser

# Among an evaluation's metrics, where it is not one half. NaN if no threshold will do.
THRESHOLD = "threshold"


def scores_and_threshold(
    score: Callable[[Columns], tf.Tensor],
    columns: Columns,
    rule: Chooser | float | None,
    validation_scores: Callable[[], tf.Tensor] | None = None,
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """A graph has one copy of the model, so the rows that choose are scored with the batch.

    A model that learns from the validation rows has `validation_scores` from members that did not.
    """
    if not isinstance(rule, Chooser):
        return score(columns), None if rule is None else tf.constant(rule, tf.float64)

    def chosen(scores: tf.Tensor) -> tf.Tensor:
        return tf.numpy_function(lambda own: np.float64(rule(own)), [scores], tf.float64)

    if validation_scores and rule.are_held_out:
        return score(columns), chosen(validation_scores())
    choosing, count = Columns(*as_arrays(rule.rows)[:-1]), len(rule.rows.records)
    scores = score(columns.after(choosing))
    return scores[count:], chosen(scores[:count])


def evaluation_spec(
    manifest: Manifest,
    scores: tf.Tensor,
    threshold: tf.Tensor | None,
    truth: tf.Tensor,
    weights: tf.Tensor,
    mean_weight: float,
) -> tf.estimator.EstimatorSpec:
    """`mean_weight` is over all the sample's rows."""
    head: Any = manifest.table.head
    metrics, totals, chosen = metrics_of(head.task), dict[str, Any](), list[float]()

    def add(truth: Floats, scores: Floats, weights: Floats, *threshold: float) -> np.float32:
        if threshold and not chosen:
            chosen.append(float(threshold[0]))
        task = dataclasses.replace(head.task, threshold=chosen[0]) if chosen else head.task
        outcomes = task.scored(truth.astype(np.float64), scores.astype(np.float64))
        more = {name: metric.totals(outcomes, weights) for name, metric in metrics.items()}
        totals.update(added_up([totals, more]))
        losses = head.score_losses(outcomes, manifest.statistics) * weights
        # Scaled so that the mean over all the sample's rows is the weighted mean.
        return np.float32(losses.mean() / mean_weight)

    def value(name: str) -> np.float64:
        return np.float64(chosen[0] if name == THRESHOLD else metrics[name].value(totals[name]))

    names, arguments = list(metrics), [truth, scores, weights]
    if threshold is not None:
        names, arguments = [*names, THRESHOLD], [*arguments, threshold]
    loss = tf.ensure_shape(tf.numpy_function(add, arguments, tf.float32), [])
    values = {n: tf.numpy_function(functools.partial(value, n), [], tf.float64) for n in names}
    return tf.estimator.EstimatorSpec(
        tf.estimator.ModeKeys.EVAL,
        loss=loss,
        eval_metric_ops={name: (found, loss.op) for name, found in values.items()},
    )
