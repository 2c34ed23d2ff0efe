"""The threads that run a model trained by `estrata run`.

Its ops are too short to gain from several threads. So each call stays on one thread, and several
calls run at once.
"""

import concurrent.futures
import functools
import os
import threading
from typing import Any

from estrata.process.lazy import tf

_MAX_THREADS = 8
_only_predicts = threading.Event()


def claim_thread_pools() -> None:
    """Lets an export size TensorFlow's thread pools. Call it in a process that trains nothing."""
    _only_predicts.set()


def session_config() -> Any:
    # The first session sizes the intra-op pool for the whole process, which may also train.
    return tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=-1,
        intra_op_parallelism_threads=1 if _only_predicts.is_set() else 0,
    )


@functools.cache
def shared_pool() -> concurrent.futures.Executor:
    """Returns the pool that all models share, since more threads than cores would be slower."""
    return concurrent.futures.ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS))
