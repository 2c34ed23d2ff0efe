"""Variants of Adam."""

from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.opt.base import UpdateRule, like

_Adam: Any = tf.train.AdamOptimizer


class _AdamVariant(UpdateRule, _Adam):
    def _state(self, var: tf.Variable) -> dict[str, tf.Variable]:
        return {"var": var, "m": self.get_slot(var, "m"), "v": self.get_slot(var, "v")}

    def _settings(self, var: tf.Variable) -> dict[str, tf.Tensor]:
        """By the names that the kernels have for them."""
        settings = {"lr": self._lr_t, "beta1": self._beta1_t, "beta2": self._beta2_t}
        settings |= {"epsilon": self._epsilon_t, **self._powers()}
        return {name: like(var, value) for name, value in settings.items()}

    def _powers(self) -> dict[str, tf.Variable]:
        beta1_power, beta2_power = self._get_beta_accumulators()
        return {"beta1_power": beta1_power, "beta2_power": beta2_power}


class LazyAdamOptimizer(_AdamVariant):
    """Adam, but a sparse gradient changes only its own rows, of the variable and the slots."""

    _is_nesterov = False

    def _update(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        inputs = {**self._settings(var), "grad": grad, "use_nesterov": self._is_nesterov}
        return self._kernel("ApplyAdam", self._state(var), **inputs)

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

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "AdaMax",
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, use_locking, name)

    def _create_slots(self, var_list: list[tf.Variable]) -> None:
        # Its checkpoints have no beta2_power.
        first = min(var_list, key=lambda var: var.name)
        self._beta1_power = self._create_non_slot_variable(self._beta1, "beta1_power", first)
        for var in var_list:
            for slot in ("m", "v"):
                self._zeros_slot(var, slot, self._name)

    def _powers(self) -> dict[str, tf.Variable]:
        return {"beta1_power": self._beta1_power}

    def _update(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        return self._kernel("ApplyAdaMax", self._state(var), **self._settings(var), grad=grad)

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
