"""Wraps a library's function, without importing the library."""

import functools
import types
from collections.abc import Callable
from typing import Any

import wrapt


def wrap_on_import(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Once `module` is imported, a call of its `name` becomes `wrapper(original, *arguments)`."""

    def patch(loaded: types.ModuleType) -> None:
        owner, attribute, original = wrapt.resolve_path(loaded, name)

        @functools.wraps(original)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        setattr(owner, attribute, wrapped)

    wrapt.register_post_import_hook(patch, module)
