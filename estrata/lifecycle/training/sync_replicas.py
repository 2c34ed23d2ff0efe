"""Lets a job with a `SyncReplicasOptimizer` end without hanging.

Each step waits for a token, which is issued once every trainer has sent a gradient. So the last
trainer to learn of the end would wait for ever, as would the chief's thread that applies gradients.
"""

import contextlib
import threading
from collections.abc import Callable

import tensorflow as tf

from estrata.lifecycle.training.graphs import Session

_POLL_SECS = 0.05


def token_queues() -> list[tf.Operation]:
    operations = tf.compat.v1.get_default_graph().get_operations()
    queues = [op for op in operations if op.type == "FIFOQueueV2"]
    return [op for op in queues if op.get_attr("shared_name") == b"sync_token_q"]


class SpareTokens(tf.estimator.SessionRunHook):
    """Supplies tokens once some trainer has stopped, so that the others do not wait for it."""

    def __init__(self, attempt: str, is_missing_trainers: Callable[[], bool]) -> None:
        self._is_missing_trainers = is_missing_trainers
        self._may_close = threading.Event()
        step = tf.compat.v1.train.get_global_step()
        queues = token_queues()
        self._refills = []
        for op in queues:
            with tf.device(op.device):
                size = tf.raw_ops.QueueSizeV2(handle=op.outputs[0])
                token = tf.raw_ops.QueueEnqueueV2(handle=op.outputs[0], components=[step.value()])
            self._refills.append((size, token))
        # Use new names: the last attempt left a closed queue and half-full accumulators on the ps.
        operations = tf.compat.v1.get_default_graph().get_operations()
        for op in [*queues, *(op for op in operations if "ConditionalAccumulator" in op.type)]:
            name = op.get_attr("shared_name") + attempt.encode()
            op._set_attr("shared_name", tf.compat.v1.AttrValue(s=name))

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        threading.Thread(target=self._supply_tokens, args=(session, coord), daemon=True).start()

    def before_run(self, run_context: object) -> None:
        self._may_close.set()

    def end(self, session: Session) -> None:
        self._may_close.set()

    def _supply_tokens(self, session: Session, coord: tf.train.Coordinator) -> None:
        while not coord.wait_for_stop(_POLL_SECS):
            with contextlib.suppress(tf.errors.OpError):  # The step itself reports a lost ps.
                for size, token in self._refills if self._is_missing_trainers() else []:
                    if not session.run(size):
                        session.run(token)
        # A session with no step to take is told to stop before its hooks have ended.
        self._may_close.wait()
        session.close()  # Otherwise TensorFlow waits two minutes for the chief's thread.
