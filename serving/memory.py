"""Limits the total memory that a server's requests take.

A request's size says little of its cost: two bytes can stand for an object, and a shape for a
billion values. So each step of an answer calls `reserve` with its estimate before it allocates.
"""

import contextlib
import contextvars
import ctypes
import gc
import threading
from collections.abc import Iterable, Iterator

import numpy as np

from estrata.process.memory import release_to_system
from serving.errors import RequestError

# A request under this size is never refused because of the others.
_SMALL_REQUEST_BYTES = 1 << 20
# After a request that took more than this, freed memory is returned to the system.
_TRIM_ABOVE_BYTES = 64 << 20
# Lower, since a failed request's values stay in its traceback until a garbage collection.
_TRIM_ABOVE_BYTES_IF_FAILED = 4 << 20
_LIBC = ctypes.CDLL(None)
_M_ARENA_MAX = -8


class Budget:
    def __init__(self, size: int) -> None:
        self.size, self.spent = size, 0
        self.lock = threading.Lock()


class Account:
    """One request's reservations, which count for as long as anything holds the account."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._used = self._holders = 0
        self._trim_above = _TRIM_ABOVE_BYTES

    def hold(self) -> None:
        with self._budget.lock:
            if not self._holders:
                self._budget.spent += self._used
            self._holders += 1

    def release(self) -> None:
        with self._budget.lock:
            self._holders -= 1
            if self._holders:
                return
            self._budget.spent -= self._used
        if self._used > self._trim_above:
            release_to_system()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Within the block, `reserve` in this thread or task goes to this account."""
        self.hold()
        token = _account.set(self)
        try:
            yield
        except Exception as error:
            self._trim_above = _TRIM_ABOVE_BYTES_IF_FAILED
            if isinstance(error, MemoryError):
                raise RequestError("The server is out of memory.", "RESOURCE_EXHAUSTED") from None
            raise
        finally:
            _account.reset(token)
            self.release()

    def reserve(self, size: int) -> None:
        budget = self._budget
        with budget.lock:
            if self._used + size > budget.size:
                raise RequestError(
                    f"The request would take over {budget.size >> 20:,} MB of memory. Send it in "
                    "parts, or raise the server's --max_request_bytes.",
                    "RESOURCE_EXHAUSTED",
                )
            if budget.spent + size > budget.size and self._used + size > _SMALL_REQUEST_BYTES:
                raise RequestError(
                    "Other requests are using the server's memory. Try again.", "UNAVAILABLE"
                )
            self._used += size
            budget.spent += size


_account: contextvars.ContextVar[Account | None] = contextvars.ContextVar("account", default=None)


def reserve(size: int) -> None:
    """Reserves bytes for the current request, if any. Raises RequestError if they do not fit."""
    if account := _account.get():
        account.reserve(size)


def reserve_arrays(arrays: Iterable[np.ndarray], each_value: int, each_text_byte: int) -> None:
    size = 0
    for array in arrays:
        size += each_value * array.size
        if array.dtype.hasobject:
            size += each_text_byte * sum(map(len, array.flat))
    reserve(size)


def prepare_process() -> None:
    """Tunes a server's memory use. Call it before loading a model or starting a thread."""
    gc.freeze()  # Collections then skip TensorFlow's modules, and take milliseconds.
    gc.set_threshold(*gc.get_threshold()[:2], 10)  # Restores the default for full collections.
    # By default each thread reserves 8 MB of stack and a 64 MB heap, which `ulimit -v` counts.
    threading.stack_size(2 << 20)
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_ARENA_MAX, 4)
