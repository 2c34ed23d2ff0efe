"""Hides the log lines and warnings of TensorFlow, Beam and Google's clients."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator

_NATIVE_LEVEL = "TF_CPP_MIN_LOG_LEVEL"


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


@contextlib.contextmanager
def native_log_off() -> Iterator[None]:
    """Silences the C++ log of a TensorFlow imported in this context, unless the user set a level.

    TensorFlow reads the level once, from an environment variable that child processes inherit.
    """
    is_unset = _NATIVE_LEVEL not in os.environ
    os.environ.setdefault(_NATIVE_LEVEL, "3")
    try:
        yield
    finally:
        if is_unset:
            os.environ.pop(_NATIVE_LEVEL, None)


@contextlib.contextmanager
def quiet(native: bool = True) -> Iterator[None]:
    """Shows only the libraries' errors, and then leaves logging as it was.

    A root handler that the user has set is left alone. `native` adds `native_log_off`.
    """
    root, tensorflow = logging.getLogger(), logging.getLogger("tensorflow")
    with contextlib.ExitStack() as stack:
        if native:
            stack.enter_context(native_log_off())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", category=FutureWarning, module="google")
        warnings.filterwarnings("ignore", "IProgress not found")
        # Loky warns when it replaces its idle worker, although no work is lost.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs")
        if not root.handlers:  # Beam logs to the root, which would then keep a handler for good.
            root.addHandler(handler := logging.StreamHandler())
            handler.addFilter(_is_error)
            stack.callback(root.removeHandler, handler)
        if _is_error not in tensorflow.filters:
            tensorflow.addFilter(_is_error)
            stack.callback(tensorflow.removeFilter, _is_error)
        yield
