"""Weight decay, moving averages and clipping, added around another optimizer."""

import logging
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.training.saving.saveable_object_util import op_list_to_dict

from estrata.compat.contrib.opt.rules import cast_like

_log = logging.getLogger(__name__)
_Mixin: Any = object  # For mypy, which cannot know that `super()` will be an optimizer.
_Optimizer: Any = tf.train.Optimizer
_Adam: Any = tf.train.AdamOptimizer
_Momentum: Any = tf.train.MomentumOptimizer


class DecoupledWeightDecayExtension(_Mixin):
    """Subtracts `weight_decay * var` before each update, so the optimizer does not scale it.

    A sparse update decays only its own rows. List this before the optimizer in a class's bases.
    """

    def __init__(self, weight_decay: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._weight_decay = weight_decay
        self._decayed: set[str] = set()

    def minimize(self, *args: Any, decay_var_list: Any = None, **kwargs: Any) -> tf.Operation:
        if decay_var_list:
            _log.warning(
                "minimize() ignores decay_var_list and decays every variable, as it did in "
                "TensorFlow 1.15. To decay only those, give the list to apply_gradients()."
            )
        return super().minimize(*args, **kwargs)

    def apply_gradients(
        self,
        grads_and_vars: Any,
        global_step: Any = None,
        name: str | None = None,
        decay_var_list: Any = None,
    ) -> tf.Operation:
        self._decayed = {var.name for var in decay_var_list or ()}
        return super().apply_gradients(grads_and_vars, global_step=global_step, name=name)

    def _decay(self, grad: tf.Tensor, var: tf.Variable, rows: Any = None) -> Any:
        """Decays `var`, and returns a context whose ops run after the decay."""
        if self._decayed and var.name not in self._decayed:
            return tf.control_dependencies([])
        rate = cast_like(var, self._weight_decay)
        with tf.control_dependencies([grad]):  # The forward pass must not read decayed weights.
            if rows is None:
                decay = var.assign_sub(rate * var, self._use_locking)
            else:
                decay = tf.scatter_sub(var, rows, rate * tf.gather(var, rows), self._use_locking)
        return tf.control_dependencies([decay])

    def _apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> Any:
        with self._decay(grad, var):
            return super()._apply_dense(grad, var)

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> Any:
        with self._decay(grad, var):
            return super()._resource_apply_dense(grad, var)

    def _apply_sparse(self, grad: tf.IndexedSlices, var: tf.Variable) -> Any:
        with self._decay(grad.values, var, grad.indices):
            return super()._apply_sparse(grad, var)

    def _resource_apply_sparse(self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor) -> Any:
        with self._decay(grad, var, indices):
            return super()._resource_apply_sparse(grad, var, indices)


def extend_with_decoupled_weight_decay(base_optimizer: Any) -> type:
    """A subclass of an optimizer, whose first argument is `weight_decay`."""
    bases = (DecoupledWeightDecayExtension, base_optimizer)
    return type("OptimizerWithDecoupledWeightDecay", bases, {})


class AdamWOptimizer(DecoupledWeightDecayExtension, _Adam):
    def __init__(
        self,
        weight_decay: Any,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "AdamW",
    ) -> None:
        super().__init__(weight_decay, learning_rate, beta1, beta2, epsilon, use_locking, name)


class MomentumWOptimizer(DecoupledWeightDecayExtension, _Momentum):
    def __init__(
        self,
        weight_decay: Any,
        learning_rate: Any,
        momentum: Any,
        use_locking: bool = False,
        name: str = "MomentumW",
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(weight_decay, learning_rate, momentum, use_locking, name, use_nesterov)


class MovingAverageOptimizer(_Optimizer):
    """Keeps a moving average of each variable that `opt` trains."""

    def __init__(
        self,
        opt: Any,
        average_decay: Any = 0.9999,
        num_updates: Any = None,
        sequential_update: bool = True,
    ) -> None:
        super().__init__(use_locking=False, name="MovingAverage")
        self._optimizer, self._sequential_update = opt, sequential_update
        self._ema = tf.train.ExponentialMovingAverage(average_decay, num_updates)
        self._partners: dict[str, tf.Variable] = {}  # Each variable's average, and the reverse.

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> tf.Operation:
        pairs = list(grads_and_vars)
        train = self._optimizer.apply_gradients(pairs, global_step=global_step, name=name)
        trained = [var for grad, var in pairs if grad is not None]
        with tf.control_dependencies([train] if self._sequential_update else []):
            update = self._ema.apply(trained)
        for var in trained:
            average = self._ema.average(var)
            self._partners |= {var.name: average, average.name: var}
        return tf.group(train, update, name="train_with_avg")

    def swapping_saver(
        self, var_list: Any = None, name: str = "swapping_saver", **kwargs: Any
    ) -> tf.train.Saver:
        """A saver that writes each average under its variable's name, and the other way round."""
        if not self._partners:
            raise RuntimeError("Call minimize() or apply_gradients() before swapping_saver().")
        variables = tf.global_variables() if var_list is None else var_list
        if not isinstance(variables, dict):
            variables = op_list_to_dict(variables, convert_variable_to_tensor=False)
        saved = {var.name for var in tf.nest.flatten(variables)}

        def swap(var: tf.Variable) -> tf.Variable:
            partner = self._partners.get(var.name, var)
            if partner.name not in saved:
                raise ValueError(f"var_list has {var.name}, so it needs {partner.name} too.")
            return partner

        return tf.train.Saver(tf.nest.map_structure(swap, variables), name=name, **kwargs)


def clip_gradients_by_global_norm(
    gradients_variables: Any, clip_norm: Any = 20.0
) -> tuple[list[Any], tf.Tensor]:
    """`tf.clip_by_global_norm` for pairs of a gradient and its variable."""
    gradients, variables = zip(*gradients_variables, strict=True)
    clipped, norm = tf.clip_by_global_norm(gradients, clip_norm)
    return list(zip(clipped, variables, strict=True)), norm
