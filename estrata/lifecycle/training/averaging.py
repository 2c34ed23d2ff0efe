"""A strategy under which a `model_fn` trains as one process would on all trainers' batches.

`MultiWorkerMirroredStrategy` cannot be used for this. It scales the loss for some optimizers and
not others, and stalls when one trainer runs out of rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import array_ops, gradients_util

from estrata.errors import ModelError
from estrata.lifecycle.training import combined_loss, graphs
from estrata.lifecycle.training.exchanges import Exchanges, Value, parts_of
from estrata.lifecycle.training.ring import Ring

with tf.Graph().as_default():
    _SingleReplica: Any = type(tf.distribute.get_strategy().extended)


def _differs_by_trainer(tensor: tf.Tensor) -> bool:
    """Whether a tensor is the batch or a random value."""
    is_random = "Random" in tensor.op.type or "TruncatedNormal" in tensor.op.type
    return is_random or graphs.is_batch(tensor)


class _StockScaling(_SingleReplica):
    """TensorFlow's default strategy, except that reductions span all trainers.

    Each trainer counts as a replica, so losses scale as in stock (the original) tf.estimator.
    """

    _scope = tf.distribute.StrategyExtended._scope
    _num_replicas_in_sync = 1  # Hides the base's read-only property.

    def __init__(self, strategy: "Strategy", ring: Ring) -> None:
        super().__init__(strategy)
        self.exchanges = Exchanges(ring)
        self._num_replicas_in_sync = ring.size
        self._has_reduced = False

    def adopt(self, spec: tf.estimator.EstimatorSpec) -> None:
        train_op = graphs.as_op(spec.train_op)
        if tf.compat.v1.trainable_variables() and not self._keeps_weights_equal(train_op):
            raise ModelError(
                "The train_op uses no optimizer, and changes the variables by more than a "
                "gradient, so the trainers' weights would drift apart. Use an optimizer, pass the "
                "changes through tf.distribute.get_replica_context().all_reduce, or add a ps."
            )
        self.exchanges.connect([train_op])

    def _keeps_weights_equal(self, train_op: tf.Operation) -> bool:
        return self._has_reduced

    def _create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        kwargs.pop("colocate_with", None)
        return next_creator(**kwargs)

    def variable_created_in_scope(self, variable: tf.Variable) -> bool:
        return True

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        return self._batch_reduce_to(reduce_op, [(value, destinations)], options)[0]

    def _batch_reduce_to(self, reduce_op: Any, pairs: Any, options: Any) -> list[Value]:
        pairs = list(pairs)
        values = [
            x if isinstance(x, tf.IndexedSlices) else tf.convert_to_tensor(x) for x, _ in pairs
        ]
        is_update = all(isinstance(destination, tf.Variable) for _, destination in pairs)
        reduced = self._reduce(values, reduce_op == tf.distribute.ReduceOp.SUM, is_update)
        self.exchanges.connect(part.op for part in parts_of(reduced))
        self._has_reduced |= bool(values)
        return reduced

    def _reduce(self, values: list[Value], is_sum: bool, is_update: bool) -> list[Value]:
        return self.exchanges.add(values, lambda: 1 if is_sum else 1 / self._num_replicas_in_sync)


class _SingleProcessScaling(_StockScaling):
    """Shows the `model_fn` one replica, and gives it the gradients of the combined batch."""

    def __init__(self, strategy: "Strategy", ring: Ring, fixed_rows: int | None) -> None:
        super().__init__(strategy, ring)
        self._num_replicas_in_sync = 1
        self._fixed_rows = fixed_rows
        self._has_combined = self._is_reported_loss_summed = False
        _patch_gradients()

    def adopt(self, spec: tf.estimator.EstimatorSpec) -> None:
        super().adopt(spec)
        self._is_reported_loss_summed = graphs.is_summed(spec.loss)

    def combine_gradients(self, differentiate: Callable[..., Any], losses: Any, seeds: Any) -> Any:
        """Replaces `differentiate(losses, seeds)` with the gradients of the combined batch."""
        terms = [tf.convert_to_tensor(loss) for loss in tf.nest.flatten(losses)]
        factors = [None] * len(terms) if seeds is None else tf.nest.flatten(seeds)
        with terms[0].graph.as_default():
            weighted = [x if k is None else x * k for x, k in zip(terms, factors, strict=True)]
            loss = tf.add_n([tf.reduce_sum(x) if x.shape.rank else x for x in weighted])
        starts = combined_loss.gradient_seeds(loss, self.exchanges, self._fixed_rows)
        if not starts:
            return differentiate(losses, seeds)
        gradients = differentiate([tensor for tensor, _ in starts], [seed for _, seed in starts])
        flat = tf.nest.flatten(gradients)
        averaged = iter(self.exchanges.average([x for x in flat if x is not None]))
        self._has_combined = True
        return tf.nest.map_structure(lambda x: x if x is None else next(averaged), gradients)

    def _are_combined(self, values: Sequence[Value]) -> bool:
        """Whether values come from exchanges, and from nothing that differs between trainers."""
        upstream = graphs.feeding(parts_of(values), self.exchanges.links)
        is_exchanged = any(tensor.op in self.exchanges.links for tensor in upstream)
        return is_exchanged and not any(map(_differs_by_trainer, upstream))

    def _keeps_weights_equal(self, train_op: tf.Operation) -> bool:
        """Also accepts a hand-written optimizer that updates from combined gradients alone."""
        if self._has_reduced:
            return True
        links, step = self.exchanges.links, graphs.upstream([train_op])
        updates = {op for v in tf.compat.v1.trainable_variables() for op in graphs.updates(v)}
        upstream = graphs.feeding([x for op in updates & step for x in op.inputs], links)
        return not step.isdisjoint(links) and not any(map(_differs_by_trainer, upstream))

    def _reduce(self, values: list[Value], is_sum: bool, is_update: bool) -> list[Value]:
        if self._has_combined and self._are_combined(values):
            return values

        def weight() -> float:
            if is_update:  # A hand-computed gradient is scaled as the reported loss is.
                is_summed = is_sum and self._is_reported_loss_summed and not self._has_combined
                return 1 if is_summed else self.exchanges.share
            return 1 if is_sum else self.exchanges.share

        return self.exchanges.add(values, weight)


class Strategy(tf.compat.v1.distribute.Strategy):
    def __init__(self, ring: Ring, fixed_rows: int | None, scales_as_stock: bool) -> None:
        if scales_as_stock:
            super().__init__(_StockScaling(self, ring))
        else:
            super().__init__(_SingleProcessScaling(self, ring, fixed_rows))
        # Estimator sets this under a strategy. TensorFlow 1's optimizers then scale a mean loss.
        self._scale_loss_for_estimator = scales_as_stock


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
        tape_gradient = functools.partial(original, self)
        return _gradients(tape_gradient, target, sources, output_gradients, *more, **named)

    return gradient


def _without_constant_folding(original: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `tf.shape` and `tf.size` as operations: as constants, row counts could not be found."""

    def measure(input: Any, name: Any = None, optimize: bool = True, **options: Any) -> Any:
        return original(input, name, optimize=optimize and not _combiner(), **options)

    return measure


@functools.cache
def _patch_gradients() -> None:
    """Patches `tf.gradients` and `GradientTape` so that the strategy can combine their results.

    The optimizer's own reduction comes too late: by then the gradients may be clipped, and the loss
    is unknown. Outside the strategy's scope, and in other threads, the patches do nothing.
    """
    gradients_util._GradientsHelper = functools.partial(_gradients, gradients_util._GradientsHelper)
    tf.GradientTape.gradient = _combining_tape(tf.GradientTape.gradient)
    array_ops.shape_internal = _without_constant_folding(array_ops.shape_internal)
    array_ops.size_internal = _without_constant_folding(array_ops.size_internal)
