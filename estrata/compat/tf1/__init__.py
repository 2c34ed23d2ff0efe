"""`--tf1`: gives code written for TensorFlow 1 its API and behaviour."""

import builtins
import sys
from types import ModuleType

import wrapt

from estrata.compat import contrib
from estrata.compat.tf1 import classes, dropped, imports, keras_behavior, moved, namespace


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
    for part in (classes, contrib, dropped, keras_behavior, moved):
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
