"""Answers an `import tensorflow` statement according to the module that it stands in.

`sys.modules` keeps the real TensorFlow, so `__import__` is the one place that knows who is asking.
"""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from estrata.compat.tf1 import namespace, private_keras, written_for

# These are the same for both APIs.
_SHARED = ("compat", "compiler", "contrib", "core", "examples", "python", "tools", "tsl")


class Importer:
    is_installed = False

    def __init__(self, plain: Callable[..., ModuleType]) -> None:
        self._plain = plain
        Importer.is_installed = True

    def __call__(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        package, _, path = name.partition(".")
        if package not in ("tensorflow", "tensorflow_core") or level or not globals:
            return self._plain(name, globals, locals, fromlist, level)
        if package == "tensorflow_core" and written_for.is_tensorflow_1(globals):  # 1.15's home.
            return self(name.replace("_core", "", 1), globals, locals, fromlist)
        if private_keras.has_view(name) and written_for.is_tensorflow_1(globals):
            api, view = namespace.api(), private_keras.view(name)
            return view if fromlist else api
        is_shared = path.partition(".")[0] in _SHARED or path.startswith("_")
        if (is_shared and fromlist) or not written_for.is_tensorflow_1(globals):
            return self._plain(name, globals, locals, fromlist, level)
        module = self._plain(name) if is_shared else _in_v1(path)
        return module if fromlist else namespace.api()


def _in_v1(path: str) -> ModuleType:
    module = namespace.api()
    try:
        for name in filter(None, path.split(".")):
            module = getattr(module, name)
    except AttributeError:
        return importlib.import_module(f"tensorflow.{path}")
    return module


def rebind_earlier_imports() -> None:
    """For a program that imported TensorFlow above its `estrata.use_tf1()`."""
    real = sys.modules["tensorflow"]
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            names = [name for name, value in vars(module).items() if value is real]
            if names and written_for.is_tensorflow_1(vars(module)):
                vars(module).update(dict.fromkeys(names, namespace.api()))
