"""Optimizers with one slot."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.opt.base import UpdateRule, like

_Optimizer: Any = tf.train.Optimizer


class LARSOptimizer(UpdateRule, _Optimizer):
    """Momentum, at a rate for each variable that follows its norm over its gradient's.

    That rate and the weight decay skip sparse gradients, and names that hold one of `skip_list`.
    """

    def __init__(
        self,
        learning_rate: Any,
        momentum: float = 0.9,
        weight_decay: float = 0.0001,
        eeta: float = 0.001,
        epsilon: float = 0.0,
        name: str = "LARSOptimizer",
        skip_list: Sequence[str] | None = None,
        use_nesterov: bool = False,
    ) -> None:
        if min(momentum, weight_decay) < 0:
            raise ValueError(f"{momentum=} and {weight_decay=} must not be negative.")
        super().__init__(use_locking=False, name=name)
        self._learning_rate, self._momentum = learning_rate, momentum
        self._weight_decay, self._eeta, self._epsilon = weight_decay, eeta, epsilon
        self._skip_list, self._use_nesterov = skip_list or (), use_nesterov

    def _create_slots(self, var_list: list[tf.Variable]) -> None:
        for var in var_list:
            self._zeros_slot(var, "momentum", self._name)

    def compute_lr(self, grad: tf.Tensor, var: tf.Variable) -> tuple[tf.Tensor, tf.Tensor]:
        """The variable's rate, and its gradient with the weight decay."""
        rate = like(var, self._learning_rate)
        if any(part in var.name for part in self._skip_list):
            return rate, grad
        size, grad_size = tf.norm(var), tf.norm(grad)
        trust = self._eeta * size / (grad_size + self._weight_decay * size + self._epsilon)
        rate = tf.where((size > 0) & (grad_size > 0), rate * trust, rate)
        return rate, grad + self._weight_decay * var

    def _step(self, op: str, var: tf.Variable, **inputs: Any) -> tf.Operation:
        state = {"var": var, "accum": self.get_slot(var, "momentum")}
        momentum = like(var, self._momentum)
        return self._kernel(op, state, momentum=momentum, use_nesterov=self._use_nesterov, **inputs)

    def _update(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        rate, grad = self.compute_lr(grad, var)
        return self._step("ApplyMomentum", var, lr=like(var, 1), grad=rate * grad)

    def _update_rows(self, grad: tf.Tensor, var: tf.Variable, rows: tf.Tensor) -> tf.Operation:
        rate = like(var, self._learning_rate)
        return self._step("SparseApplyMomentum", var, lr=rate, grad=grad, indices=rows)


class _SignOptimizer(UpdateRule, _Optimizer):
    """Scales each gradient by whether its sign agrees with that of its moving average."""

    def __init__(self, rate: Any, beta: Any, sign_decay_fn: Any, lock: bool, name: str) -> None:
        super().__init__(lock, name)
        self._lr, self._beta, self._sign_decay_fn = rate, beta, sign_decay_fn

    def _scale(self, agreement: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> tf.Operation:
        self._sign_decay = self._sign_decay_fn(global_step) if self._sign_decay_fn else 1.0
        return super().apply_gradients(grads_and_vars, global_step=global_step, name=name)

    def _create_slots(self, var_list: list[tf.Variable]) -> None:
        for var in var_list:
            self._zeros_slot(var, "m", self._name)

    def _step(self, grad: tf.Tensor, var: tf.Variable, m: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """The next average, and what to subtract."""
        beta = like(var, self._beta)
        m = beta * m + (1 - beta) * grad
        agreement = like(var, self._sign_decay) * tf.sign(grad) * tf.sign(m)
        return m, like(var, self._lr) * self._scale(agreement) * grad

    def _update(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        slot = self.get_slot(var, "m")
        m, step = self._step(grad, var, slot)
        return tf.group(slot.assign(m, self._use_locking), var.assign_sub(step, self._use_locking))

    def _update_rows(self, grad: tf.Tensor, var: tf.Variable, rows: tf.Tensor) -> tf.Operation:
        slot = self.get_slot(var, "m")
        m, step = self._step(grad, var, tf.gather(slot, rows))
        write = self._write_rows(slot, rows, m, decay=like(var, self._beta))
        return tf.group(write, self._subtract_rows(var, rows, step))


class AddSignOptimizer(_SignOptimizer):
    """The scale is `alpha + sign_decay * agreement`."""

    def __init__(
        self,
        learning_rate: Any = 0.1,
        alpha: Any = 1.0,
        beta: Any = 0.9,
        sign_decay_fn: Callable[[Any], Any] | None = None,
        use_locking: bool = False,
        name: str = "AddSignOptimizer",
    ) -> None:
        super().__init__(learning_rate, beta, sign_decay_fn, use_locking, name)
        self._alpha = alpha

    def _scale(self, agreement: tf.Tensor) -> tf.Tensor:
        return like(agreement, self._alpha) + agreement


class PowerSignOptimizer(_SignOptimizer):
    """The scale is `base ** (sign_decay * agreement)`."""

    def __init__(
        self,
        learning_rate: Any = 0.1,
        base: float = math.e,
        beta: Any = 0.9,
        sign_decay_fn: Callable[[Any], Any] | None = None,
        use_locking: bool = False,
        name: str = "PowerSignOptimizer",
    ) -> None:
        super().__init__(learning_rate, beta, sign_decay_fn, use_locking, name)
        self._log_base = math.log(base)

    def _scale(self, agreement: tf.Tensor) -> tf.Tensor:
        return tf.exp(self._log_base * agreement)
