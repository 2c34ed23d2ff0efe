"""The classes that the entries in `table/` are written with."""

import dataclasses
import functools
import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple


class Symbol(NamedTuple):
    """A symbol's location. `home` is the module that has it now, as in `Namespace.symbols`."""

    home: str
    name: str

    def load(self) -> Any:
        try:
            return getattr(load_home(self.home), self.name)
        except AttributeError as error:  # Change its type, or `hasattr` would hide the error.
            raise ImportError(f"Could not load {self.name} from {self.home}: {error}") from error


def load_home(home: str) -> Any:
    first, *rest = home.split(".")
    if first == "tf":
        return functools.reduce(getattr, rest, importlib.import_module("tensorflow").compat.v1)
    return importlib.import_module(home, __package__)


@dataclasses.dataclass(frozen=True)
class Namespace:
    """One module of `tf.contrib`. Each list of names is a string, split at white space.

    Attributes:
        symbols: Maps a "home", the module where symbols are now, to their names. In a home, `tf.x`
            means `tf.compat.v1.x` and `.x` is in this package. `old=new` is a renamed symbol.
        absent: Names that are not supplied, with what to use instead.
        otherwise: What to use instead of any other name.
        files: Paths of the source files that programs import from, such as `python.ops.rnn`.
            Each offers this namespace's symbols, as does each package on the way to it.
        modules: Paths with symbols of their own: a `Namespace`, or a home to offer in full.
    """

    symbols: Mapping[str, str] = dataclasses.field(default_factory=dict)
    absent: Mapping[str, str] = dataclasses.field(default_factory=dict)
    otherwise: str = ""
    files: str = ""
    modules: Mapping[str, "Namespace | str"] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def targets(self) -> dict[str, Symbol]:
        return {
            entry.partition("=")[0]: Symbol(home, entry.rpartition("=")[2])
            for home, entries in self.symbols.items()
            for entry in entries.split()
        }

    @functools.cached_property
    def replacements(self) -> dict[str, str]:
        return {name: instead for names, instead in self.absent.items() for name in names.split()}

    @functools.cached_property
    def paths(self) -> set[str]:
        """Every module below this one."""
        listed = [path.split(".") for path in (*self.files.split(), *self.modules)]
        return {".".join(parts[: i + 1]) for parts in listed for i in range(len(parts))}


def modules_of(package: str, names: str, path: str = "") -> dict[str, str]:
    """Returns entries for `Namespace.modules` that offer each `package.name` as `path + name`."""
    return {path + name: f"{package}.{name}" for name in names.split()}
