"""Makes the modules of `tensorflow.contrib` from the table. A symbol loads at its first use."""

import difflib
import importlib
import importlib.abc
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from estrata.compat.contrib import table
from estrata.compat.contrib.namespace import Namespace, load_home

ROOT = "tensorflow.contrib"


class _Contents:
    """What the module at `path` offers: its own symbols, its modules, then its namespace's."""

    def __init__(self, path: str) -> None:
        self.path = path
        first, _, rest = path.partition(".")
        self.namespace = table.NAMESPACES[first] if path else table.TOP
        own = self.namespace.modules.get(rest, Namespace()) if rest else self.namespace
        self.home = own if isinstance(own, str) else None
        self.own = Namespace() if isinstance(own, str) else own
        below = [each.rpartition(".") for each in self.namespace.paths] if path else []
        self.children = {name for parent, _, name in below if parent == rest}
        self.children |= set() if path else set(table.NAMESPACES)

    def names(self) -> list[str]:
        if self.home:
            home = load_home(self.home)
            names = getattr(home, "__all__", dir(home))
        else:
            names = self.own.targets or self.namespace.targets
        return sorted(name for name in {*names, *self.children} - {"python"} if name[0] != "_")

    def load(self, name: str) -> Any:
        if name in self.own.targets:
            return self.own.targets[name].load()
        if name in self.children:
            return importlib.import_module(".".join(filter(None, (ROOT, self.path, name))))
        if self.home and hasattr(home := load_home(self.home), name):
            return getattr(home, name)
        if name in self.namespace.targets:
            return self.namespace.targets[name].load()
        raise AttributeError(self.absence(name))

    def absence(self, name: str) -> str:
        full_name = ".".join(filter(None, ("tf.contrib", self.path, name)))
        instead = self.own.replacements.get(name) or self.namespace.replacements.get(name)
        if instead:
            return f"estrata does not supply {full_name}. Use {instead}."
        message = f"estrata does not supply {full_name}."
        known = [*self.own.targets, *self.children, *self.namespace.targets]
        if close := difflib.get_close_matches(name, known, n=1, cutoff=0.75):
            message += f" The nearest name that it has is {close[0]}."
        if otherwise := self.own.otherwise or self.namespace.otherwise:
            message += f" Look in {otherwise}."
        return f"{message} estrata's docs/contrib.md lists every symbol."


class _Module(ModuleType):
    __slots__ = ("_contents",)
    _contents: _Contents

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return self._contents.names()
        if name.startswith("__"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        value = vars(self)[name] = self._contents.load(name)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the file `arg_scope` must not hide the function `arg_scope`.
        if not (isinstance(value, _Module) and name in self._contents.own.targets):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # A function that goes to Spark or Ray takes along the modules that it names.
        return importlib.import_module, (self.__name__,)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *self._contents.names(), *self._contents.children})


def _contents(module_name: str) -> _Contents:
    return _Contents(module_name.removeprefix(ROOT).removeprefix("."))


class Finder(importlib.abc.Loader):
    """Makes every module a package, so that `from module import absent` gets our message too."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith(f"{ROOT}."):
            parent, _, child = name.rpartition(".")
            if child not in (contents := _contents(parent)).children:
                # Python would swallow the error if it had a `name`.
                raise ModuleNotFoundError(contents.absence(child))
        elif name != ROOT:
            return None
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = _Module(spec.name)
        module._contents = _contents(spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        pass
