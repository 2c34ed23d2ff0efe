"""`--tf1`: gives code written for TensorFlow 1 its API and behaviour."""

import builtins
import sys
from types import ModuleType

import wrapt

from estrata.compat import contrib
from estrata.compat.tf1 import dropped, imports, keras_behavior, moved, namespace


def use_tf1() -> None:
    """Gives this program TensorFlow 1.15's API and behaviour from `import tensorflow`.

    `python -m estrata --tf1` calls this. Call it yourself in a notebook, before any tensor is made.
    It cannot be undone, and turns eager execution off for the whole process.

    Example:
        >>> estrata.use_tf1()
        >>> import tensorflow as tf
        >>> tf.placeholder(tf.float32, [None, 3])
    """
    if is_on():
        return
    wrapt.register_post_import_hook(_merge_classes, "tensorflow")
    for part in (contrib, dropped, keras_behavior, moved):
        part.install()
    builtins.__import__ = imports.Importer(builtins.__import__)
    # A hook, so that the program can still set environment variables before TensorFlow loads.
    wrapt.register_post_import_hook(_disable_v2_behavior, "tensorflow")
    if "tensorflow" in sys.modules:
        imports.rebind_earlier_imports()


def is_on() -> bool:
    return imports.Importer.is_installed


def api() -> ModuleType:
    """Turns `--tf1` on, and returns the module that `import tensorflow` then gives."""
    use_tf1()
    return namespace.api()


def _disable_v2_behavior(tf: ModuleType) -> None:
    logger = tf.get_logger()
    level = logger.level
    logger.setLevel("ERROR")  # The call below logs a deprecation warning.
    tf.compat.v1.disable_v2_behavior()
    logger.setLevel(level)


def _merge_classes(tf: ModuleType) -> None:
    """Makes `isinstance` work as in 1.15 for classes that have since been split in two."""
    from tensorflow.python.ops import resource_variable_ops, rnn_cell, rnn_cell_impl

    tf.compat.v1.Variable.register(resource_variable_ops.BaseResourceVariable)
    # Otherwise DropoutWrapper does not recognise an LSTMStateTuple, and drops out the cell state.
    public = tf.compat.v1.nn.rnn_cell
    cells = {
        name: getattr(public, name)
        for name in dir(public)
        if isinstance(vars(rnn_cell_impl).get(name), type)
    }
    cells["LayerRNNCell"] = public.BasicRNNCell.__base__
    vars(rnn_cell).update(cells)
    vars(rnn_cell_impl).update(cells)
