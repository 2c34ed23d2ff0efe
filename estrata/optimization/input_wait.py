"""Measures the share of a step that waits for input, by tracing a few real steps."""

import time
from typing import Any

import tensorflow as tf

from estrata.optimization.threads import typical

_READS = ("IteratorGetNext", "QueueDequeue", "MultiDeviceIteratorGetNext")
_SAMPLES = 8
_MIN_STEPS_APART, _MAX_STEPS_APART = 10, 1000
_TRACING_SHARE = 0.005  # The share of the time that tracing may cost.
_MAX_SECS = 60  # After this, one sample is enough.


class InputWait:
    """Tracing slows a step's other ops, so a traced wait is compared with the untraced steps.

    Attributes:
        is_due: Whether the next step should be traced.
        is_measured: Whether there are enough samples.
    """

    def __init__(self, graph: tf.Graph) -> None:
        self.options = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.SOFTWARE_TRACE)
        self.is_due = self.is_measured = False
        self._reads = {op.name for op in graph.get_operations() if op.type.startswith(_READS)}
        self._seconds: list[float] = []
        self._steps_apart = _MIN_STEPS_APART
        self._samples: list[tuple[float | None, float]] = []
        self._deadline = time.monotonic() + _MAX_SECS

    def record(self, seconds: float) -> None:
        """Takes the duration of an untraced step."""
        self._seconds.append(seconds)
        self.is_due = len(self._seconds) >= self._steps_apart

    def record_trace(self, metadata: Any, seconds: float) -> None:
        started = time.perf_counter()
        nodes = (node for device in metadata.step_stats.dev_stats for node in device.node_stats)
        waits = [node.all_end_rel_micros / 1e6 for node in nodes if node.node_name in self._reads]
        step = typical(self._seconds)
        self._samples.append((max(waits, default=None), step))
        cost = seconds + time.perf_counter() - started - step
        affordable = int(cost / step / _TRACING_SHARE)
        self._steps_apart = min(max(affordable, _MIN_STEPS_APART), _MAX_STEPS_APART)
        self._seconds, self.is_due = [], False
        self.is_measured = len(self._samples) == _SAMPLES or time.monotonic() > self._deadline

    @property
    def share(self) -> float | None:
        """None if no traced step has read a batch."""
        samples = [(wait, step) for wait, step in self._samples if wait is not None]
        if not samples:
            return None
        return min(1.0, sum(wait for wait, _ in samples) / sum(step for _, step in samples))
