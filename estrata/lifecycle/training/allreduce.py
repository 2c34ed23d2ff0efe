"""Synchronous training: every trainer holds the variables, and all take each step together."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata.errors import ModelError
from estrata.lifecycle.training import averaging, exchanges, graphs
from estrata.lifecycle.training.graphs import Session
from estrata.lifecycle.training.ring import Arrays, Ring


class Vote(NamedTuple):
    """The trainers' combined answer before a step: their rows, and whether any must stop."""

    rows: int
    stop: bool
    interrupted: bool


class _HeldBatch:
    """Keeps a batch in the session, from the call that reads it to the one that trains on it."""

    def __init__(self, batch: Any) -> None:
        sources = graphs.tensors_in(batch)
        # Not a tf.Variable, which would be initialised, saved and visible to the user's code.
        self._handle = tf.raw_ops.VarHandleOp(
            dtype=tf.variant, shape=[], shared_name="estrata/batch"
        )
        with tf.control_dependencies([self._hold(sources)]):
            self.read = tf.identity(graphs.batch_rows(batch))
        self._fed = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in sources]
        self._hold_fed = self._hold(self._fed)
        held = tf.raw_ops.OptionalGetValue(
            optional=tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=tf.variant),
            output_types=[x.dtype for x in sources],
            output_shapes=[x.shape for x in sources],
        )
        held_tensors = iter(held)
        self.batch = tf.nest.map_structure(
            lambda x: next(held_tensors) if tf.is_tensor(x) else x, batch, expand_composites=True
        )

    def _hold(self, tensors: Sequence[tf.Tensor]) -> tf.Operation:
        packed = tf.raw_ops.OptionalFromValue(components=tensors)
        return tf.raw_ops.AssignVariableOp(resource=self._handle, value=packed)

    def replace(self, session: Session, arrays: Arrays) -> None:
        session.run(self._hold_fed, dict(zip(self._fed, arrays, strict=True)))


def _read_step_before_advancing(train_op: tf.Operation) -> None:
    """Orders reads of the global step before its increment.

    In a hand-written optimizer the two race, which would give trainers different learning rates.
    """
    if (global_step := tf.compat.v1.train.get_global_step()) is None:
        return
    step = {op for op in graphs.upstream([train_op]) if op._get_control_flow_context() is None}
    readers, writers = [], step.intersection(graphs.updates(global_step))
    pending = graphs.users(global_step)
    while pending:
        op = pending.pop()
        if op.type == "Identity":  # An Identity of a reference variable is not a copy.
            pending += op.outputs[0].consumers()
        elif op in step and writers.isdisjoint(graphs.upstream([op])):
            readers.append(op)
    for writer in writers:
        writer._add_control_inputs(readers)


class Lockstep:
    """Keeps this trainer on the same step as the others, even if one runs out of rows."""

    def __init__(self, ring: Ring, spare_batch: Callable[[], list[np.ndarray] | None]) -> None:
        self._ring, self._spare_batch = ring, spare_batch
        self._vote_link = ring.link()
        self._start: list[tf.Operation] = []
        self._exhausted = self._has_batch = False
        self._fixed_rows: int | None = None

    def stage(self, batch: Any) -> Any:
        """Returns tensors for the held batch, so that a batch can be read before the vote."""
        if isinstance(batch, tf.data.Dataset):
            iterator = tf.compat.v1.data.make_initializable_iterator(batch)
            batch, self._start = iterator.get_next(), [iterator.initializer]
        self._held, self._fixed_rows = _HeldBatch(batch), graphs.fixed_rows(batch)
        return self._held.batch

    def strategy(self, scales_as_stock: bool = False) -> averaging.Strategy:
        self._strategy = averaging.Strategy(self._ring, self._fixed_rows, scales_as_stock)
        return self._strategy

    def adopt(self, spec: tf.estimator.EstimatorSpec) -> None:
        """Checks the train_op, and adds operations that copy the chief's initial values to all."""
        self._strategy.extended.adopt(spec)
        _read_step_before_advancing(graphs.as_op(spec.train_op))
        link, is_chief = self._ring.link(), self._ring.index == 0

        def from_chief(*arrays: np.ndarray) -> Arrays:
            gathered = link.gather([x if is_chief else np.empty(0, x.dtype) for x in arrays])
            return [x[0].reshape(local.shape) for x, local in zip(gathered, arrays, strict=True)]

        variables = tf.compat.v1.global_variables()
        numeric = [v for v in variables if v.dtype.is_floating or v.dtype in (tf.int32, tf.int64)]
        values = exchanges.through_numpy(from_chief, [v.read_value() for v in numeric])
        self._copy_from_chief = tf.group(
            [v.assign(x) for v, x in zip(numeric, values, strict=True)]
        )

    def start(self, session: Session) -> None:
        session.run(self._copy_from_chief)
        session.run(self._start)
        self._read = session.make_callable(self._held.read)

    def vote(self, session: Session, stop: bool, interrupted: bool) -> Vote:
        """Reads the next batch, unless stopping, and exchanges row counts and stop requests.

        The vote cannot travel with the gradients, because hooks ask to stop only after the step.
        """
        rows = 0
        if not (stop or interrupted or self._exhausted):
            try:
                rows, self._has_batch = int(self._read()), True
            except tf.errors.OutOfRangeError:
                self._exhausted = True
        (tally,), _ = self._vote_link.combine([np.array([rows, stop, interrupted], np.int64)], [])
        total, stops, interrupts = tally.tolist()
        if total and not (self._has_batch or stops or interrupts):
            spare = self._spare_batch()
            if spare is None:
                raise ModelError("The input_fn gave rows to one trainer, but none to a lone one.")
            self._held.replace(session, spare)
            self._has_batch = True
        self._strategy.extended.exchanges.share = rows / max(total, 1)
        return Vote(total, bool(stops), bool(interrupts))
