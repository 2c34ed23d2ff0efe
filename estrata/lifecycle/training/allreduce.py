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
    """What all trainers have agreed on before a step."""

    rows: int
    stop: bool
    interrupted: bool


class _HeldBatch:
    """A batch kept in the session from the call that reads it to the one that trains on it."""

    def __init__(self, batch: Any) -> None:
        sources = graphs.tensors_in(batch)
        # No tf.Variable, which would be initialised, saved and shown to the user's code.
        self._handle = tf.raw_ops.VarHandleOp(
            dtype=tf.variant, shape=[], shared_name="estrata/batch"
        )
        with tf.control_dependencies([self._hold(sources)]):
            self.read = tf.identity(graphs.batch_rows(batch))
        self._given = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in sources]
        self._hold_given = self._hold(self._given)
        held = tf.raw_ops.OptionalGetValue(
            optional=tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=tf.variant),
            output_types=[x.dtype for x in sources],
            output_shapes=[x.shape for x in sources],
        )
        stand_ins = iter(held)
        self.batch = tf.nest.map_structure(
            lambda x: next(stand_ins) if tf.is_tensor(x) else x, batch, expand_composites=True
        )

    def _hold(self, tensors: Sequence[tf.Tensor]) -> tf.Operation:
        packed = tf.raw_ops.OptionalFromValue(components=tensors)
        return tf.raw_ops.AssignVariableOp(resource=self._handle, value=packed)

    def give(self, session: Session, arrays: Arrays) -> None:
        session.run(self._hold_given, dict(zip(self._given, arrays, strict=True)))


def _read_step_before_advancing(train_op: tf.Operation) -> None:
    """In a hand-written optimizer the two race, and trainers would get different learning rates."""
    if (global_step := tf.compat.v1.train.get_global_step()) is None:
        return
    step = {op for op in graphs.upstream([train_op]) if op._get_control_flow_context() is None}
    readers, writers = [], step.intersection(graphs.updates(global_step))
    pending = graphs.users(global_step)
    while pending:
        op = pending.pop()
        if op.type == "Identity":  # Of a reference variable, this is no copy.
            pending += op.outputs[0].consumers()
        elif op in step and writers.isdisjoint(graphs.upstream([op])):
            readers.append(op)
    for writer in writers:
        writer._add_control_inputs(readers)


class Lockstep:
    """One trainer's part in keeping all on the same step, whoever runs out of rows or stops."""

    def __init__(self, ring: Ring, spare_batch: Callable[[], list[np.ndarray] | None]) -> None:
        self._ring, self._spare_batch = ring, spare_batch
        self._ballots = ring.link()
        self._start: list[tf.Operation] = []
        self._exhausted = self._has_batch = False
        self._fixed_rows: int | None = None

    def stage(self, batch: Any) -> Any:
        """Returns stand-ins for the batch, so that it can be read before the step is agreed."""
        if isinstance(batch, tf.data.Dataset):
            iterator = tf.compat.v1.data.make_initializable_iterator(batch)
            batch, self._start = iterator.get_next(), [iterator.initializer]
        self._held, self._fixed_rows = _HeldBatch(batch), graphs.fixed_rows(batch)
        return self._held.batch

    def strategy(self, scales_as_stock: bool = False) -> averaging.Strategy:
        self._strategy = averaging.Strategy(self._ring, self._fixed_rows, scales_as_stock)
        return self._strategy

    def adopt(self, spec: tf.estimator.EstimatorSpec) -> None:
        """Arranges for all trainers to start from the chief's random initial values."""
        self._strategy.extended.adopt(spec)
        _read_step_before_advancing(graphs.as_op(spec.train_op))
        link, is_chief = self._ring.link(), self._ring.index == 0

        def chiefs(*arrays: np.ndarray) -> Arrays:
            gathered = link.gather([x if is_chief else np.empty(0, x.dtype) for x in arrays])
            return [x[0].reshape(own.shape) for x, own in zip(gathered, arrays, strict=True)]

        variables = tf.compat.v1.global_variables()
        numeric = [v for v in variables if v.dtype.is_floating or v.dtype in (tf.int32, tf.int64)]
        values = exchanges.through_numpy(chiefs, [v.read_value() for v in numeric])
        self._copy = tf.group([v.assign(x) for v, x in zip(numeric, values, strict=True)])

    def start(self, session: Session) -> None:
        session.run(self._copy)
        session.run(self._start)
        self._read = session.make_callable(self._held.read)

    def vote(self, session: Session, stop: bool, interrupted: bool) -> Vote:
        """Reads the next batch, if there is to be one, and learns what the others have.

        This cannot ride on a step's gradients: a hook asks to stop only once they have been sent.
        """
        rows = 0
        if not (stop or interrupted or self._exhausted):
            try:
                rows, self._has_batch = int(self._read()), True
            except tf.errors.OutOfRangeError:
                self._exhausted = True
        (tally,), _ = self._ballots.combine([np.array([rows, stop, interrupted], np.int64)], [])
        total, stops, interrupts = tally.tolist()
        if total and not (self._has_batch or stops or interrupts):
            spare = self._spare_batch()
            if spare is None:
                raise ModelError("The input_fn gave rows to one trainer, but none to a lone one.")
            self._held.give(session, spare)
            self._has_batch = True
        self._strategy.extended.exchanges.share = rows / max(total, 1)
        return Vote(total, bool(stops), bool(interrupts))
