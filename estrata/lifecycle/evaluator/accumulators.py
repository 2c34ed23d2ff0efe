"""Any model's metrics as float64 sums, which can be weighted, and merged between processes.

An Estimator's metric is a function of variables that each batch adds to. What the batches add is
summed here too. Loading any such sum into the variables then gives the metric's value for it.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata.lifecycle.evaluator import losses
from estrata.lifecycle.training import graphs

Totals = dict[str, np.ndarray]
# Sums that are no variable's. A colon keeps their names apart from any op's.
ROWS, BATCHES, CHECKSUM = ":rows", ":batches", ":checksum"
BATCH_LOSSES, ROW_LOSSES, PENALTIES = ":batch_losses", ":row_losses", ":penalties"
TOPS, BOTTOMS = ":tops", ":bottoms"  # Of a loss that is a quotient.
_ADDS = {"AssignAddVariableOp", "AssignAdd", "ResourceScatterAdd", "ScatterAdd"}
_FLOAT32_EXACT = 2**24


class Batch(NamedTuple):
    """What a `model_fn` was given, and its loss."""

    features: Any
    labels: Any
    loss: tf.Tensor


def checksum(batch: Any) -> tf.Tensor:
    """Adds up over rows, in whatever order and batches they come."""
    total = tf.constant(0, tf.int64)
    for leaf in tf.nest.flatten(batch):
        values = getattr(leaf, "flat_values", getattr(leaf, "values", leaf))
        if tf.is_tensor(values) and values.shape.rank:
            hashes = tf.bitcast(tf.fingerprint(values), tf.int64)
            total += tf.reduce_sum(hashes % (1 << 20))
    return total


def rebatched(totals: Totals, batches: np.ndarray) -> Totals:
    """As if the same rows had come in another number of batches, each with its penalty."""
    penalty = totals[PENALTIES].sum() / totals[BATCHES].sum()
    summed = totals[BATCH_LOSSES] + penalty * (batches - totals[BATCHES])
    return totals | {BATCHES: batches, BATCH_LOSSES: summed, PENALTIES: penalty * batches}


def pooled_loss(totals: Totals) -> float:
    """A loss that is a quotient, as if all the rows had come in one batch."""
    penalty = totals[PENALTIES].item() / totals[BATCHES].item()
    return float(penalty + totals[TOPS].item() / (totals[BOTTOMS].item() or 1))


def _added_by(update: tf.Operation, shape: tf.TensorShape) -> tf.Tensor:
    if "Scatter" not in update.type:
        return update.inputs[1]
    _, places, amounts = update.inputs
    amounts += tf.gather(tf.zeros(shape, amounts.dtype), places)  # It may be one for all places.
    return tf.math.unsorted_segment_sum(amounts, places, shape[0])


def _has_other_source(ops: Collection[tf.Operation]) -> bool:
    return any("PyFunc" in op.type or op.type == "IteratorGetNext" for op in ops)


class Accumulators:
    """`update` evaluates a batch, and gives its rows."""

    def __init__(
        self,
        values: Mapping[str, tf.Tensor],
        update: tf.Operation,
        batch: Batch,
        with_checksum: bool = False,
    ) -> None:
        self._values = {name: value for name, value in values.items() if name != "loss"}
        self.metrics = list(values)
        self.loss_is_sum = graphs.is_summed(batch.loss)
        running = graphs.upstream([update])
        variables = tf.compat.v1.local_variables() + tf.compat.v1.global_variables()
        updates = {v.op: [op for op in graphs.writers(v) if op in running] for v in variables}
        self._changing = {v.op: v for v in variables if updates[v.op]}
        added = {op: self._increment(op, updates[op]) for op in self._changing}
        self._added = {op: each for op, each in added.items() if each is not None}
        self._sources = {name: self._feeding(value) for name, value in values.items()}
        self._sources["loss"] = self._feeding(batch.loss)

        rows = tf.cast(graphs.batch_rows((batch.features, batch.labels)), tf.float64)
        loss = tf.where(rows > 0, tf.cast(batch.loss, tf.float64), tf.constant(0, tf.float64))
        parts = {op.name: increment for op, increment in self._added.items()}
        parts |= {ROWS: rows, BATCHES: tf.sign(rows), BATCH_LOSSES: loss, ROW_LOSSES: loss * rows}
        terms = losses.Terms((batch.features, batch.labels))
        parts[PENALTIES] = parts[BATCHES] * terms.penalty(batch.loss)
        if quotient := terms.quotient(batch.loss):
            parts[TOPS], parts[BOTTOMS] = quotient
        if with_checksum:
            parts[CHECKSUM] = checksum((batch.features, batch.labels))
        self._shapes = {op.name: self._changing[op].shape for op in self._added}
        with tf.control_dependencies([update, self._add_up(parts)]):
            self.update = tf.identity(rows)
        self._loaded = {
            op.name: tf.compat.v1.placeholder(self._changing[op].dtype.base_dtype)
            for op in self._added
        }
        self._load = [self._changing[op].assign(self._loaded[op.name]) for op in self._added]
        self._reads = {op.name: tf.identity(self._changing[op]) for op in self._added}

    @staticmethod
    def _feeding(value: Any) -> set[tf.Operation]:
        roots = map(graphs.as_op, tf.nest.flatten(value))
        return graphs.upstream(roots, through_control=False)

    def _increment(self, variable: tf.Operation, updates: list[tf.Operation]) -> tf.Tensor | None:
        """What a batch adds, if that is all that it does, and earlier batches have no say in it."""
        held = self._changing[variable]
        if not all(op.type in _ADDS and op.graph.is_fetchable(op) for op in updates):
            return None
        is_numeric = held.dtype.is_floating or held.dtype.is_integer
        if not is_numeric or not held.shape.is_fully_defined():
            return None
        increments = [_added_by(op, held.shape) for op in updates]
        return None if self._feeding(increments) & self._changing.keys() else tf.add_n(increments)

    def _add_up(self, parts: Mapping[str, tf.Tensor]) -> tf.Operation:
        """One op for all, and one cast for each dtype, since every op costs every batch."""
        by_dtype: dict[str, list[str]] = {}
        for name, part in parts.items():
            by_dtype.setdefault(part.dtype.name, []).append(name)
        self._names = [name for names in by_dtype.values() for name in names]
        self._sizes = [self._shapes.get(n, tf.TensorShape([])).num_elements() for n in self._names]
        pieces = [
            tf.cast(tf.concat([tf.reshape(parts[name], [-1]) for name in names], 0), tf.float64)
            for names in by_dtype.values()
        ]
        zeros = tf.zeros([sum(self._sizes)], tf.float64)
        self._sums = tf.compat.v1.Variable(
            zeros, trainable=False, collections=[], use_resource=True
        )
        return self._sums.assign_add(tf.concat(pieces, 0), read_value=False)

    def start(self, session: graphs.Session) -> None:
        self._initial, _ = session.run((self._reads, self._sums.initializer))

    def totals(self, session: graphs.Session) -> Totals:
        """A flat array for each variable, and for each of the sums named above."""
        arrays = np.split(session.run(self._sums), np.cumsum(self._sizes)[:-1])
        return dict(zip(self._names, arrays, strict=True))

    def variables_of(self, metric: str) -> set[str]:
        return {op.name for op in self._sources[metric] & self._changing.keys()}

    @property
    def not_sums(self) -> list[str]:
        """The metrics that keep other state than sums, in the graph or in Python."""
        found = ["loss"] if self.variables_of("loss") else []
        for name in self._values:
            has_other_state = self.variables_of(name) - self._shapes.keys()
            if has_other_state or _has_other_source(self._sources[name]):
                found.append(name)
        return found

    @property
    def means_over_batches(self) -> list[str]:
        """The metrics that add a constant for each batch, and so depend on how rows are batched."""
        constant = {op.name for op, x in self._added.items() if tf.get_static_value(x) is not None}
        return [name for name in self._values if self.variables_of(name) & constant]

    def inexact_variables(self, rows: float) -> list[str]:
        others = [v for op, v in self._changing.items() if op not in self._added]
        if rows <= _FLOAT32_EXACT:
            return []
        return [v.op.name for v in others if v.dtype.base_dtype == tf.float32]

    def values(
        self, session: graphs.Session, totals: Totals, metrics: Collection[str] | None = None
    ) -> dict[str, Any]:
        """The metrics of some totals. Those that are not sums are as the batches left them."""
        feed = {}
        for name, initial in self._initial.items():
            total = initial + totals[name].reshape(np.shape(initial))
            is_whole = self._loaded[name].dtype.is_integer
            feed[self._loaded[name]] = np.round(total) if is_whole else total
        session.run(self._load, feed)
        wanted = self.metrics if metrics is None else metrics
        found = session.run({name: self._values[name] for name in wanted if name != "loss"})
        if "loss" in wanted:
            # Estimator's own is a mean of batch means, which is right only for a batch's sum.
            summed, count = (BATCH_LOSSES, BATCHES) if self.loss_is_sum else (ROW_LOSSES, ROWS)
            found["loss"] = np.float32(totals[summed].item() / totals[count].item())
        return dict(found)
