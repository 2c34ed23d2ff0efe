"""Forbids training on a sample, and makes `Estimator.evaluate` weight a sample's rows."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from estrata.errors import ModelError
from estrata.lifecycle.evaluator import detection, passes, runtime_check, sample_input
from estrata.lifecycle.evaluator.sample import requested

_is_training = contextvars.ContextVar("is_training", default=False)


class _IsSampleError(Exception):
    """Ends the original `Estimator.evaluate` before it has read a row."""


def _training_refusal(folder: str) -> ModelError:
    return ModelError(
        f"The training input reads the sample in {folder}. Its hard rows were drawn far more often "
        "than its easy ones, so the model would be biased. Train on your training data, and give "
        "the sample only to the evaluation."
    )


# These are partials so that Estimator sees the signature of the input_fn that they wrap.
class _TrainingInput(functools.partial[Any]):
    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        with requested() as request:
            call = functools.partial(super().__call__, *arguments, **named)
            batches, use = detection.build(self, call)
        if sample := request.sample or use:
            raise _training_refusal(sample.folder)
        return batches


class _EvaluationInput(functools.partial[Any]):
    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        call = functools.partial(super().__call__, *arguments, **named)
        batches, sample, _ = sample_input.find_sample(self, call)
        if sample:
            raise _IsSampleError
        return batches


@contextlib.contextmanager
def training(input_fn: Any) -> Iterator[Any]:
    """Yields a wrapper of a training `input_fn` that raises if it reads a sample."""
    # An input that declares its own identity is trusted.
    if _is_training.get() or hasattr(input_fn, "estrata_identity"):
        yield input_fn
        return
    token = _is_training.set(True)
    try:
        with runtime_check.rejecting_samples(_training_refusal):
            yield _TrainingInput(input_fn, **getattr(input_fn, "keywords", {}))
    finally:
        _is_training.reset(token)


@contextlib.contextmanager
def training_spec(spec: Any) -> Iterator[Any]:
    if not isinstance(spec, tf.estimator.TrainSpec):  # The caller reports the wrong type.
        yield spec
        return
    with training(spec.input_fn) as checked:
        yield spec._replace(input_fn=checked)


def train(stock: Callable[..., Any], /, input_fn: Any, *arguments: Any, **named: Any) -> Any:
    """Calls `stock`, an Estimator's own `train`, and raises if the input reads a sample."""
    with training(input_fn) as checked:
        return stock(checked, *arguments, **named)


def evaluate(
    stock: Callable[..., Any],
    estimator: tf.estimator.Estimator,
    /,
    input_fn: Any,
    steps: int | None = None,
    hooks: Any = None,
    checkpoint_path: str | None = None,
    name: str | None = None,
) -> Any:
    """Calls `stock`, an Estimator's own `evaluate`. A sample gets a weighted pass instead."""
    if passes.is_pass_estimator(estimator):
        return stock(input_fn, steps, hooks, checkpoint_path, name)
    with contextlib.suppress(_IsSampleError), runtime_check.rejecting_samples(sample_input.refusal):
        return stock(_EvaluationInput(input_fn), steps, hooks, checkpoint_path, name)
    spec = tf.estimator.EvalSpec(input_fn, None, name, hooks)
    return passes.EvaluationPass(spec, lambda: None).run(estimator, checkpoint_path)
