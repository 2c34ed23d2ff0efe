"""Any model's metrics as float64 sums, which can be weighted, and merged between processes.

An Estimator's metric is a function of variables that each batch adds to. This module keeps its own
sums of those additions. Loading any such sums into the variables gives the metric's value for them.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata.lifecycle.training import graphs

Totals = dict[str, np.ndarray]
# Sums that belong to no variable. The colon keeps their names apart from op names.
ROWS, BATCHES, CHECKSUM = ":rows", ":batches", ":checksum"
BATCH_LOSSES, ROW_LOSSES, PENALTIES = ":batch_losses", ":row_losses", ":penalties"
NUMERATORS, DENOMINATORS = ":numerators", ":denominators"  # Of a weighted or masked mean loss.
_INCREMENTS = {"AssignAddVariableOp", "AssignAdd", "ResourceScatterAdd", "ScatterAdd"}
_PASS_THROUGH = ("Identity", "Cast", "Reshape", "Squeeze")
_ADDING = ("Add", "AddV2", "AddN")
_DIVIDING = ("RealDiv", "Div", "DivNoNan")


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
    """Returns the totals for the same rows in this many batches. Each batch adds one penalty."""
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


def _ancestors(value: Any) -> set[tf.Operation]:
    return graphs.upstream(map(graphs.as_op, tf.nest.flatten(value)), through_control=False)


def _scalar(tensor: Any) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(tensor, tf.float64))


def _penalty(loss: tf.Tensor, batch_ops: set[tf.Operation]) -> tf.Tensor:
    """The part of a loss that depends on no row, such as a regulariser."""
    if not batch_ops & _ancestors(loss):
        return _scalar(loss)
    if loss.op.type in _PASS_THROUGH:
        return _penalty(loss.op.inputs[0], batch_ops)
    if loss.op.type in (*_ADDING, "Mul"):
        terms = [_penalty(term, batch_ops) for term in loss.op.inputs]
        return terms[0] * terms[1] if loss.op.type == "Mul" else tf.add_n(terms)
    return _scalar(0)


def _quotient(loss: tf.Tensor, batch_ops: set[tf.Operation]) -> dict[str, tf.Tensor]:
    """Returns the numerator and denominator of a loss, less penalties, if it is a weighted mean."""
    if loss.op.type in _PASS_THROUGH:
        return _quotient(loss.op.inputs[0], batch_ops)
    row_terms = [term for term in loss.op.inputs if batch_ops & _ancestors(term)]
    if loss.op.type in _ADDING and len(row_terms) == 1:
        return _quotient(row_terms[0], batch_ops)
    if loss.op.type in _DIVIDING and len(row_terms) == 2:
        return {NUMERATORS: _scalar(row_terms[0]), DENOMINATORS: _scalar(row_terms[1])}
    return {}


class Accumulators:
    """Adds float64 sums to an evaluation graph.

    Attributes:
        update: Evaluates a batch, adds it to the sums, and gives its number of rows.
        metrics: The names of the model's metrics, `loss` among them.
        loss_is_sum: Whether a batch's loss is the sum over its rows, and not the mean.
        variables: For each metric, the names of the updated variables that it is computed from.
        other_state: The updated variables that are not plain sums, by name.
        not_sums: The metrics that keep other state than sums, in the graph or in Python.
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
        self._updated_ops = {op for op in updates if updates[op]}
        self.variables = {name: self._variables_in(x) for name, x in self._values.items()}
        self.variables["loss"] = self._variables_in(batch.loss)
        updated = {v.op.name: v for v in variables if updates[v.op]}
        increments = {name: self._increment(v, updates[v.op]) for name, v in updated.items()}
        self._increments = {name: x for name, x in increments.items() if x is not None}
        self._summed = {name: updated[name] for name in self._increments}
        self.other_state = {name: v for name, v in updated.items() if name not in self._summed}
        self.not_sums = ["loss"] if self.variables["loss"] else []
        self.not_sums += [name for name in self._values if not self._is_sum(name)]

        batch_inputs = batch.features, batch.labels
        batch_ops = {tensor.op for tensor in graphs.tensors_in(batch_inputs)}
        rows = tf.cast(graphs.batch_rows(batch_inputs), tf.float64)
        loss = tf.where(rows > 0, tf.cast(batch.loss, tf.float64), tf.constant(0, tf.float64))
        parts = {ROWS: rows, BATCHES: tf.sign(rows), BATCH_LOSSES: loss, ROW_LOSSES: loss * rows}
        parts[PENALTIES] = parts[BATCHES] * _penalty(batch.loss, batch_ops)
        parts |= _quotient(batch.loss, batch_ops)
        if with_checksum:
            parts[CHECKSUM] = checksum(batch_inputs)
        with tf.control_dependencies([update, self._add_up(self._increments | parts)]):
            self.update = tf.identity(rows)
        self._reads = {name: tf.identity(v) for name, v in self._summed.items()}
        self._fed = {name: tf.compat.v1.placeholder(x.dtype) for name, x in self._reads.items()}
        self._load = [v.assign(self._fed[name]) for name, v in self._summed.items()]

    def _variables_in(self, value: Any) -> set[str]:
        return {op.name for op in _ancestors(value) & self._updated_ops}

    def _is_sum(self, metric: str) -> bool:
        op_types = {op.type for op in _ancestors(self._values[metric])}
        if "IteratorGetNext" in op_types or any("PyFunc" in each for each in op_types):
            return False
        return self.variables[metric].isdisjoint(self.other_state)

    def _increment(self, state: tf.Variable, updates: list[tf.Operation]) -> tf.Tensor | None:
        """What a batch adds to a variable, or None if the variable is not a plain sum."""
        if not all(op.type in _INCREMENTS and op.graph.is_fetchable(op) for op in updates):
            return None
        is_numeric = state.dtype.is_floating or state.dtype.is_integer
        if not is_numeric or not state.shape.is_fully_defined():
            return None
        increments = [_added_by(op, state.shape) for op in updates]
        return None if self._variables_in(increments) else tf.add_n(increments)

    def _add_up(self, parts: Mapping[str, tf.Tensor]) -> tf.Operation:
        """Updates all the sums in one op, with one cast per dtype, since ops slow every batch."""
        by_dtype: dict[str, list[str]] = {}
        for name, part in parts.items():
            by_dtype.setdefault(part.dtype.name, []).append(name)
        self._names = [name for names in by_dtype.values() for name in names]
        sizes = {name: v.shape.num_elements() for name, v in self._summed.items()}
        self._sizes = [sizes.get(name, 1) for name in self._names]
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

    @property
    def means_over_batches(self) -> list[str]:
        """The metrics that add a constant for each batch, and so depend on how rows are batched."""
        constant = {n for n, x in self._increments.items() if tf.get_static_value(x) is not None}
        return [name for name in self._values if self.variables[name] & constant]

    def values(
        self, session: graphs.Session, totals: Totals, metrics: Collection[str] | None = None
    ) -> dict[str, Any]:
        """Computes metrics from totals. A metric that is not a sum keeps its current state."""
        feed = {}
        for name, initial in self._initial.items():
            total = initial + totals[name].reshape(np.shape(initial))
            feed[self._fed[name]] = np.round(total) if self._fed[name].dtype.is_integer else total
        session.run(self._load, feed)
        wanted = self.metrics if metrics is None else metrics
        results = session.run({name: self._values[name] for name in wanted if name != "loss"})
        if "loss" in wanted:
            # Estimator averages the batches' losses, which overweights a short batch's mean.
            summed, count = (BATCH_LOSSES, BATCHES) if self.loss_is_sum else (ROW_LOSSES, ROWS)
            results["loss"] = np.float32(totals[summed].item() / totals[count].item())
        return dict(results)
