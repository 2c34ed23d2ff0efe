"""Many of contrib's functions are still in TensorFlow, with slightly different parameters."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any


def redeclare(
    function: Callable[..., Any],
    renamed: Mapping[str, str] | None = None,
    without: Collection[str] = (),
    **defaults: Any,
) -> Any:
    """`function` with contrib's signature. `renamed` maps today's names to contrib's."""
    parameters = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in without:
            default = defaults.get(name, parameter.default)
            old_name = renamed.get(name, name) if renamed else name
            parameters[name] = parameter.replace(name=old_name, default=default)
    signature = inspect.Signature(list(parameters.values()))

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return function(**dict(zip(parameters, bound.arguments.values(), strict=True)))

    vars(call)["__signature__"] = signature
    return call
