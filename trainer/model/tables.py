"""Sparse embedding tables: one row per id. A step reads and updates only its batch's rows.

A row holds, for each member, an embedding and then a wide weight for each output (Cheng et al.,
"Wide & Deep Learning", 2016). The columns' ids follow one another in one table, which is cut into
a shard for each parameter server.

A rare id's row memorises the labels that it has seen, so in a second epoch the network would
learn to trust it far too much. Each pass (epoch) therefore reinitialises the tables, and only the
other weights carry over (Liu et al., "Multi-Epoch Learning for Deep Click-Through Rate
Prediction Models", 2023).
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata.columns.column import RaggedIds
from estrata.types import Tensor

WEIGHTS, SQUARES, BEST, SERVED = "tables", "table_squares", "best_tables", "served_tables"
# Adagrad's learning rate and initial accumulator, for gradients summed over a batch.
_RATE, _FIRST_SQUARES = 0.3, 0.5
_EMBEDDING_DEVIATION, _EMBEDDING_SQUARES = 0.03, 2.0
# A bag (one example's ids in a column) is summed. Past this many ids, it is scaled to that norm.
_SUMMED_IDS = 4.0
_MAX_WIDE_OUTPUTS = 32

# Takes a first row and a count, and returns those rows' initial weights and Adagrad accumulators.
FirstValues = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def wide_outputs(outputs: int) -> int:
    """Returns the number of wide weights per row: 0 with many classes, where they dominate it."""
    return outputs if outputs <= _MAX_WIDE_OUTPUTS else 0


class Lookups(NamedTuple):
    """For each id in a batch: its table row, the pooled sum that it joins, and its coefficient."""

    rows: Tensor
    slots: Tensor
    coefficients: Tensor


class BlockLookups(NamedTuple):
    """The look-ups of several steps. `starts` and `ends`, [steps, columns], delimit each step's."""

    lookups: Lookups
    starts: Tensor
    ends: Tensor

    def take(self, step: Tensor) -> Lookups:
        _, indices = tf.raw_ops.RaggedRange(
            starts=tf.gather(self.starts, step), limits=tf.gather(self.ends, step), deltas=1
        )
        return Lookups(*(tf.gather(part, indices) for part in self.lookups))


class TableShape(NamedTuple):
    """The shape of the sparse table. As in `Network`, any number may be a tensor instead."""

    firsts: tuple[int, ...]  # Each column's first row.
    rows: int
    members: tuple[int, ...]
    embedding_size: int
    width: int  # The size of one member's part of a row.
    seed: int

    @classmethod
    def create(
        cls, counts: Sequence[int], members: tuple[int, ...], size: int, outputs: int, seed: int
    ) -> "TableShape":
        *firsts, rows = np.cumsum([0, *counts]).tolist()
        return cls(tuple(firsts), rows, members, size, size + wide_outputs(outputs), seed)

    @property
    def row_size(self) -> int:
        return self.members[0] * self.width if self.members else self.width

    def lookups(self, bags: Sequence[RaggedIds], batch_rows: Tensor) -> Lookups:
        """Lists the bags' ids, column by column. Slots start again every `batch_rows` examples."""
        parts = []
        for column, (bag, first) in enumerate(zip(bags, self.firsts, strict=True)):
            examples = tf.range(tf.size(bag.lengths))
            slots = examples % tf.maximum(batch_rows, 1) * len(bags) + column
            lengths = tf.cast(bag.lengths, tf.float32)
            coefficients = tf.math.rsqrt(tf.maximum(lengths * (1 / _SUMMED_IDS), 1.0))
            # Finds each id's example by counting bag ends. This is faster than tf.repeat.
            ends = tf.math.unsorted_segment_sum(
                tf.ones_like(examples), tf.cumsum(bag.lengths), tf.size(bag.ids) + 1
            )
            examples = tf.cumsum(ends)[:-1]
            rows = bag.ids + first
            parts.append((rows, tf.gather(slots, examples), tf.gather(coefficients, examples)))
        return Lookups(*(tf.concat(part, 0) for part in zip(*parts, strict=True)))

    def by_step(self, bags: Sequence[RaggedIds], batch_rows: int) -> BlockLookups:
        lengths = tf.concat([bag.lengths for bag in bags], 0)
        counts = tf.reduce_sum(tf.reshape(lengths, [-1, batch_rows]), 1)
        ends = tf.cumsum(counts)
        starts, ends = (tf.transpose(tf.reshape(x, [len(bags), -1])) for x in (ends - counts, ends))
        return BlockLookups(self.lookups(bags, batch_rows), starts, ends)

    def pooled(self, values: Tensor, lookups: Lookups, rows: Tensor) -> Tensor:
        """Sums each bag, to [*members, rows, columns * width]. `lookups.rows` index `values`."""
        columns = len(self.firsts)
        # Packs each (slot, row) pair into an int64, which is faster than tf.stack.
        pairs = tf.cast(lookups.slots, tf.int64) + tf.cast(lookups.rows, tf.int64) * 2**32
        sums = tf.raw_ops.SparseTensorDenseMatMul(
            a_indices=tf.bitcast(pairs, tf.int32),
            a_values=lookups.coefficients,
            a_shape=[tf.cast(rows * columns, tf.int64), tf.shape(values, tf.int64)[0]],
            b=values,
        )
        if self.members:
            sums = tf.transpose(tf.reshape(sums, [-1, *self.members, self.width]), [1, 0, 2])
        return tf.reshape(sums, [*self.members, -1, columns * self.width])

    def first_values(self, first: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        """Returns initial weights and accumulators. Zero embeddings would get no gradient."""
        is_embedding = tf.range(self.row_size) % self.width < self.embedding_size
        noise = tf.random.stateless_uniform([count, self.row_size], [self.seed, first], -1.0, 1.0)
        squares = tf.where(is_embedding, _EMBEDDING_SQUARES, _FIRST_SQUARES)
        deviations = tf.where(is_embedding, _EMBEDDING_DEVIATION * 3**0.5, 0.0)
        return noise * deviations, tf.tile(squares[None], [count, 1])


def _shard_device(op: Any) -> str:
    """Puts shard i of every table on parameter server i."""
    shard = re.search(r"/part_(\d+)", op.name)
    return f"/job:ps/task:{shard[1]}" if shard else op.device


class IdTable(NamedTuple):
    """A table, in shards of consecutive rows. A checkpoint restores to any number of shards."""

    layout: TableShape
    shards: tuple[tf.Variable, ...]

    @classmethod
    def zeros(cls, name: str, layout: TableShape, servers: int = 0) -> "IdTable":
        count = min(servers, layout.rows)
        with tf.compat.v1.device(_shard_device):
            variable = tf.compat.v1.get_variable(
                name,
                [layout.rows, layout.row_size],
                initializer=tf.compat.v1.zeros_initializer(),
                trainable=False,
                partitioner=tf.compat.v1.fixed_size_partitioner(count) if count > 1 else None,
                use_resource=True,
            )
        return cls(layout, tuple(variable) if count > 1 else (variable,))

    def spans(self) -> list[tuple[int, int]]:
        """Returns each shard's first row and its number of rows."""
        if len(self.shards) == 1:
            return [(0, self.layout.rows)]
        counts = [shard.shape[0] for shard in self.shards]
        return [(sum(counts[:shard]), count) for shard, count in enumerate(counts)]

    def by_shard(self, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each shard, returns the indices of the `rows` that it holds, and its local rows."""
        parts = []
        for first, count in self.spans():
            indices = tf.cast(tf.where((rows >= first) & (rows < first + count))[:, 0], tf.int32)
            parts.append((indices, tf.gather(rows, indices) - first))
        return parts

    def read(self, rows: Tensor) -> Tensor:
        if len(self.shards) == 1:
            return tf.gather(self.shards[0], rows)
        parts, values = self.by_shard(rows), []
        for shard, (_, local_rows) in zip(self.shards, parts, strict=True):
            with tf.device(shard.device):
                values.append(shard.sparse_read(local_rows))
        return tf.dynamic_stitch([indices for indices, _ in parts], values)

    def pooled(self, bags: Sequence[RaggedIds]) -> Tensor:
        rows = tf.size(bags[0].lengths)
        lookups = self.layout.lookups(bags, rows)
        distinct, indices = tf.unique(lookups.rows)
        return self.layout.pooled(self.read(distinct), lookups._replace(rows=indices), rows)

    def choose(self, use_first: Tensor, first: "IdTable", second: "IdTable") -> Any:
        """Returns an op that copies `first` into this table if `use_first`, or else `second`."""
        each = tf.broadcast_to(tf.reshape(use_first, [-1]), self.layout.members or [1])
        mask, copies = tf.repeat(each, self.layout.width), []
        for shard, *others in zip(self.shards, first.shards, second.shards, strict=True):
            with tf.device(shard.device):
                chosen = tf.where(mask, *(other.read_value() for other in others))
                copies.append(shard.assign(chosen, read_value=False))
        return tf.group(copies)


def _adagrad(weights: tf.Variable, squares: tf.Variable, rows: Tensor, grad: Tensor) -> list[Any]:
    """Applies Adagrad by copying rows: on TensorFlow 2.22, `SparseApplyAdagrad` is much slower."""
    put, add = tf.raw_ops.ResourceScatterUpdate, tf.raw_ops.ResourceScatterAdd
    with tf.control_dependencies([squared := tf.square(grad)]):  # After a new pass has begun.
        rows = tf.identity(rows)
    sums = squares.sparse_read(rows) + squared
    summed = put(resource=squares.handle, indices=rows, updates=sums)
    change = -_RATE * grad * tf.math.rsqrt(sums)
    if "/job:ps" in weights.device:  # A copy could undo another trainer's step.
        return [summed, add(resource=weights.handle, indices=rows, updates=change)]
    moved = weights.sparse_read(rows) + change
    return [summed, put(resource=weights.handle, indices=rows, updates=moved)]


class TableTrainer(NamedTuple):
    """The tables being trained. `begun` is their current pass (epoch), or -1 before the first."""

    weights: IdTable
    squares: IdTable
    begun: tf.Variable
    first_values: FirstValues | None = None

    @classmethod
    def create(
        cls, layout: TableShape, servers: int, first_values: FirstValues | None = None
    ) -> "TableTrainer":
        weights, squares = (IdTable.zeros(name, layout, servers) for name in (WEIGHTS, SQUARES))
        return cls(weights, squares, tf.Variable(-1, False, name="table_pass"), first_values)

    def begin(self, number: Tensor) -> Any:
        """Reinitialises the tables for this pass, unless another trainer has done so."""

        def reinitialise() -> Tensor:
            assigned = []
            shards = zip(self.weights.shards, self.squares.shards, strict=True)
            for variables, span in zip(shards, self.weights.spans(), strict=True):
                if self.first_values:
                    values = self.first_values(*span)
                else:
                    with tf.device(variables[0].device):
                        values = self.weights.layout.first_values(*span)
                for variable, value in zip(variables, values, strict=True):
                    with tf.device(variable.device):
                        assigned.append(variable.assign(value, read_value=False))
            with tf.control_dependencies(assigned):
                advanced = self.begun.assign(number, read_value=False)
            with tf.control_dependencies([advanced]):
                return tf.constant(True)

        return tf.cond(number > self.begun.read_value(), reinitialise, lambda: tf.constant(False))

    def apply(self, rows: Tensor, gradient: Tensor) -> Any:
        """Takes an Adagrad step (Duchi et al., 2011) for these rows, which must be distinct."""
        parts = [(rows, gradient)]
        if len(self.weights.shards) > 1:
            parts = [(local, tf.gather(gradient, at)) for at, local in self.weights.by_shard(rows)]
        updates = []
        shards = zip(self.weights.shards, self.squares.shards, parts, strict=True)
        for weights, squares, (local, grad) in shards:
            with tf.device(weights.device):
                updates += _adagrad(weights, squares, local, grad)
        return tf.group(updates)


class TableSteps(NamedTuple):
    """Reads and updates the tables during several steps.

    `passes` holds each step's pass, or is None if training makes only one.
    """

    learner: TableTrainer
    steps: BlockLookups
    batch_rows: Tensor
    batch_size: Tensor
    passes: Tensor | None

    def read(self, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the step's distinct table rows, their values, and the pooled embeddings."""
        table, lookups = self.learner.weights, self.steps.take(step)
        rows, indices = tf.unique(lookups.rows)
        begun = [] if self.passes is None else [self.learner.begin(tf.gather(self.passes, step))]
        with tf.control_dependencies(begun):
            values = table.read(rows)
        pooled = table.layout.pooled(values, lookups._replace(rows=indices), self.batch_rows)
        return rows, values, pooled

    def learn(self, gradient: tf.IndexedSlices, has_repeats: bool) -> Any:
        rows, values = gradient.indices, gradient.values
        if has_repeats:
            rows, indices = tf.unique(rows)
            values = tf.math.unsorted_segment_sum(values, indices, tf.size(rows))
        return self.learner.apply(rows, values * tf.cast(self.batch_size, tf.float32))
