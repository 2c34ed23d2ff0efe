"""Makes `import tensorflow` return TensorFlow 1's API, but only in modules written for it.

`sys.modules` keeps the real TensorFlow. Only `__import__` knows which module is importing it.
"""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from estrata.compat.tf1 import namespace, private_keras, written_for

# Subpackages that are the same in both APIs.
_SHARED = ("compat", "compiler", "contrib", "core", "examples", "python", "tools", "tsl")


class Importer:
    is_installed = False

    def __init__(self, original: Callable[..., ModuleType]) -> None:
        self._original = original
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
            return self._original(name, globals, locals, fromlist, level)
        # In 1.15, the code of `tensorflow` was in a package named `tensorflow_core`.
        if package == "tensorflow_core" and written_for.is_tensorflow_1(globals):
            return self(name.replace("_core", "", 1), globals, locals, fromlist)
        if private_keras.has_view(name) and written_for.is_tensorflow_1(globals):
            api, view = namespace.api(), private_keras.view(name)
            return view if fromlist else api
        is_shared = path.partition(".")[0] in _SHARED or path.startswith("_")
        if (is_shared and fromlist) or not written_for.is_tensorflow_1(globals):
            return self._original(name, globals, locals, fromlist, level)
        module = self._original(name) if is_shared else _find_v1_module(path)
        return module if fromlist else namespace.api()


def _find_v1_module(path: str) -> ModuleType:
    module = namespace.api()
    try:
        for name in filter(None, path.split(".")):
            module = getattr(module, name)
    except AttributeError:
        return importlib.import_module(f"tensorflow.{path}")
    return module


def rebind_earlier_imports() -> None:
    """Replaces `tf` in modules that imported TensorFlow before `estrata.use_tf1()`."""
    real = sys.modules["tensorflow"]
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            names = [name for name, value in vars(module).items() if value is real]
            if names and written_for.is_tensorflow_1(vars(module)):
                vars(module).update(dict.fromkeys(names, namespace.api()))
