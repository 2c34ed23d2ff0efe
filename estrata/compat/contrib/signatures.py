"""Many of contrib's functions are still in TensorFlow, with slightly different parameters."""

import functools
import inspect
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any


class Redeclared:
    """Wraps a function or method to give it contrib's signature. Unlike a closure, this pickles.

    `renamed` maps today's parameter names to contrib's. `without` lists parameters to remove, and
    `defaults` changes default values. Both use today's names.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        renamed: Mapping[str, str] | None = None,
        without: Collection[str] = (),
        **defaults: Any,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._parameters: dict[str, inspect.Parameter] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if name not in without:
                default = defaults.get(name, parameter.default)
                old_name = renamed.get(name, name) if renamed else name
                self._parameters[name] = parameter.replace(name=old_name, default=default)
        self.__signature__ = inspect.Signature(list(self._parameters.values()))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        return self._function(**dict(zip(self._parameters, bound.arguments.values(), strict=True)))

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else types.MethodType(self, instance)
