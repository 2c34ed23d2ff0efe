"""`tensorflow.python` and `tensorflow.python.keras`, as TensorFlow 1 code sees them.

In 1.15, `tensorflow.python.keras` was `tf.keras`. Today it is a stale partial copy, whose layers do
not work in a `tf.keras` model. So old code gets views, which are proxies for the real Keras.
"""

import functools
import importlib
import importlib.util
import pkgutil
import sys
from types import ModuleType
from typing import Any

_PYTHON = "tensorflow.python"
_KERAS = f"{_PYTHON}.keras"
_V1, _V2 = "tensorflow:compat.v1.keras", "tensorflow:compat.v2.keras"
_SOURCE = "keras.src"
_OLD_LAYER_MODULES = (
    *("advanced_activations", "convolutional_recurrent", "cudnn_recurrent", "dense_attention"),
    *("embeddings", "local", "merge", "recurrent", "wrappers"),
)
_OPTIMIZER_MODULES = (
    *("adadelta", "adagrad", "adam", "adamax", "ftrl", "gradient_descent", "nadam"),
    *("optimizer_v2", "rmsprop"),
)
# Where to look first for the contents of modules that have been renamed or split.
LOCATIONS = {
    "engine": (f"{_V1}.layers", f"{_V1}.utils"),
    "engine.network": (),
    "layers.convolutional": (f"{_V1}.layers", f"{_SOURCE}.layers.convolutional.base_conv"),
    "layers.normalization_v2": (f"{_V2}.layers",),
    "layers.recurrent_v2": (f"{_V2}.layers",),
    **{f"layers.{name}": (f"{_V1}.layers",) for name in _OLD_LAYER_MODULES},
    "optimizer_v2": (f"{_SOURCE}.optimizers.legacy",),
    "optimizer_v2.learning_rate_schedule": (f"{_V1}.optimizers.schedules",),
    **{
        f"optimizer_v2.{name}": (f"{_SOURCE}.optimizers.legacy.{name}",)
        for name in _OPTIMIZER_MODULES
    },
    "optimizers": (f"{_SOURCE}.optimizers.optimizer_v1",),
}
_RENAMED = {"Network": f"{_SOURCE}.engine.functional:Functional"}


def has_view(name: str) -> bool:
    return name in (_PYTHON, _KERAS) or name.startswith(f"{_KERAS}.")


@functools.cache
def view(name: str) -> ModuleType:
    if name == _PYTHON:
        return _Python(name)
    if not _is_keras_module(name):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return _Keras(name)


def _path(name: str) -> str:
    return name.removeprefix(_KERAS).removeprefix(".")


def _is_keras_module(name: str) -> bool:
    path = _path(name)
    return not path or path in LOCATIONS or _find(f"{_SOURCE}.{path}") is not None


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name if ":" in name else f"{name}:")
    except (AttributeError, ImportError):
        return None


class _Python(ModuleType):
    """A view of `tensorflow.python`, which in 1.15 also held the whole public API."""

    def __getattr__(self, name: str) -> Any:
        import tensorflow as tf

        real = sys.modules[_PYTHON]
        if name == "keras":
            return view(_KERAS)
        if name.startswith("__"):
            return getattr(real, name)
        if importlib.util.find_spec(f"{_PYTHON}.{name}"):
            return importlib.import_module(f"{_PYTHON}.{name}")
        return getattr(real if hasattr(real, name) else tf.compat.v1, name)


class _Keras(ModuleType):
    def _locations(self) -> list[Any]:
        path = _path(self.__name__)
        # Public names come before `keras.src`'s, since some classes have a separate 1.x version.
        public = [path, path.partition(".")[0]]
        names = [*(f"{_V1}.{each}" for each in public), f"{_SOURCE}.{path}"] if path else [_V1]
        return [
            location for name in (*LOCATIONS.get(path, ()), *names) if (location := _find(name))
        ]

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        matches = [
            getattr(location, name) for location in self._locations() if hasattr(location, name)
        ]
        if matches and not isinstance(matches[0], ModuleType):
            return matches[0]
        if _is_keras_module(child := f"{self.__name__}.{name}"):
            return view(child)
        if matches:
            return matches[0]
        if name in _RENAMED:
            return pkgutil.resolve_name(_RENAMED[name])
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        """Leaves out modules, so that `import *` does not rebind the importer's `tf`."""
        return sorted(
            {
                name
                for location in self._locations()
                for name in dir(location)
                if not isinstance(getattr(location, name, None), ModuleType)
            }
        )
