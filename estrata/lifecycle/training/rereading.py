"""Warns of a loop of `train(steps=N)` that never gets past the first rows of its input."""

import contextlib
import hashlib
import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from estrata import storage
from estrata.lifecycle.coordination import reports
from estrata.lifecycle.training import graphs, input_graph
from estrata.optimization.idle_hooks import Gate

_READS = ("IteratorGetNext", "QueueDequeue", "OptionalGetValue")
_MAX_SECS = 5
# By model_dir: the last call's input identity and first batch, and the inputs already checked.
_last_calls: dict[str, tuple[str, str]] = {}
_checked: set[tuple[str, str]] = set()


def digest(arrays: list[Any]) -> str:
    sha256 = hashlib.sha256()
    for array in map(np.asarray, arrays):
        sha256.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return sha256.hexdigest()


class _Epoch:
    """Reads one epoch of an input, by feeding a count of 1 to each `repeat`."""

    def __init__(self, session: graphs.Session) -> None:
        self._session, self._deadline = session, time.monotonic() + _MAX_SECS
        ops = session.graph.get_operations()
        self._once = {op.inputs[1]: 1 for op in ops if op.type == "RepeatDataset"}
        self._once |= {op.inputs[4]: 1 for op in ops if op.type.startswith("ShuffleAndRepeat")}
        self.shuffles = [op for op in ops if op.type.startswith("Shuffle")]

    def is_longer(self, dataset: tf.data.Dataset, elements: int) -> bool:
        iterator = tf.compat.v1.data.make_initializable_iterator(dataset.skip(elements))
        self._session.run(iterator.initializer, self._once)
        time_left = max(int(1000 * (self._deadline - time.monotonic())), 1)
        options = tf.compat.v1.RunOptions(timeout_in_ms=time_left)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            self._session.run(tf.group(graphs.tensors_in(iterator.get_next())), options=options)
            return True
        return False

    def has_small_buffer(self, shuffle: tf.Operation) -> bool:
        parts = zip(*map(shuffle.get_attr, ["output_shapes", "output_types"]), strict=True)
        structure = tuple(itertools.starmap(tf.TensorSpec, parts))
        dataset = tf.data.experimental.from_variant(shuffle.inputs[0], structure)
        return self.is_longer(dataset, 2 * int(self._session.run(shuffle.inputs[1])))


def _leaves_rows_out(build: Callable[[], Any], batches: int, has_same_first_batch: bool) -> bool:
    """Whether each call misses the same rows. Only a `Dataset` is read to find out."""
    with input_graph.scratch_graph():
        dataset = build()
        if not isinstance(dataset, tf.data.Dataset):
            return has_same_first_batch
        with tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.tables_initializer())
            epoch = _Epoch(session)
            shuffles_locally = epoch.shuffles and all(map(epoch.has_small_buffer, epoch.shuffles))
            has_same_start = bool(has_same_first_batch or shuffles_locally)
            # An epoch's steps are often counted without its short last batch.
            return has_same_start and epoch.is_longer(dataset, batches + 1)


class FirstBatch(tf.estimator.SessionRunHook):
    """Takes a digest of the first step's batch. It adds no operation, which would change seeds."""

    _digest: str | None = None
    steps = 0

    def before_run(self, run_context: Any) -> tf.estimator.SessionRunArgs | None:
        if self._digest is not None:
            return None
        step = graphs.upstream(map(graphs.as_op, tf.nest.flatten(run_context.original_args[0])))
        reads = [op for op in step if op.type.startswith(_READS) and op.graph.is_fetchable(op)]
        tensors = [x for op in sorted(reads, key=lambda op: op.name) for x in op.outputs]
        return tf.estimator.SessionRunArgs([x for x in tensors if x.dtype.is_numpy_compatible])

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.steps += 1
        if self._digest is None:
            self._digest = digest(run_values.results) if run_values.results else ""

    def estrata_gate(self) -> Gate:
        return Gate(is_due_before=lambda: self._digest is None, is_passenger=True)

    def warn_if_reread(
        self, model_dir: str, input_id: str, build: Callable[[], Any], batches: int
    ) -> None:
        """Called after `train` has stopped `batches` into the input that `build` makes."""
        folder = storage.absolute(model_dir)
        last_id, last_digest = _last_calls.get(folder, ("", ""))
        _last_calls[folder] = input_id, self._digest or ""
        rereads = bool(self._digest) and self._digest == last_digest
        if (folder, input_id) in _checked:
            return
        # An input with Python code never repeats its id. Reading it again might consume rows.
        if input_id == last_id:
            _checked.add((folder, input_id))
            with contextlib.suppress(Exception):  # A warning is not worth a failure.
                rereads = _leaves_rows_out(build, batches, rereads)
        if rereads:
            reports.print_once(
                "Each call of train() starts its input again, so this loop rereads the same first "
                "rows, and never trains on those that one call does not reach. Shuffle the whole "
                "input with no seed, or call train_and_evaluate, which reads on."
            )
