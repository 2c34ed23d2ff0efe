"""Chooses, by timing real steps, between TensorFlow's pool of threads and the calling thread.

Handing small ops from thread to thread costs more than running them, while large ones gain. Either
way a step runs the same kernels, split over the same intra-op threads, so its result is the same.
"""

import collections
import ctypes
import os
import platform
import re
import statistics
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

_WARM_UP = 4
_TRIAL_SECS, _MIN_TRIAL, _MAX_TRIAL = 0.01, 8, 50  # The time, and the steps, on each side.
_HOPELESS = 1.3  # A trial ends early if even its best step takes this many times as long.
_TRIALS_SHARE = 0.005  # The share of the time that lost trials may cost.
_MAX_INTERVAL = 4096
# Ops that may wait for another op of the same step, or run Python, which can tell its thread.
_NEEDS_POOL = re.compile("PyFunc|[sS]tage|Barrier|Collective|Nccl|Mutex|Accumulator|Send|Recv")
# The word of glibc's fenv_t, and its bits, that make the processor round denormal numbers to zero.
_FLUSH_BITS = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}


def _is_left_to_us(session: tf.compat.v1.Session) -> bool:
    config = session._config
    return not (
        session.sess_str  # A server has its own threads.
        or config.inter_op_parallelism_threads
        or config.session_inter_op_thread_pool
        or config.use_per_session_threads
        or config.operation_timeout_in_ms  # The calling thread is the one that watches the time.
        or os.environ.get("TF_NUM_INTEROP_THREADS")
        or tf.config.threading.get_inter_op_parallelism_threads()
    )


def _can_run_inline(graph: tf.Graph) -> bool:
    functions = [function.cached_definition for function in graph._functions.values()]
    types = {op.type for op in graph.get_operations()}
    types |= {node.op for function in functions for node in function.node_def}
    types -= {function.signature.name for function in functions}
    # Nothing is known of a custom op.
    return all(hasattr(tf.raw_ops, each) and not _NEEDS_POOL.search(each) for each in types)


def _flushing_denormals() -> Callable[..., Any]:
    """Returns a caller of functions under which arithmetic is that of TensorFlow's own threads."""
    libm = ctypes.PyDLL("libm.so.6")
    usual, flushing = (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(usual)
    libm.fegetenv(flushing)
    word, bits = _FLUSH_BITS[platform.machine()]
    flushing[word] |= bits
    set_environment = libm.fesetenv

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        set_environment(flushing)
        try:
            return function(*arguments)
        finally:
            set_environment(usual)

    return call


def typical(seconds: list[float]) -> float:
    """A mean without the slowest steps, in which TensorFlow may have optimised a new graph."""
    return statistics.fmean(sorted(seconds)[: -1 - len(seconds) // 10])


class ThreadChoice:
    """Tries the other way for a few steps, at growing intervals, and keeps the faster one.

    The first steps use the pool, because an input's background threads keep what they start with.

    Attributes:
        inline: Whether the next step should run on the calling thread.
        prefers_inline: The same, leaving trials aside.
        call_inline: Calls the function that runs such a step.
    """

    def __init__(self, session: tf.compat.v1.Session) -> None:
        self.inline = self.prefers_inline = False
        self._graph = session.graph
        is_known_platform = sys.platform == "linux" and platform.machine() in _FLUSH_BITS
        self._may_try = is_known_platform and _is_left_to_us(session)
        self._seconds: list[float] = []
        self._trial_steps, self._steps_left = _MIN_TRIAL, _WARM_UP + _MIN_TRIAL
        self._interval = 0
        self._to_beat = 0.0
        self._ratios = collections.deque[float](maxlen=5)  # Inline's time over the pool's.

    def record(self, seconds: float) -> None:
        """Takes the duration of a step."""
        self._steps_left -= 1
        if self._steps_left >= self._trial_steps or not self._may_try:
            return
        self._seconds.append(seconds)
        if self.inline == self.prefers_inline:
            if not self._steps_left:
                self._start_trial()
        elif not self._steps_left or (
            len(self._seconds) == 3 and min(self._seconds) > _HOPELESS * self._to_beat
        ):
            self._end_trial()

    def _start_trial(self) -> None:
        if not self._interval:
            self._may_try = _can_run_inline(self._graph)
            if not self._may_try:
                return
            self.call_inline = _flushing_denormals()
        self._to_beat, self._seconds = typical(self._seconds), []
        self._trial_steps = min(max(int(_TRIAL_SECS / self._to_beat), _MIN_TRIAL), _MAX_TRIAL)
        self.inline, self._steps_left = not self.inline, self._trial_steps

    def _end_trial(self) -> None:
        ratio = typical(self._seconds) / self._to_beat
        steps_lost, self._seconds = (ratio - 1) * len(self._seconds), []
        self._ratios.append(ratio if self.inline else 1 / ratio)
        self.inline = self.prefers_inline = statistics.median(self._ratios) < 1
        self._interval = min(2 * max(self._interval, self._trial_steps), _MAX_INTERVAL)
        # An early verdict may be noise, so it holds for a short while however dear the trial was.
        affordable = min(int(steps_lost / _TRIALS_SHARE), 8 * self._interval)
        self._steps_left = max(self._interval, affordable)
