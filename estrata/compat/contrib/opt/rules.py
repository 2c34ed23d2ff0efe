"""Optimizers that have an update rule of their own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.signatures import Redeclared

_Adam: Any = tf.train.AdamOptimizer
_Optimizer: Any = tf.train.Optimizer


class UpdateRule:
    """Gives an optimizer one update for both reference and resource variables.

    List it before the `Optimizer` in a class's bases. `_update_rows` gets each row only once.
    """

    _use_locking: bool

    def _update(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        raise NotImplementedError

    def _update_rows(self, grad: tf.Tensor, var: tf.Variable, rows: tf.Tensor) -> tf.Operation:
        raise NotImplementedError

    def _apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        return self._update(grad, var)

    _resource_apply_dense = _apply_dense

    def _apply_sparse(self, grad: tf.IndexedSlices, var: tf.Variable) -> tf.Operation:
        return self._update_rows(grad.values, var, grad.indices)

    def _resource_apply_sparse(self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor) -> Any:
        return self._update_rows(grad, var, indices)

    def _run_op(self, op: str, variables: dict[str, tf.Variable], **inputs: Any) -> tf.Operation:
        """Runs the raw training op named `op`, in its `Resource` form for a resource variable."""
        if hasattr(variables["var"], "handle"):
            op, variables = f"Resource{op}", {name: v.handle for name, v in variables.items()}
        update = getattr(tf.raw_ops, op)(**variables, **inputs, use_locking=self._use_locking)
        return tf.group(update)

    def _write_rows(
        self, slot: tf.Variable, rows: tf.Tensor, values: tf.Tensor, decay: Any = None
    ) -> tf.Operation:
        """Sets `rows` of a slot. With `decay`, multiplies all the remaining rows by it."""
        with tf.control_dependencies([values]):
            first = [] if decay is None else [slot.assign(slot * decay, self._use_locking)]
        with tf.control_dependencies(first):
            return tf.group(tf.scatter_update(slot, rows, values, self._use_locking))

    def _subtract_rows(self, var: tf.Variable, rows: tf.Tensor, values: tf.Tensor) -> tf.Operation:
        return tf.group(tf.scatter_sub(var, rows, values, self._use_locking))


def cast_like(var: tf.Variable, setting: Any) -> tf.Tensor:
    """Converts a hyperparameter to a tensor of `var`'s dtype. Calls it first if it is callable."""
    value = setting() if callable(setting) else setting
    dtype = var.dtype.base_dtype
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)


class _AdamVariant(UpdateRule, _Adam):
    def _state(self, var: tf.Variable) -> dict[str, tf.Variable]:
        return {"var": var, "m": self.get_slot(var, "m"), "v": self.get_slot(var, "v")}

    def _settings(self, var: tf.Variable) -> dict[str, tf.Tensor]:
        """The hyperparameters, under the names of the training ops' inputs."""
        settings = {"lr": self._lr_t, "beta1": self._beta1_t, "beta2": self._beta2_t}
        settings |= {"epsilon": self._epsilon_t, **self._powers()}
        return {name: cast_like(var, value) for name, value in settings.items()}

    def _powers(self) -> dict[str, tf.Variable]:
        beta1_power, beta2_power = self._get_beta_accumulators()
        return {"beta1_power": beta1_power, "beta2_power": beta2_power}


class LazyAdamOptimizer(_AdamVariant):
    """Adam, but a sparse gradient changes only its own rows, of the variable and the slots."""

    _is_nesterov = False

    def _update(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        inputs = {**self._settings(var), "grad": grad, "use_nesterov": self._is_nesterov}
        return self._run_op("ApplyAdam", self._state(var), **inputs)

    def _update_rows(self, grad: tf.Tensor, var: tf.Variable, rows: tf.Tensor) -> tf.Operation:
        state, settings = self._state(var), self._settings(var)
        beta1, beta2 = settings["beta1"], settings["beta2"]
        m = beta1 * tf.gather(state["m"], rows) + (1 - beta1) * grad
        v = beta2 * tf.gather(state["v"], rows) + (1 - beta2) * tf.square(grad)
        direction = beta1 * m + (1 - beta1) * grad if self._is_nesterov else m
        rate = settings["lr"] * tf.sqrt(1 - settings["beta2_power"]) / (1 - settings["beta1_power"])
        return tf.group(
            self._write_rows(state["m"], rows, m, beta1 if self._is_nesterov else None),
            self._write_rows(state["v"], rows, v, beta2 if self._is_nesterov else None),
            self._subtract_rows(var, rows, rate * direction / (tf.sqrt(v) + settings["epsilon"])),
        )


class NadamOptimizer(LazyAdamOptimizer):
    """Adam with Nesterov momentum. A sparse gradient moves its own rows, and all slots decay."""

    _is_nesterov = True


class AdaMaxOptimizer(_AdamVariant):
    """Adam that divides by a decaying maximum of the gradient's size."""

    __init__ = Redeclared(_Adam.__init__, name="AdaMax")

    def _create_slots(self, var_list: list[tf.Variable]) -> None:
        # Unlike Adam, create no beta2_power, since AdaMax's checkpoints have none.
        first = min(var_list, key=lambda var: var.name)
        self._beta1_power = self._create_non_slot_variable(self._beta1, "beta1_power", first)
        for var in var_list:
            for slot in ("m", "v"):
                self._zeros_slot(var, slot, self._name)

    def _powers(self) -> dict[str, tf.Variable]:
        return {"beta1_power": self._beta1_power}

    def _update(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        return self._run_op("ApplyAdaMax", self._state(var), **self._settings(var), grad=grad)

    def _update_rows(self, grad: tf.Tensor, var: tf.Variable, rows: tf.Tensor) -> tf.Operation:
        state, settings = self._state(var), self._settings(var)
        m = settings["beta1"] * tf.gather(state["m"], rows) + (1 - settings["beta1"]) * grad
        v = tf.maximum(settings["beta2"] * tf.gather(state["v"], rows), tf.abs(grad))
        rate = settings["lr"] / (1 - settings["beta1_power"])
        return tf.group(
            self._write_rows(state["m"], rows, m),
            self._write_rows(state["v"], rows, v),
            self._subtract_rows(var, rows, rate * m / (v + settings["epsilon"])),
        )

    def _finish(self, update_ops: list[Any], name_scope: str) -> tf.Operation:
        power = self._beta1_power
        with tf.control_dependencies(update_ops), tf.colocate_with(power):
            advance = power.assign(power * self._beta1_t, use_locking=self._use_locking)
        return tf.group(*update_ops, advance, name=name_scope)


class LARSOptimizer(UpdateRule, _Optimizer):
    """Momentum, with each variable's rate scaled by `norm(variable) / norm(gradient)`.

    Sparse gradients, and variables whose names match `skip_list`, get no scaling or decay.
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
        """Returns the variable's learning rate, and its gradient with weight decay added."""
        rate = cast_like(var, self._learning_rate)
        if any(part in var.name for part in self._skip_list):
            return rate, grad
        var_norm, grad_norm = tf.norm(var), tf.norm(grad)
        trust = self._eeta * var_norm / (grad_norm + self._weight_decay * var_norm + self._epsilon)
        rate = tf.where((var_norm > 0) & (grad_norm > 0), rate * trust, rate)
        return rate, grad + self._weight_decay * var

    def _step(self, op: str, var: tf.Variable, **inputs: Any) -> tf.Operation:
        state = {"var": var, "accum": self.get_slot(var, "momentum")}
        momentum = cast_like(var, self._momentum)
        return self._run_op(op, state, momentum=momentum, use_nesterov=self._use_nesterov, **inputs)

    def _update(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        rate, grad = self.compute_lr(grad, var)
        return self._step("ApplyMomentum", var, lr=cast_like(var, 1), grad=rate * grad)

    def _update_rows(self, grad: tf.Tensor, var: tf.Variable, rows: tf.Tensor) -> tf.Operation:
        rate = cast_like(var, self._learning_rate)
        return self._step("SparseApplyMomentum", var, lr=rate, grad=grad, indices=rows)


class _SignOptimizer(UpdateRule, _Optimizer):
    """Scales each gradient by whether its sign agrees with that of its moving average."""

    def __init__(
        self,
        learning_rate: Any = 0.1,
        alpha: Any = 1.0,
        beta: Any = 0.9,
        sign_decay_fn: Callable[[Any], Any] | None = None,
        use_locking: bool = False,
        name: str = "AddSignOptimizer",
    ) -> None:
        super().__init__(use_locking, name)
        self._lr, self._alpha, self._beta = learning_rate, alpha, beta
        self._sign_decay_fn = sign_decay_fn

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
        """Returns the new moving average, and the amount to subtract from the variable."""
        beta = cast_like(var, self._beta)
        m = beta * m + (1 - beta) * grad
        agreement = cast_like(var, self._sign_decay) * tf.sign(grad) * tf.sign(m)
        return m, cast_like(var, self._lr) * self._scale(agreement) * grad

    def _update(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        slot = self.get_slot(var, "m")
        m, step = self._step(grad, var, slot)
        return tf.group(slot.assign(m, self._use_locking), var.assign_sub(step, self._use_locking))

    def _update_rows(self, grad: tf.Tensor, var: tf.Variable, rows: tf.Tensor) -> tf.Operation:
        slot = self.get_slot(var, "m")
        m, step = self._step(grad, var, tf.gather(slot, rows))
        write = self._write_rows(slot, rows, m, decay=cast_like(var, self._beta))
        return tf.group(write, self._subtract_rows(var, rows, step))


class AddSignOptimizer(_SignOptimizer):
    """The scale is `alpha + sign_decay * agreement`."""

    def _scale(self, agreement: tf.Tensor) -> tf.Tensor:
        return cast_like(agreement, self._alpha) + agreement


class PowerSignOptimizer(_SignOptimizer):
    """The scale is `base ** (sign_decay * agreement)`. `base` takes the place of `alpha`."""

    __init__ = Redeclared(
        _SignOptimizer.__init__, {"alpha": "base"}, alpha=math.e, name="PowerSignOptimizer"
    )

    def _scale(self, agreement: tf.Tensor) -> tf.Tensor:
        return tf.exp(math.log(self._alpha) * agreement)
