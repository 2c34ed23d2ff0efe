"""The module that TensorFlow 1 code gets as `tensorflow`."""

import functools
import importlib
import pkgutil
import sys
from types import ModuleType
from typing import Any

from estrata.compat.tf1 import private_keras

VERSION = "1.15.5"


class _TensorFlow1(ModuleType):
    """A proxy for `tf.compat.v1`, which itself must stay unchanged for TensorFlow 2 libraries."""

    def __getattr__(self, name: str) -> Any:
        if name == "contrib":
            return importlib.import_module("tensorflow.contrib")
        try:
            return getattr(vars(self)["compat"].v1, name)
        except AttributeError:
            if module := sys.modules.get(f"tensorflow.{name}"):  # Such as `tensorflow.core`.
                return module
        raise AttributeError(
            f"module 'tensorflow' has no attribute {name!r} in TensorFlow 1's API, which --tf1 "
            "gives. TensorFlow 2's names are under tf.compat.v2."
        )

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *dir(self.compat.v1), "contrib"})

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes `tf` picklable. Unpickling it turns `--tf1` on in the receiving process."""
        return _unpickle, ()


def _unpickle() -> ModuleType:
    return pkgutil.resolve_name("estrata.compat.tf1:api")()


@functools.cache
def api() -> ModuleType:
    import tensorflow as tf

    # Programs check the version to choose between old and new names.
    version = ModuleType("tensorflow.version")
    vars(version).update(vars(tf.compat.v1.version), VERSION=VERSION)
    module = _TensorFlow1("tensorflow", tf.__doc__)
    vars(module).update(
        __all__=[name for name in dir(tf.compat.v1) if not name.startswith("_")],
        __file__=tf.__file__,
        __path__=tf.__path__,
        __spec__=tf.__spec__,
        __version__=VERSION,
        VERSION=VERSION,
        compat=tf.compat,
        python=private_keras.view("tensorflow.python"),
        pywrap_tensorflow=sys.modules["tensorflow.python.pywrap_tensorflow"],
        version=version,
    )
    return module
