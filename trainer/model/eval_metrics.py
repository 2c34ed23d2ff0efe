"""The `EVAL` graph during training: it passes each batch to `estrata.evaluation`'s metrics."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from estrata.evaluation.jackknife import ONE_BUCKET
from estrata.evaluation.metrics import metrics_of
from estrata.sums import sum_by_key
from estrata.types import Floats
from trainer.data.manifest import Manifest
from trainer.model.encoding import Columns, as_arrays
from trainer.model.thresholds import ThresholdTuner

# The metric that reports the decision threshold, unless that is 0.5. It is NaN if no threshold
# reaches the job's target.
THRESHOLD = "threshold"


def scores_and_threshold(
    score: Callable[[Columns], tf.Tensor],
    columns: Columns,
    rule: ThresholdTuner | float | None,
    validation_scores: Callable[[], tf.Tensor] | None = None,
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Returns the batch's scores, and the decision threshold for the current weights.

    A graph holds one copy of the model, so the rows that choose the threshold are scored along with
    the batch. A model that trains on those rows gives out-of-fold `validation_scores` instead.
    """
    if not isinstance(rule, ThresholdTuner):
        return score(columns), None if rule is None else tf.constant(rule, tf.float64)

    def choose(scores: tf.Tensor) -> tf.Tensor:
        return tf.numpy_function(lambda array: np.float64(rule(array)), [scores], tf.float64)

    if validation_scores and rule.are_held_out:
        return score(columns), choose(validation_scores())
    threshold_rows, count = Columns(*as_arrays(rule.rows)[:-1]), len(rule.rows.records)
    scores = score(columns.prepend(threshold_rows))
    return scores[count:], choose(scores[:count])


def evaluation_spec(
    manifest: Manifest,
    scores: tf.Tensor,
    threshold: tf.Tensor | None,
    truth: tf.Tensor,
    weights: tf.Tensor,
    mean_weight: float,
) -> tf.estimator.EstimatorSpec:
    """Builds the `EVAL` spec. `mean_weight` is the mean row weight over the entire sample."""
    head: Any = manifest.table.head
    task, metrics, totals = head.task, metrics_of(head.task), dict[str, Any]()

    def add_batch(truth: Floats, scores: Floats, weights: Floats, *threshold: float) -> np.float32:
        nonlocal task, totals
        if threshold and not totals:  # Every batch gives the same one.
            task = dataclasses.replace(task, threshold=float(threshold[0]))
        outcomes = task.scored(truth.astype(np.float64), scores.astype(np.float64))
        sums = {name: metrics[name].totals(outcomes, weights, ONE_BUCKET) for name in metrics}
        totals = sum_by_key([totals, sums])
        losses = head.score_losses(outcomes, manifest.statistics) * weights
        # Scaled so that the mean over all the sample's rows is the weighted mean.
        return np.float32(losses.mean() / mean_weight)

    def value(name: str) -> np.float64:
        result = task.threshold if name == THRESHOLD else metrics[name].value(totals[name])
        return np.float64(result)

    names, arguments = list(metrics), [truth, scores, weights]
    if threshold is not None:
        names, arguments = [*names, THRESHOLD], [*arguments, threshold]
    loss = tf.ensure_shape(tf.numpy_function(add_batch, arguments, tf.float32), [])
    values = {n: tf.numpy_function(functools.partial(value, n), [], tf.float64) for n in names}
    return tf.estimator.EstimatorSpec(
        tf.estimator.ModeKeys.EVAL,
        loss=loss,
        eval_metric_ops={name: (result, loss.op) for name, result in values.items()},
    )
