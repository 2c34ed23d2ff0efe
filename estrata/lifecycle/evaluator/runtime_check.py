"""Stops an input that reads a sample only at run time: in a generator, or fed by a hook."""

import contextlib
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from estrata.errors import ModelError
from estrata.sampling import sample_files


class _Placeholders(NamedTuple):
    unchecked: set[str]
    find_folder: Callable[[Any], str | None]


_placeholders = weakref.WeakKeyDictionary[tf.Graph, _Placeholders]()
_refusers: list[Callable[[str], None]] = []


def watch_feeds(names: Collection[str], find_folder: Callable[[Any], str | None]) -> None:
    """Checks the first value fed to each placeholder. `find_folder` gives its sample, if any."""
    if names:
        _wrap_session()
        _placeholders[tf.compat.v1.get_default_graph()] = _Placeholders(set(names), find_folder)


@functools.cache
def _wrap_session() -> None:
    stock = tf.compat.v1.Session.run

    @functools.wraps(stock)
    def run(self: Any, fetches: Any, feed_dict: Any = None, *others: Any, **named: Any) -> Any:
        if feed_dict and _refusers and (watched := _placeholders.get(self.graph)):
            for tensor, value in feed_dict.items():
                if (name := getattr(tensor, "name", tensor)) in watched.unchecked:
                    watched.unchecked.remove(name)
                    if folder := watched.find_folder(value):
                        _refusers[-1](folder)
        return stock(self, fetches, feed_dict, *others, **named)

    tf.compat.v1.Session.run = run


def _is_in_py_func() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "tensorflow.python.ops.script_ops":
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def refusing_samples(refusal: Callable[[str], ModelError | None]) -> Iterator[None]:
    """Raises `refusal(folder)`, unless that is None, if an input reads a sample in this block.

    Hooks and exporters run on the calling thread, and may open a sample's files freely.
    """
    own_thread, errors = threading.get_ident(), []

    def refuse(folder: str) -> None:
        if error := refusal(folder):
            errors.append(error)
            raise error

    def on_open(path: str) -> None:
        if threading.get_ident() != own_thread or _is_in_py_func():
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
    if errors:  # TensorFlow has wrapped it in an error of its own, or the input has swallowed it.
        raise errors[0]
