"""Notices a loop of `train(steps=N)` in which every call begins with the same rows."""

import hashlib
from typing import Any

import numpy as np
import tensorflow as tf

from estrata import storage
from estrata.coordination import reports
from estrata.training import graphs

_READS = ("IteratorGetNext", "QueueDequeue", "OptionalGetValue")
_last_digests: dict[str, str] = {}


def digest(arrays: list[Any]) -> str:
    found = hashlib.sha256()
    for array in map(np.asarray, arrays):
        found.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return found.hexdigest()


class FirstBatch(tf.estimator.SessionRunHook):
    """Fetches what the first step reads anyway. It adds no operation, which would change seeds."""

    _digest: str | None = None

    def before_run(self, run_context: Any) -> tf.estimator.SessionRunArgs | None:
        if self._digest is not None:
            return None
        step = graphs.upstream(map(graphs.as_op, graphs.tensors_in(run_context.original_args[0])))
        reads = [op for op in step if op.type.startswith(_READS) and op.graph.is_fetchable(op)]
        tensors = [x for op in sorted(reads, key=lambda op: op.name) for x in op.outputs]
        return tf.estimator.SessionRunArgs([x for x in tensors if x.dtype.is_numpy_compatible])

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._digest is None:
            self._digest = digest(run_values.results) if run_values.results else ""

    def warn_if_reread(self, model_dir: str) -> None:
        """For a call that stopped before its input did."""
        folder = storage.absolute(model_dir)
        if self._digest and _last_digests.get(folder) == self._digest:
            reports.tell(
                "Each call of train() starts its input again, so this loop rereads the same first "
                "rows, and never trains on any that one call does not reach. Shuffle the whole "
                "input with no seed, or call train_and_evaluate, which reads on."
            )
        _last_digests[folder] = self._digest or ""
