"""Any model's metrics as float64 sums, which can be weighted, and merged between processes.

An Estimator's metric is a function of variables that each batch adds to. This module keeps its own
sums of those additions. Loading any such sums into the variables gives the metric's value for them.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata.lifecycle.evaluator import losses
from estrata.lifecycle.training import graphs

Totals = dict[str, np.ndarray]
# Sums that belong to no variable. The colon keeps their names apart from op names.
ROWS, BATCHES, CHECKSUM = ":rows", ":batches", ":checksum"
BATCH_LOSSES, ROW_LOSSES, PENALTIES = ":batch_losses", ":row_losses", ":penalties"
NUMERATORS, DENOMINATORS = ":numerators", ":denominators"  # Of a weighted or masked mean loss.
_ADDS = {"AssignAddVariableOp", "AssignAdd", "ResourceScatterAdd", "ScatterAdd"}
_MAX_EXACT_FLOAT32 = 2**24


class BatchTensors(NamedTuple):
    """What a `model_fn` was given, and its loss."""

    features: Any
    labels: Any
    loss: tf.Tensor


def checksum(batch: Any) -> tf.Tensor:
    """A sum of the rows' hashes, which depends on neither their order nor their batching."""
    total = tf.constant(0, tf.int64)
    for leaf in tf.nest.flatten(batch):
        values = getattr(leaf, "flat_values", getattr(leaf, "values", leaf))
        if tf.is_tensor(values) and values.shape.rank:
            hashes = tf.bitcast(tf.fingerprint(values), tf.int64)
            total += tf.reduce_sum(hashes % (1 << 20))
    return total


def rebatched(totals: Totals, batches: np.ndarray) -> Totals:
    """The totals if the same rows had come in this many batches. Each batch adds the penalty."""
    penalty = totals[PENALTIES].sum() / totals[BATCHES].sum()
    summed = totals[BATCH_LOSSES] + penalty * (batches - totals[BATCHES])
    return totals | {BATCHES: batches, BATCH_LOSSES: summed, PENALTIES: penalty * batches}


def pooled_loss(totals: Totals) -> float:
    """The value of a weighted or masked mean loss, if all the rows had come in one batch."""
    penalty = totals[PENALTIES].item() / totals[BATCHES].item()
    return float(penalty + totals[NUMERATORS].item() / (totals[DENOMINATORS].item() or 1))


def _added_by(update: tf.Operation, shape: tf.TensorShape) -> tf.Tensor:
    if "Scatter" not in update.type:
        return update.inputs[1]
    _, indices, amounts = update.inputs
    amounts += tf.gather(tf.zeros(shape, amounts.dtype), indices)  # Broadcasts a scalar.
    return tf.math.unsorted_segment_sum(amounts, indices, shape[0])


def _reads_python_or_input(ops: Collection[tf.Operation]) -> bool:
    return any("PyFunc" in op.type or op.type == "IteratorGetNext" for op in ops)


class Accumulators:
    """Adds float64 sums to an evaluation graph.

    Attributes:
        update: Evaluates a batch, adds it to the sums, and gives its number of rows.
        metrics: The names of the model's metrics, `loss` among them.
        loss_is_sum: Whether a batch's loss is the sum over its rows, and not the mean.
    """

    def __init__(
        self,
        values: Mapping[str, tf.Tensor],
        update: tf.Operation,
        batch: BatchTensors,
        with_checksum: bool = False,
    ) -> None:
        self._values = {name: value for name, value in values.items() if name != "loss"}
        self.metrics = list(values)
        self.loss_is_sum = graphs.is_summed(batch.loss)
        running = graphs.upstream([update])
        variables = tf.compat.v1.local_variables() + tf.compat.v1.global_variables()
        updates = {v.op: [op for op in graphs.writers(v) if op in running] for v in variables}
        self._updated = {v.op: v for v in variables if updates[v.op]}
        increments = {op: self._increment(op, updates[op]) for op in self._updated}
        self._increments = {op: each for op, each in increments.items() if each is not None}
        self._metric_ancestors = {name: self._ancestors(value) for name, value in values.items()}
        self._metric_ancestors["loss"] = self._ancestors(batch.loss)

        rows = tf.cast(graphs.batch_rows((batch.features, batch.labels)), tf.float64)
        loss = tf.where(rows > 0, tf.cast(batch.loss, tf.float64), tf.constant(0, tf.float64))
        parts = {op.name: increment for op, increment in self._increments.items()}
        parts |= {ROWS: rows, BATCHES: tf.sign(rows), BATCH_LOSSES: loss, ROW_LOSSES: loss * rows}
        terms = losses.LossTerms((batch.features, batch.labels))
        parts[PENALTIES] = parts[BATCHES] * terms.penalty(batch.loss)
        if quotient := terms.quotient(batch.loss):
            parts[NUMERATORS], parts[DENOMINATORS] = quotient
        if with_checksum:
            parts[CHECKSUM] = checksum((batch.features, batch.labels))
        self._shapes = {op.name: self._updated[op].shape for op in self._increments}
        with tf.control_dependencies([update, self._add_up(parts)]):
            self.update = tf.identity(rows)
        self._placeholders = {
            op.name: tf.compat.v1.placeholder(self._updated[op].dtype.base_dtype)
            for op in self._increments
        }
        self._load = [
            self._updated[op].assign(self._placeholders[op.name]) for op in self._increments
        ]
        self._reads = {op.name: tf.identity(self._updated[op]) for op in self._increments}

    @staticmethod
    def _ancestors(value: Any) -> set[tf.Operation]:
        roots = map(graphs.as_op, tf.nest.flatten(value))
        return graphs.upstream(roots, through_control=False)

    def _increment(self, variable: tf.Operation, updates: list[tf.Operation]) -> tf.Tensor | None:
        """What a batch adds to a variable, or None if the variable is not a plain sum."""
        state = self._updated[variable]
        if not all(op.type in _ADDS and op.graph.is_fetchable(op) for op in updates):
            return None
        is_numeric = state.dtype.is_floating or state.dtype.is_integer
        if not is_numeric or not state.shape.is_fully_defined():
            return None
        increments = [_added_by(op, state.shape) for op in updates]
        return None if self._ancestors(increments) & self._updated.keys() else tf.add_n(increments)

    def _add_up(self, parts: Mapping[str, tf.Tensor]) -> tf.Operation:
        """Updates all the sums in one op, with one cast a dtype, since ops slow every batch."""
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
        return {op.name for op in self._metric_ancestors[metric] & self._updated.keys()}

    @property
    def not_sums(self) -> list[str]:
        """The metrics that keep other state than sums, in the graph or in Python."""
        found = ["loss"] if self.variables_of("loss") else []
        for name in self._values:
            has_other_state = self.variables_of(name) - self._shapes.keys()
            if has_other_state or _reads_python_or_input(self._metric_ancestors[name]):
                found.append(name)
        return found

    @property
    def means_over_batches(self) -> list[str]:
        """The metrics that add a constant for each batch, and so depend on how rows are batched."""
        constant = {
            op.name for op, x in self._increments.items() if tf.get_static_value(x) is not None
        }
        return [name for name in self._values if self.variables_of(name) & constant]

    def inexact_variables(self, rows: float) -> list[str]:
        """The float32 variables that have no float64 sum, if there are too many rows for them."""
        others = [v for op, v in self._updated.items() if op not in self._increments]
        if rows <= _MAX_EXACT_FLOAT32:
            return []
        return [v.op.name for v in others if v.dtype.base_dtype == tf.float32]

    def values(
        self, session: graphs.Session, totals: Totals, metrics: Collection[str] | None = None
    ) -> dict[str, Any]:
        """The metrics of some totals. A metric that is not a sum keeps its current state."""
        feed = {}
        for name, initial in self._initial.items():
            total = initial + totals[name].reshape(np.shape(initial))
            is_integer = self._placeholders[name].dtype.is_integer
            feed[self._placeholders[name]] = np.round(total) if is_integer else total
        session.run(self._load, feed)
        wanted = self.metrics if metrics is None else metrics
        found = session.run({name: self._values[name] for name in wanted if name != "loss"})
        if "loss" in wanted:
            # Estimator averages the batches' losses, which overweights a short batch's mean.
            summed, count = (BATCH_LOSSES, BATCHES) if self.loss_is_sum else (ROW_LOSSES, ROWS)
            found["loss"] = np.float32(totals[summed].item() / totals[count].item())
        return dict(found)
