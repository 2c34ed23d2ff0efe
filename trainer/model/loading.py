"""Loads the user's own model_fn."""

import importlib
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from estrata import storage
from estrata.errors import JobError


def load_model_fn(reference: str) -> Callable[..., Any]:
    """Loads `file.py:function` or `package.module:function`."""
    source, _, name = reference.rpartition(":")
    if source.endswith(".py"):
        if not storage.is_remote(source):
            sys.path.insert(0, os.path.dirname(source))  # So that it can import files beside it.
        module = sys.modules["estrata_user_model"] = types.ModuleType("estrata_user_model")
        module.__file__, names = source, vars(module)
        exec(compile(storage.read_bytes(source), source, "exec"), names)
    else:
        names = vars(importlib.import_module(source))
    if not callable(names.get(name)):
        raise JobError(f"model.model_fn: {source} has no function {name!r}.")
    return names[name]
