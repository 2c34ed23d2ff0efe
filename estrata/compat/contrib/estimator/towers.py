"""`replicate_model_fn`: one copy of the model, or tower, for each device and part of a batch."""

import contextvars
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.util import function_utils

from estrata.compat.contrib.estimator.extenders import WrappedOptimizer


@dataclasses.dataclass
class _Towers:
    count: int
    scale: float  # Multiplies each tower's loss.
    scope: tf.VariableScope
    # `calls[tower][n]` has the gradients and variables of that tower's nth `apply_gradients`.
    calls: list[list[list[Any]]] = dataclasses.field(default_factory=list)


_towers: contextvars.ContextVar[_Towers | None] = contextvars.ContextVar("towers", default=None)


def _sum(gradients: Sequence[Any]) -> Any:
    if not all(isinstance(each, tf.IndexedSlices) for each in gradients):
        return tf.add_n([tf.convert_to_tensor(each) for each in gradients])
    values = tf.concat([each.values for each in gradients], 0)
    indices = tf.concat([each.indices for each in gradients], 0)
    return tf.IndexedSlices(values, indices, gradients[0].dense_shape)


class TowerOptimizer(WrappedOptimizer):
    """Applies the sum of all towers' gradients, once. Without towers, it changes nothing."""

    def __init__(self, optimizer_or_optimizer_fn: Any) -> None:
        self._optimizer_or_fn = optimizer_or_optimizer_fn

    @functools.cached_property
    def inner(self) -> tf.train.Optimizer:
        return self._optimizer_or_fn() if callable(self._optimizer_or_fn) else self._optimizer_or_fn

    def get_name(self) -> str:
        return self.inner.get_name()

    def compute_gradients(self, loss: Any, *arguments: Any, **keywords: Any) -> Any:
        if towers := _towers.get():
            loss = loss * towers.scale
        return self.inner.compute_gradients(loss, *arguments, **keywords)

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> tf.Operation:
        if not (towers := _towers.get()):
            return self.inner.apply_gradients(grads_and_vars, global_step, name)
        pairs = [pair for pair in grads_and_vars if pair[0] is not None]
        towers.calls[-1].append(pairs)
        if len(towers.calls) < towers.count:
            return tf.group([gradient for gradient, _ in pairs])
        # This is the last tower. Collect each tower's gradients from the matching call.
        by_variable: dict[Any, list[Any]] = {}
        for calls in towers.calls:
            for gradient, variable in (calls[len(towers.calls[-1]) - 1 :] or [[]])[0]:
                by_variable.setdefault(variable.ref(), []).append(gradient)
        # Outside the last tower's scopes, so that the slots are new and have their usual names.
        with tf.variable_scope(towers.scope, auxiliary_name_scope=False), tf.name_scope(""):
            sums = [(_sum(each), variable.deref()) for variable, each in by_variable.items()]
            return self.inner.apply_gradients(sums, global_step, name)


def _split(batch: Any, count: int) -> list[Any]:
    def parts(tensor: Any) -> list[Any]:
        if isinstance(tensor, tf.SparseTensor):
            return tf.sparse.split(sp_input=tensor, num_split=count, axis=0)
        return [None] * count if tensor is None else tf.split(tensor, count)

    leaves = [parts(tensor) for tensor in tf.nest.flatten(batch)]
    return [tf.nest.pack_sequence_as(batch, [leaf[i] for leaf in leaves]) for i in range(count)]


def _device_setter(device: str) -> Callable[[tf.Operation], str]:
    """Puts ops on `device`, but variables on the CPU, where all towers can reach them."""

    def choose_device(op: tf.Operation) -> str:
        is_variable = op.type in ("Variable", "VariableV2", "VarHandleOp")
        default = tf.DeviceSpec.from_string("/CPU:0" if is_variable else device)
        return default.make_merged_spec(tf.DeviceSpec.from_string(op.device)).to_string()

    return choose_device


def _merged_metrics(specs: Sequence[Any]) -> dict[str, Any]:
    """Returns the first tower's metrics, whose update now adds in the other towers' totals."""
    variables = tf.get_collection(tf.GraphKeys.METRIC_VARIABLES)
    per_tower, unmatched = divmod(len(variables), len(specs))
    if unmatched:
        raise ValueError("Each tower of replicate_model_fn must have the same metrics.")
    moves = []
    with tf.control_dependencies([op for spec in specs for _, op in spec.eval_metric_ops.values()]):
        for i, total in enumerate(variables[:per_tower]):
            others = variables[i + per_tower :: per_tower]
            added = total.assign_add(tf.add_n([other.read_value() for other in others]))
            with tf.control_dependencies([added]):
                moves += [other.assign(tf.zeros_like(other)) for other in others]
        update = tf.group(moves)
    return {name: (value, update) for name, (value, _) in specs[0].eval_metric_ops.items()}


def replicate_model_fn(
    model_fn: Callable[..., Any],
    loss_reduction: str = tf.losses.Reduction.SUM_BY_NONZERO_WEIGHTS,
    devices: Sequence[str] | None = None,
) -> Callable[..., Any]:
    """Builds one tower per device, by default per GPU. Losses are averaged, except with SUM."""
    if loss_reduction == tf.losses.Reduction.NONE:
        raise ValueError("The towers' losses must be reduced, so loss_reduction cannot be NONE.")
    targets = devices or [f"/GPU:{i}" for i in range(len(tf.config.get_visible_devices("GPU")))]
    scale = 1.0 if loss_reduction == tf.losses.Reduction.SUM else 1 / max(len(targets), 1)
    parameter_names = function_utils.fn_args(model_fn)

    def replicated(
        features: Any, labels: Any, mode: str, params: Any = None, config: Any = None
    ) -> Any:
        optional = {"params": copy.deepcopy(params), "config": config}
        optional = {name: value for name, value in optional.items() if name in parameter_names}

        def tower(features: Any, labels: Any) -> Any:
            return model_fn(features=features, labels=labels, mode=mode, **optional)

        # One tower predicts the same as several, and for a batch of any size.
        if len(targets) < 2 or mode == tf.estimator.ModeKeys.PREDICT:
            return tower(features, labels)
        towers, specs = _Towers(len(targets), scale, tf.get_variable_scope()), []
        token = _towers.set(towers)
        try:
            for i, part in enumerate(_split((features, labels), towers.count)):
                towers.calls.append([])
                with (
                    tf.variable_scope(towers.scope, reuse=i > 0, auxiliary_name_scope=False),
                    tf.name_scope(f"tower_{i}" if i else ""),
                    tf.device(_device_setter(targets[i])),
                ):
                    specs.append(tower(*part))
        finally:
            _towers.reset(token)
        loss = tf.multiply(tf.add_n([spec.loss for spec in specs]), scale, name="loss")
        if mode == tf.estimator.ModeKeys.EVAL:
            return specs[0]._replace(loss=loss, eval_metric_ops=_merged_metrics(specs))
        # Every tower must call `apply_gradients` equally often, and at least once.
        if {len(calls) for calls in towers.calls} != {len(towers.calls[0]) or None}:
            raise ValueError(
                "With several devices, wrap each optimizer in tf.contrib.estimator.TowerOptimizer, "
                "and use it equally often in each tower."
            )
        return specs[-1]._replace(loss=loss)

    return replicated
