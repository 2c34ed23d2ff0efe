"""Patches `tf.gradients` and `GradientTape` so that all-reduce can combine their results.

The optimizer's own reduction comes too late: by then the gradients may be clipped, and the loss is
unknown. Outside the all-reduce strategy's scope, and in other threads, the patches do nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import array_ops, gradients_util


def _combiner() -> Callable[..., Any] | None:
    if tf.executing_eagerly():
        return None
    return getattr(tf.distribute.get_strategy().extended, "combine_gradients", None)


def _is_variable(source: Any) -> bool:
    if isinstance(source, tf.Variable):
        return True
    return isinstance(source, tf.Tensor) and source.op.type == "VariableV2"


def _gradients(
    original: Callable[..., Any], ys: Any, xs: Any, grad_ys: Any = None, *more: Any, **options: Any
) -> Any:
    def local_gradients(ys: Any, grad_ys: Any) -> Any:
        return original(ys, xs, grad_ys, *more, **options)

    if (combine := _combiner()) and all(map(_is_variable, tf.nest.flatten(xs))):
        return combine(local_gradients, ys, grad_ys)
    return local_gradients(ys, grad_ys)


def _combining_tape(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def gradient(
        self: Any, target: Any, sources: Any, output_gradients: Any = None, *more: Any, **named: Any
    ) -> Any:
        of_tape = functools.partial(original, self)
        return _gradients(of_tape, target, sources, output_gradients, *more, **named)

    return gradient


def _without_constant_folding(original: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `tf.shape` and `tf.size` as operations: a constant would hide that it counts rows."""

    def measure(input: Any, name: Any = None, optimize: bool = True, **options: Any) -> Any:
        return original(input, name, optimize=optimize and not _combiner(), **options)

    return measure


@functools.cache
def install() -> None:
    gradients_util._GradientsHelper = functools.partial(_gradients, gradients_util._GradientsHelper)
    tf.GradientTape.gradient = _combining_tape(tf.GradientTape.gradient)
    array_ops.shape_internal = _without_constant_folding(array_ops.shape_internal)
    array_ops.size_internal = _without_constant_folding(array_ops.size_internal)
