"""For a process that does nothing but run exports: only the part of TensorFlow that does so.

`import tensorflow` takes two seconds, three quarters of them for Keras, tf.data and the like. After
`begin`, that waits until some code asks for a public name, and the inner modules import alone.
"""

import importlib.util
import sys
import threading
from typing import Any

_NAME = "tensorflow"
_PUBLIC_DUNDERS = ("__all__", "__internal__", "__version__")
_lock, _has_begun = threading.RLock(), threading.Event()
_waiting: list[Any] = []


def begin() -> None:
    if _NAME in sys.modules or not (spec := importlib.util.find_spec(_NAME)):
        return
    module: Any = importlib.util.module_from_spec(spec)

    def attribute(name: str) -> Any:
        # Python's own tools look for such names in every module.
        if name in _PUBLIC_DUNDERS or not name.startswith("_"):
            complete()
        if name not in vars(module):
            raise AttributeError(f"module {_NAME!r} has no attribute {name!r}")
        return vars(module)[name]

    module.__getattr__ = attribute
    sys.modules[_NAME] = module
    _waiting.append(module)
    _has_begun.set()


def has_begun() -> bool:
    return _has_begun.is_set()


def complete() -> None:
    """Imports the rest, with any plug-in's ops and devices."""
    with _lock:
        if _waiting:
            module = _waiting.pop()
            module.__spec__.loader.exec_module(module)
