"""Hides the oneDNN notices that TensorFlow prints before it reads `TF_CPP_MIN_LOG_LEVEL`."""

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
def filter_notices() -> Iterator[None]:
    """Captures standard error within the block, and then prints all of it but the notices."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "0") == "0" or sys.__stderr__ is None:
        yield
        return
    with tempfile.TemporaryFile() as captured, open(os.dup(2), "wb") as stderr:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            captured.seek(0)
            stderr.writelines(line for line in captured if not _NOTICE.match(line))
