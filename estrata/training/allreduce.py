"""Synchronous training: every trainer holds the variables, and gradients are averaged.

`MultiWorkerMirroredStrategy` cannot be used for this. It scales the loss for some optimizers and
not others, and stalls when one trainer runs out of rows. Here each trainer's `model_fn` sees one
replica, as it would alone, and its gradients count in proportion to its rows.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata.errors import ModelError
from estrata.training import graphs
from estrata.training.graphs import Session


class Vote(NamedTuple):
    """What all trainers have agreed on before a step."""

    rows: int
    stop: bool
    interrupted: bool


class Ring:
    """Sums over all trainers. Each must build, and run, the same sums in the same order."""

    _GROUP_KEY = 7001

    def __init__(self, size: int, timeout: float) -> None:
        self._size, self._timeout = size, timeout
        self._instances = itertools.count(7001)

    def sum(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Packs the tensors of each dtype into one message, since latency costs more than size."""
        summed = list(tensors)
        for dtype in sorted({tensor.dtype for tensor in tensors}, key=str):
            places = [i for i, tensor in enumerate(tensors) if tensor.dtype == dtype]
            packed = tf.concat([tf.reshape(tensors[i], [-1]) for i in places], 0)
            total = tf.raw_ops.CollectiveReduceV2(
                input=packed if dtype.size >= 4 else tf.cast(packed, tf.float32),
                group_size=self._size,
                group_key=self._GROUP_KEY,
                instance_key=next(self._instances),
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint="ring",
                timeout_seconds=self._timeout,
            )
            sizes = tf.stack([tf.size(tensors[i]) for i in places])
            pieces = tf.split(tf.cast(total, dtype), sizes)
            for i, piece in zip(places, pieces, strict=True):
                summed[i] = tf.reshape(piece, tf.shape(tensors[i]))
        return summed


with tf.Graph().as_default():
    _SingleReplica: Any = type(tf.distribute.get_strategy().extended)


class _Averaging(_SingleReplica):
    """TensorFlow's default, one-replica behaviour, except that reductions cross trainers."""

    def __init__(self, strategy: "Strategy", ring: Ring, share: tf.Tensor) -> None:
        super().__init__(strategy)
        self._ring, self._share = ring, share
        self.has_reduced = False

    _scope = tf.distribute.StrategyExtended._scope

    def _create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        kwargs.pop("colocate_with", None)
        return next_creator(**kwargs)

    def variable_created_in_scope(self, variable: tf.Variable) -> bool:
        return True

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        return self._batch_reduce_to(reduce_op, [(value, destinations)], options)[0]

    def _batch_reduce_to(self, reduce_op: Any, pairs: Any, options: Any) -> list[Any]:
        values, self.has_reduced = [value for value, _ in pairs], True
        loss_is_sum = tf.compat.v1.distribute.get_loss_reduction() == tf.distribute.ReduceOp.SUM
        summing = loss_is_sum and reduce_op == tf.distribute.ReduceOp.SUM
        weight = tf.sign(self._share) if summing else self._share

        def weighted(value: Any) -> tf.Tensor:
            dense = tf.convert_to_tensor(value)
            factor = weight if dense.dtype.is_floating else tf.sign(weight)
            # A trainer with no rows left reruns an old batch, and must add exactly nothing.
            return tf.where(weight > 0, dense * tf.cast(factor, dense.dtype), tf.zeros_like(dense))

        # Sparse gradients travel dense, beside a count of the rows they touch. They become sparse
        # again because optimizers such as FTRL and momentum treat an untouched row differently.
        touches = {
            i: tf.math.unsorted_segment_sum(
                tf.ones_like(value.indices, tf.float32), value.indices, value.dense_shape[0]
            )
            for i, value in enumerate(values)
            if isinstance(value, tf.IndexedSlices)
        }
        totals = self._ring.sum([weighted(value) for value in [*values, *touches.values()]])
        reduced: list[Any] = totals[: len(values)]
        for i, touched in zip(touches, totals[len(values) :], strict=True):
            rows = tf.where(touched > 0)[:, 0]
            reduced[i] = tf.IndexedSlices(tf.gather(reduced[i], rows), rows, values[i].dense_shape)
        return reduced


class Strategy(tf.compat.v1.distribute.Strategy):
    def __init__(self, ring: Ring, share: tf.Tensor) -> None:
        super().__init__(_Averaging(self, ring, share))
        # Lets get_loss_reduction() tell a loss that is a sum over rows from a mean.
        self._scale_loss_for_estimator = True


class Lockstep:
    """One trainer's part in keeping all on the same step, whoever runs out of rows or stops."""

    def __init__(
        self, ring: Ring, is_chief: bool, spare_batch: Callable[[], list[np.ndarray] | None]
    ) -> None:
        self._ring, self._is_chief, self._spare_batch = ring, is_chief, spare_batch
        self._start: list[tf.Operation] = []
        self._exhausted = False
        self.feed: dict[tf.Tensor, Any] = {}

    def stage(self, batch: Any) -> Any:
        """Returns stand-ins for the batch, so that it can be read before the step is agreed."""
        if isinstance(batch, tf.data.Dataset):
            iterator = tf.compat.v1.data.make_initializable_iterator(batch)
            batch, self._start = iterator.get_next(), [iterator.initializer]
        self._next = (graphs.tensors_in(batch), graphs.batch_rows(batch))
        staged = tf.nest.map_structure(
            lambda x: tf.compat.v1.placeholder_with_default(x, x.shape) if tf.is_tensor(x) else x,
            batch,
            expand_composites=True,
        )
        self._staged = graphs.tensors_in(staged)
        self._share = tf.compat.v1.placeholder_with_default(1.0, [])
        self._ballot = tf.compat.v1.placeholder(tf.int64, [3])
        (self._tally,) = self._ring.sum([self._ballot])
        return staged

    def strategy(self) -> Strategy:
        return Strategy(self._ring, self._share)

    def copy_from_chief(self, variables: Sequence[tf.Variable]) -> None:
        """Arranges for all trainers to start from the chief's random initial values."""
        numeric = [v for v in variables if v.dtype.is_floating or v.dtype in (tf.int32, tf.int64)]
        own = [v.read_value() if self._is_chief else tf.zeros_like(v) for v in numeric]
        chiefs = self._ring.sum(own)
        self._copy = tf.group([v.assign(x) for v, x in zip(numeric, chiefs, strict=True)])

    def start(self, session: Session) -> None:
        session.run(self._copy)
        session.run(self._start)

    def vote(self, session: Session, stop: bool, interrupted: bool) -> Vote:
        """Reads the next batch, if there is to be one, and learns what the others have."""
        rows = 0
        if not (stop or interrupted or self._exhausted):
            try:
                values, rows = session.run(self._next)
                self.feed = dict(zip(self._staged, values, strict=True))
            except tf.errors.OutOfRangeError:
                self._exhausted = True
        ballot = {self._ballot: [rows, stop, interrupted]}
        total, stops, interrupts = session.run(self._tally, ballot)
        if total and not self.feed and not (stops or interrupts):
            spare = self._spare_batch()
            if spare is None:
                raise ModelError("The input_fn gave rows to one trainer, but none to a lone one.")
            self.feed = dict(zip(self._staged, spare, strict=True))
        self.feed[self._share] = rows / max(total, 1)
        return Vote(int(total), bool(stops), bool(interrupts))
