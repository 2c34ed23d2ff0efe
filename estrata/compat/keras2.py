"""Makes `keras` and `tf.keras` Keras 2, as in TensorFlow 2.15. Estimator cannot use Keras 3.

Setting `TF_USE_LEGACY_KERAS` instead would not affect `import keras`, and would leak to child
processes.
"""

import importlib.util
import os
import sys
from types import FunctionType, ModuleType
from typing import Any

from estrata.compat.importing import Aliases
from estrata.errors import EstrataError

# These attributes of `tf` load lazily, and become Keras 3 modules once they are used.
_LAZY = ("keras", "initializers", "losses", "metrics", "optimizers")
_keras3_users: list[str] = []


def install() -> None:
    """Aliases `keras` to `tf_keras`, unless the program already uses Keras 3: they do not mix."""
    keras2 = importlib.util.find_spec("tf_keras")
    if keras2 is None or keras2.origin is None:
        return
    if sys.modules.get("keras") not in (None, sys.modules.get("tf_keras")):
        # Keras 3 is loaded, though perhaps only because `import tensorflow` does that.
        _keras3_users.extend(_users_of_keras3())
        if _keras3_users:
            return
        _unload_keras3(os.path.dirname(keras2.origin))
    sys.meta_path.insert(0, Aliases({"keras": "tf_keras"}))


def check() -> None:
    if _keras3_users:
        raise EstrataError(
            f"Keras 3 is already in use in this process, as {_keras3_users[0]}, and Estimator "
            "needs Keras 2. Put `import estrata` above your other imports, or run the program with "
            "`python -m estrata`. In a notebook, restart the kernel first."
        )
    if importlib.util.find_spec("tf_keras") is None:
        raise EstrataError(
            "On this TensorFlow, Estimator needs Keras 2. Install the tf-keras of the same version."
        )


def _is_within(name: object, *packages: str) -> bool:
    return isinstance(name, str) and name.partition(".")[0] in packages


def _globals(module: object) -> dict[str, Any]:
    """Returns a module's dictionary without `vars`, which would make a lazy module load."""
    return object.__getattribute__(module, "__dict__")


def _is_from_keras3(value: object) -> bool:
    value_type = type(value)
    if issubclass(value_type, ModuleType):
        file = _globals(value).get("__file__") or ""
        return file.startswith(sys.modules["keras"].__path__[0] + os.sep)
    if issubclass(value_type, FunctionType):
        return _is_within(value.__module__, "keras")
    classes = value.__mro__ if issubclass(value_type, type) else value_type.__mro__  # type: ignore[attr-defined]
    return any(_is_within(vars(each).get("__module__"), "keras") for each in classes)


def _users_of_keras3() -> list[str]:
    """Lists the global variables that hold a Keras 3 object, as `module.name`."""
    users = [
        f"{name}.{attribute}"
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType) and not _is_within(name, "keras", "tensorflow")
        for attribute, value in list(_globals(module).items())
        if _is_from_keras3(value)
    ]
    for name, module in list(sys.modules.items()):
        if _is_within(name, "tensorflow"):
            users += [f"tf.{each}" for each in _LAZY if _is_from_keras3(vars(module).get(each))]
    return users


def _unload_keras3(keras2_folder: str) -> None:
    keras3_folder = sys.modules["keras"].__path__[0] + os.sep
    for name, module in list(sys.modules.items()):
        if _is_within(name, "keras"):
            del sys.modules[name]
        elif _is_within(name, "tensorflow") and isinstance(vars(module).get("__path__"), list):
            # TensorFlow lists Keras's folders as its own, for `import tensorflow.keras`.
            vars(module)["__path__"][:] = [
                folder.replace(keras3_folder, keras2_folder + os.sep)
                for folder in filter(None, vars(module)["__path__"])
            ]
