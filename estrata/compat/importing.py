"""Two finders for `sys.meta_path`: one aliases modules, and one runs code around an import."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class Aliases(importlib.abc.Loader):
    """Makes `import alias.child` return the module `target.child` itself, never a second copy."""

    def __init__(self, targets: Mapping[str, str]) -> None:
        self._targets = targets

    def _target(self, name: str) -> str | None:
        alias = name
        while alias and alias not in self._targets:
            alias = alias.rpartition(".")[0]
        return self._targets[alias] + name.removeprefix(alias) if alias else None

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        real_name = self._target(name)
        if real_name is None or (real := importlib.util.find_spec(real_name)) is None:
            return None
        return ModuleSpec(name, self, origin=real.origin, loader_state=real_name)

    def create_module(self, spec: ModuleSpec) -> None:
        # Import the target first, or its own imports might find the alias's empty placeholder.
        importlib.import_module(spec.loader_state)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = sys.modules[module.__spec__.loader_state]


class ImportWrapper(importlib.abc.Loader):
    """Runs every import of the named modules inside the context manager `around()`."""

    def __init__(
        self, names: Collection[str], around: Callable[[], AbstractContextManager]
    ) -> None:
        self._names, self._around = names, around

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._names else None
        if spec and spec.loader:
            spec.loader, spec.loader_state = self, spec.loader
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        with self._around():  # This is where a native library loads.
            return spec.loader_state.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec
        module.__loader__ = spec.loader = loader = spec.loader_state
        with self._around():
            loader.exec_module(module)
