"""Which of TensorFlow's two APIs has a name, such as `train.AdamOptimizer`."""

import functools
from types import ModuleType


def _has(module: object, path: str) -> bool:
    for name in path.split("."):
        # The remaining parts are attributes of a class or an object.
        if not isinstance(module, ModuleType):
            return True
        if not hasattr(module, name):
            return False
        module = getattr(module, name)
    return True


@functools.cache
def only_version(path: str) -> int | None:
    """1 or 2 if only that version has the name. None if both or neither do."""
    import tensorflow as tf

    in_v1 = path.partition(".")[0] == "contrib" or _has(tf.compat.v1, path)
    in_v2 = _has(tf.compat.v2, path) and not path.startswith("contrib")
    return None if in_v1 == in_v2 else 1 if in_v1 else 2
