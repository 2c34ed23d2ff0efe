"""Frees what a long-running process no longer uses."""

import ctypes
import gc
import itertools
import math

import psutil

_LIBC = ctypes.CDLL(None)
_TOLERATED_GROWTH = 1.05
_CALLS_OF_A_SHORT_JOB = 4  # It trains, evaluates and exports once, and has nothing to free.
_calls = itertools.count(1)
_least_resident_bytes = math.inf  # Since memory was last released.


def release_to_system() -> None:
    """Returns freed memory to the system, which neither Python nor glibc does soon enough."""
    gc.collect()
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def release_if_grown() -> None:
    """Frees earlier graphs. Call it before building another.

    A graph and its ops refer to each other, so only a full collection frees them. Python times
    those by its number of objects, and does not see the constants that TensorFlow holds for a
    graph. One takes about 0.2 s, which is too long to spend on every evaluation.
    """
    global _least_resident_bytes
    has_grown = _resident_bytes() > _TOLERATED_GROWTH * _least_resident_bytes
    if next(_calls) > _CALLS_OF_A_SHORT_JOB and has_grown:
        release_to_system()
        _least_resident_bytes = math.inf
    _least_resident_bytes = min(_least_resident_bytes, _resident_bytes())
