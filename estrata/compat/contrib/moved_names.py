"""Puts back private names that tf-slim and programs for 1.x take from `tensorflow.python`."""

import functools
import importlib
from types import ModuleType

# For each module, the names that it has lost, and where in `tf.compat.v1` they are.
_MOVED = {
    "framework.ops": {"IndexedSlices": "IndexedSlices", "Tensor": "Tensor"},
    "ops.array_ops": {"stack": "stack", "unstack": "unstack"},
    "ops.control_flow_ops": {name: name for name in ("Assert", "case", "cond", "while_loop")},
    "ops.variable_scope": {"variable": "Variable"},
    "util.nest": {"is_sequence": "nest.is_nested"},
}


def restore(tf: ModuleType) -> None:
    for path, names in _MOVED.items():
        module = importlib.import_module(f"tensorflow.python.{path}")
        for name, public in names.items():
            if not hasattr(module, name):
                setattr(module, name, functools.reduce(getattr, public.split("."), tf.compat.v1))


def find_batch_normalization(module: ModuleType) -> None:
    """`tensorflow.python.layers.normalization` forwards to a module that Keras does not have."""
    from tensorflow.python.util.lazy_loader import LazyLoader

    target = "keras.src.legacy_tf_layers.normalization"
    vars(module)["normalization"] = LazyLoader("normalization", vars(module), target)
