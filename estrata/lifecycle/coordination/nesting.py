"""Distinguishes a script's own Estimator calls from those made inside one, as by a hook."""

import contextlib
import threading
from collections.abc import Iterator

from estrata.lifecycle.coordination import reports

_evaluating_threads: list[int] = []
_training_threads: list[int] = []
has_trained = False


def is_nested() -> bool:
    """Whether this thread is evaluating, or any is training, since training uses other threads."""
    return bool(_training_threads) or threading.get_ident() in _evaluating_threads


@contextlib.contextmanager
def inside(trains: bool) -> Iterator[None]:
    """Wraps a script's own call, and reports its failure to the launcher."""
    global has_trained
    has_trained |= trains
    open_calls = _training_threads if trains else _evaluating_threads
    open_calls.append(threading.get_ident())
    try:
        yield
    except Exception as error:
        reports.report_failure(error)
        raise
    finally:
        open_calls.remove(threading.get_ident())
