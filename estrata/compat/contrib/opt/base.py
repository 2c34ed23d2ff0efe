"""One rule for both kinds of variable, where `Optimizer` asks for one for each."""

from typing import Any

import tensorflow.compat.v1 as tf


class UpdateRule:
    """Goes before an `Optimizer` among a class's bases. A sparse update gets each row once."""

    _use_locking: bool

    def _update(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        raise NotImplementedError

    def _update_rows(self, grad: tf.Tensor, var: tf.Variable, rows: tf.Tensor) -> tf.Operation:
        raise NotImplementedError

    def _apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        return self._update(grad, var)

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        return self._update(grad, var)

    def _apply_sparse(self, grad: tf.IndexedSlices, var: tf.Variable) -> tf.Operation:
        return self._update_rows(grad.values, var, grad.indices)

    def _resource_apply_sparse(self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor) -> Any:
        return self._update_rows(grad, var, indices)

    def _kernel(self, op: str, variables: dict[str, tf.Variable], **inputs: Any) -> tf.Operation:
        """Runs a training op, or its `Resource` twin."""
        if hasattr(variables["var"], "handle"):
            op, variables = f"Resource{op}", {name: v.handle for name, v in variables.items()}
        update = getattr(tf.raw_ops, op)(**variables, **inputs, use_locking=self._use_locking)
        return tf.group(update)

    def _write_rows(
        self, slot: tf.Variable, rows: tf.Tensor, values: tf.Tensor, decay: Any = None
    ) -> tf.Operation:
        """With `decay`, multiplies every other row by it."""
        with tf.control_dependencies([values]):
            first = (
                [] if decay is None else [tf.assign(slot, slot * decay, None, self._use_locking)]
            )
        with tf.control_dependencies(first):
            return tf.group(tf.scatter_update(slot, rows, values, self._use_locking))

    def _subtract_rows(self, var: tf.Variable, rows: tf.Tensor, values: tf.Tensor) -> tf.Operation:
        return tf.group(tf.scatter_sub(var, rows, values, self._use_locking))


def like(var: tf.Variable, setting: Any) -> tf.Tensor:
    """A setting, which may be a function that gives it, in a variable's type."""
    value = setting() if callable(setting) else setting
    return tf.cast(
        tf.convert_to_tensor(value, dtype_hint=var.dtype.base_dtype), var.dtype.base_dtype
    )
