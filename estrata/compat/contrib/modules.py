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
    """Looks up names in the module at `path`: its symbols, its submodules, then its namespace."""

    def __init__(self, path: str) -> None:
        self.path = path
        first, _, rest = path.partition(".")
        self.namespace = table.NAMESPACES[first] if path else table.TOP
        entry = self.namespace.modules.get(rest, Namespace()) if rest else self.namespace
        self.home = entry if isinstance(entry, str) else None
        self.entry = Namespace() if isinstance(entry, str) else entry
        split_paths = [each.rpartition(".") for each in self.namespace.paths] if path else []
        self.children = {name for parent, _, name in split_paths if parent == rest}
        self.children |= set() if path else set(table.NAMESPACES)

    def names(self) -> list[str]:
        if self.home:
            home = load_home(self.home)
            names = getattr(home, "__all__", dir(home))
        else:
            names = self.entry.targets or self.namespace.targets
        return sorted(name for name in {*names, *self.children} - {"python"} if name[0] != "_")

    def load(self, name: str) -> Any:
        if name in self.entry.targets:
            return self.entry.targets[name].load()
        if name in self.children:
            return importlib.import_module(".".join(filter(None, (ROOT, self.path, name))))
        if self.home and hasattr(home := load_home(self.home), name):
            return getattr(home, name)
        if name in self.namespace.targets:
            return self.namespace.targets[name].load()
        raise AttributeError(self.missing_message(name))

    def missing_message(self, name: str) -> str:
        full_name = ".".join(filter(None, ("tf.contrib", self.path, name)))
        replacement = self.entry.replacements.get(name) or self.namespace.replacements.get(name)
        if replacement:
            return f"estrata does not supply {full_name}. Use {replacement}."
        message = f"estrata does not supply {full_name}."
        known = [*self.entry.targets, *self.children, *self.namespace.targets]
        if close := difflib.get_close_matches(name, known, n=1, cutoff=0.75):
            message += f" The nearest name that it has is {close[0]}."
        if otherwise := self.entry.otherwise or self.namespace.otherwise:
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
        if not (isinstance(value, _Module) and name in self._contents.entry.targets):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # Spark and Ray pickle a function together with the modules that it refers to.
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
                # Leave the error's `name` unset, or `from module import x` would swallow it.
                raise ModuleNotFoundError(contents.missing_message(child))
        elif name != ROOT:
            return None
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = _Module(spec.name)
        module._contents = _contents(spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        pass
