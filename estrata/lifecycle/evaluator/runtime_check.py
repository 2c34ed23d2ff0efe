"""Stops an input that reads a sample only at run time: in a generator, or fed by a hook."""

import contextlib
import functools
import inspect
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import tensorflow as tf

from estrata.errors import ModelError
from estrata.sampling import sample_files

_FindFolder = Callable[[Any], str | None]
# For each graph, the check of each placeholder that has not been fed yet.
_unchecked = weakref.WeakKeyDictionary[tf.Graph, dict[str, _FindFolder]]()
_refusers: list[Callable[[str], None]] = []


def watch_feeds(names: Collection[str], find_folder: _FindFolder) -> None:
    """Checks the first value fed to each placeholder. `find_folder` gives its sample, if any."""
    if names:
        _wrap_session()
        _unchecked[tf.compat.v1.get_default_graph()] = dict.fromkeys(names, find_folder)


@functools.cache
def _wrap_session() -> None:
    original_run = tf.compat.v1.Session.run

    @functools.wraps(original_run)
    def run(self: Any, fetches: Any, feed_dict: Any = None, *others: Any, **named: Any) -> Any:
        if feed_dict and _refusers and (unchecked := _unchecked.get(self.graph)):
            for tensor, value in feed_dict.items():
                find_folder = unchecked.pop(getattr(tensor, "name", tensor), None)
                if find_folder and (folder := find_folder(value)):
                    _refusers[-1](folder)
        return original_run(self, fetches, feed_dict, *others, **named)

    tf.compat.v1.Session.run = run


def _is_in_py_func() -> bool:
    stack = traceback.walk_stack(inspect.currentframe())
    return any(f.f_globals.get("__name__") == "tensorflow.python.ops.script_ops" for f, _ in stack)


@contextlib.contextmanager
def rejecting_samples(refusal: Callable[[str], ModelError | None]) -> Iterator[None]:
    """Raises `refusal(folder)`, unless that is None, if an input reads a sample in this block.

    Hooks and exporters run on the calling thread, and may open a sample's files freely.
    """
    calling_thread, errors = threading.get_ident(), []

    def refuse(folder: str) -> None:
        if error := refusal(folder):
            errors.append(error)
            raise error

    def on_open(path: str) -> None:
        if threading.get_ident() != calling_thread or _is_in_py_func():
            refuse(os.path.dirname(path))

    _refusers.append(refuse)
    try:
        with sample_files.listening(on_open):
            yield
    except Exception:
        if not errors:
            raise
    finally:
        _refusers.remove(refuse)
    if errors:  # TensorFlow may have wrapped the error, or the input may have swallowed it.
        raise errors[0]
