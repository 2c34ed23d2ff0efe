"""`Estimator.predict`, on a rewritten graph."""

import copy
from typing import Any

import tensorflow as tf

from estrata.optimization import rewrites
from estrata.optimization.stepping import FastSteps


class _Finisher(tf.estimator.SessionRunHook):
    def begin(self) -> None:
        rewrites.finish()


def with_rewrites(estimator: tf.estimator.Estimator) -> tf.estimator.Estimator:
    def call_model_fn(*arguments: Any) -> tf.estimator.EstimatorSpec:
        spec = estimator._call_model_fn(*arguments)
        return spec._replace(prediction_hooks=(*spec.prediction_hooks, _Finisher(), FastSteps()))

    copied = copy.copy(estimator)
    copied._call_model_fn = call_model_fn
    return copied
