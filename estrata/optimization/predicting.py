"""`Estimator.predict`, on a rewritten graph."""

import copy
from typing import Any

import tensorflow as tf

from estrata.optimization import rewrites
from estrata.optimization.stepping import FastSteps


class _FastPrediction(FastSteps):
    def begin(self) -> None:
        rewrites.finish()
        super().begin()


def with_rewrites(estimator: tf.estimator.Estimator) -> tf.estimator.Estimator:
    def call_model_fn(*arguments: Any) -> tf.estimator.EstimatorSpec:
        spec = estimator._call_model_fn(*arguments)
        return spec._replace(prediction_hooks=(*spec.prediction_hooks, _FastPrediction()))

    copied = copy.copy(estimator)
    # Both calls go to the same object, since a TPUEstimator's first leaves a note for its second.
    copied._call_input_fn, copied._call_model_fn = estimator._call_input_fn, call_model_fn
    return copied
