"""Set-up for a process that is estrata's own. A library call never does this to its caller."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import platform
import sys

from estrata.process.environment import variables

_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
_OBJECTS_PER_YOUNG_COLLECTION = 50_000
_YOUNG_COLLECTIONS_PER_FULL_ONE = 20
_SWITCH_SECONDS = 0.0002
_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3  # From glibc's malloc.h.


def collect_garbage_less() -> None:
    """Saves a third of TensorFlow's start and exit, which Python spends rescanning its modules."""
    gc.set_threshold(
        _OBJECTS_PER_YOUNG_COLLECTION, gc.get_threshold()[1], _YOUNG_COLLECTIONS_PER_FULL_ONE
    )
    atexit.register(gc.freeze)


def suit_array_work() -> None:
    """For threads that make many short calls to NumPy and Arrow."""
    # After each call a thread waits for the interpreter lock, by default for up to 5 ms.
    sys.setswitchinterval(_SWITCH_SECONDS)
    # Freed arrays stay with the process, which otherwise pays for fresh pages for each new one.
    with contextlib.suppress(AttributeError):  # Not glibc.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)


def import_tensorflow_with_onednn() -> None:
    """TensorFlow chooses it only on some Intel processors, but it gains a tenth on AMD's too."""
    is_open = platform.machine() == "x86_64" and _ONEDNN not in os.environ
    with variables({_ONEDNN: "1"} if is_open else {}):
        importlib.import_module("tensorflow")
