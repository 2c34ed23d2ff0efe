"""Weight decay that is a step of its own, and so is not scaled by the optimizer."""

import logging
from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.opt.base import like

_log = logging.getLogger(__name__)
# Only its subclasses are optimizers.
_Mixin: Any = object
_Adam: Any = tf.train.AdamOptimizer
_Momentum: Any = tf.train.MomentumOptimizer


class DecoupledWeightDecayExtension(_Mixin):
    """Subtracts `weight_decay * var` before each update: of a sparse one, from its rows alone.

    It goes before the optimizer among a class's bases.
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
        """A context whose ops run after the decay."""
        if self._decayed and var.name not in self._decayed:
            return tf.control_dependencies([])
        rate = like(var, self._weight_decay)
        with tf.control_dependencies([grad]):  # Or the forward pass might read decayed weights.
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
