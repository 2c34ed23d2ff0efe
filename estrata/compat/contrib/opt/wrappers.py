"""What is added around another optimizer."""

from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.training.saving.saveable_object_util import op_list_to_dict

_Optimizer: Any = tf.train.Optimizer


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
        self._partners: dict[str, tf.Variable] = {}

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
        named = tf.global_variables() if var_list is None else var_list
        if not isinstance(named, dict):
            named = op_list_to_dict(named, convert_variable_to_tensor=False)
        saved = {var.name for var in tf.nest.flatten(named)}

        def swap(var: tf.Variable) -> tf.Variable:
            partner = self._partners.get(var.name, var)
            if partner.name not in saved:
                raise ValueError(f"var_list has {var.name}, so it needs {partner.name} too.")
            return partner

        return tf.train.Saver(tf.nest.map_structure(swap, named), name=name, **kwargs)


def clip_gradients_by_global_norm(
    gradients_variables: Any, clip_norm: Any = 20.0
) -> tuple[list[Any], tf.Tensor]:
    """`tf.clip_by_global_norm` for pairs of a gradient and its variable."""
    gradients, variables = zip(*gradients_variables, strict=True)
    clipped, norm = tf.clip_by_global_norm(gradients, clip_norm)
    return list(zip(clipped, variables, strict=True)), norm
