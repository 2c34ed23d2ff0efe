"""Two of TensorFlow's native libraries announce oneDNN before they read `TF_CPP_MIN_LOG_LEVEL`."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator

MODULES = (
    "tensorflow.python.platform._pywrap_cpu_feature_guard",
    "tensorflow.python.profiler.internal._pywrap_profiler_plugin",
)
_NOTICE = re.compile(rb"I\d{4} |WARNING: All log messages before absl::InitializeLog")


@contextlib.contextmanager
def at_the_asked_level() -> Iterator[None]:
    """Holds standard error back, and then passes on all but the notices."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "0") == "0" or sys.__stderr__ is None:
        yield
        return
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if not _NOTICE.match(line))
