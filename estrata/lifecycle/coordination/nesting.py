"""Tells a script's own calls from those that hooks, exporters and estrata make inside them."""

import contextlib
import threading
from collections.abc import Iterator

_threads: list[int] = []
_trainings: list[int] = []
has_trained = False


def is_nested() -> bool:
    """While a model trains, every thread's calls are: an evaluation may have its own thread."""
    return bool(_trainings) or threading.get_ident() in _threads


@contextlib.contextmanager
def inside(trains: bool) -> Iterator[None]:
    global has_trained
    has_trained |= trains
    open_calls = _trainings if trains else _threads
    open_calls.append(threading.get_ident())
    try:
        yield
    finally:
        open_calls.remove(threading.get_ident())
