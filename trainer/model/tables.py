"""Sparse tables: a row for every id, of which a step reads and changes only its batch's.

A row holds, for each member, an embedding and then a wide weight for each output (Cheng et al.,
"Wide & Deep Learning", 2016). The columns' ids follow one another in one table, which is cut into
a shard for each parameter server.

A rare id's row remembers the very labels that it has met, so in a second epoch the network would
learn to trust it far too much. Each pass therefore begins the tables afresh, and only the rest of
the network goes on learning (Liu et al., "Multi-Epoch Learning for Deep Click-Through Rate
Prediction Models", 2023).
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata.columns.column import Bag
from estrata.types import Tensor

WEIGHTS, SQUARES, BEST, SERVED = "tables", "table_squares", "best_tables", "served_tables"
# Adagrad's, for gradients that are summed over a batch's rows.
_RATE, _FIRST_SQUARES = 0.3, 0.5
_EMBEDDING_DEVIATION, _EMBEDDING_SQUARES = 0.03, 2.0
# A bag of up to this many ids is their sum. A longer one is scaled to the same norm.
_SUMMED_IDS = 4.0
_MOST_WIDE_OUTPUTS = 32

# The weights and Adagrad's sums that some rows begin a pass with, from the first row and the count.
FirstValues = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def wide_outputs(outputs: int) -> int:
    """With many classes, a weight for each would dwarf the embedding."""
    return outputs if outputs <= _MOST_WIDE_OUTPUTS else 0


class Lookups(NamedTuple):
    """Each id of some rows: its row of the table, the sum that it goes into, and its share."""

    rows: Tensor
    slots: Tensor
    shares: Tensor


class Steps(NamedTuple):
    """The look-ups of several steps, and where each step's begin and end: [steps, columns]."""

    lookups: Lookups
    starts: Tensor
    ends: Tensor

    def take(self, step: Tensor) -> Lookups:
        _, places = tf.raw_ops.RaggedRange(
            starts=tf.gather(self.starts, step), limits=tf.gather(self.ends, step), deltas=1
        )
        return Lookups(*(tf.gather(part, places) for part in self.lookups))


class Layout(NamedTuple):
    """As in `Network`, any number may be a tensor instead."""

    firsts: tuple[int, ...]  # Each column's first row.
    rows: int
    members: tuple[int, ...]
    embedding_size: int
    width: int  # Of a member's part of a row.
    seed: int

    @classmethod
    def of(
        cls, counts: Sequence[int], members: tuple[int, ...], size: int, outputs: int, seed: int
    ) -> "Layout":
        *firsts, rows = np.cumsum([0, *counts]).tolist()
        return cls(tuple(firsts), rows, members, size, size + wide_outputs(outputs), seed)

    @property
    def row_size(self) -> int:
        return self.members[0] * self.width if self.members else self.width

    def lookups(self, bags: Sequence[Bag], lanes: Tensor) -> Lookups:
        """Column after column. Every `lanes` rows are a batch, which has sums of its own."""
        parts = []
        for place, (bag, first) in enumerate(zip(bags, self.firsts, strict=True)):
            owners = tf.range(tf.size(bag.lengths))
            slots = owners % tf.maximum(lanes, 1) * len(bags) + place
            lengths = tf.cast(bag.lengths, tf.float32)
            shares = tf.math.rsqrt(tf.maximum(lengths * (1 / _SUMMED_IDS), 1.0))
            # A row's number rises by one at each end of a row. This is faster than tf.repeat.
            ends = tf.math.unsorted_segment_sum(
                tf.ones_like(owners), tf.cumsum(bag.lengths), tf.size(bag.ids) + 1
            )
            owners = tf.cumsum(ends)[:-1]
            parts.append((bag.ids + first, tf.gather(slots, owners), tf.gather(shares, owners)))
        return Lookups(*(tf.concat(part, 0) for part in zip(*parts, strict=True)))

    def by_step(self, bags: Sequence[Bag], lanes: int) -> Steps:
        counts = tf.reduce_sum(tf.reshape(tf.concat([b.lengths for b in bags], 0), [-1, lanes]), 1)
        ends = tf.cumsum(counts)
        starts, ends = (tf.transpose(tf.reshape(x, [len(bags), -1])) for x in (ends - counts, ends))
        return Steps(self.lookups(bags, lanes), starts, ends)

    def pooled(self, values: Tensor, lookups: Lookups, rows: Tensor) -> Tensor:
        """[*members, rows, columns * width], where `lookups.rows` are places in `values`."""
        columns = len(self.firsts)
        pairs = tf.cast(lookups.slots, tf.int64) + tf.cast(lookups.rows, tf.int64) * 2**32
        sums = tf.raw_ops.SparseTensorDenseMatMul(
            a_indices=tf.bitcast(pairs, tf.int32),
            a_values=lookups.shares,
            a_shape=[tf.cast(rows * columns, tf.int64), tf.shape(values, tf.int64)[0]],
            b=values,
        )
        if self.members:
            sums = tf.transpose(tf.reshape(sums, [-1, *self.members, self.width]), [1, 0, 2])
        return tf.reshape(sums, [*self.members, -1, columns * self.width])

    def first_values(self, first: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        """Wide weights start at zero. Embeddings cannot, or their products would have no slope."""
        is_embedding = tf.range(self.row_size) % self.width < self.embedding_size
        noise = tf.random.stateless_uniform([count, self.row_size], [self.seed, first], -1.0, 1.0)
        squares = tf.where(is_embedding, _EMBEDDING_SQUARES, _FIRST_SQUARES)
        deviations = tf.where(is_embedding, _EMBEDDING_DEVIATION * 3**0.5, 0.0)
        return noise * deviations, tf.tile(squares[None], [count, 1])


def _on_its_server(op: Any) -> str:
    """So that the same rows of every table share a server."""
    shard = re.search(r"/part_(\d+)", op.name)
    return f"/job:ps/task:{shard[1]}" if shard else op.device


class Table(NamedTuple):
    """Consecutive rows in each shard. A checkpoint restores to any number of shards."""

    layout: Layout
    shards: tuple[tf.Variable, ...]

    @classmethod
    def zeros(cls, name: str, layout: Layout, servers: int = 0) -> "Table":
        count = min(servers, layout.rows)
        with tf.compat.v1.device(_on_its_server):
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
        """Each shard's first row, and its number of rows."""
        if len(self.shards) == 1:
            return [(0, self.layout.rows)]
        counts = [shard.shape[0] for shard in self.shards]
        return [(sum(counts[:place]), count) for place, count in enumerate(counts)]

    def shared_out(self, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each shard, which of these rows it has, and their numbers there."""
        found = []
        for first, count in self.spans():
            places = tf.cast(tf.where((rows >= first) & (rows < first + count))[:, 0], tf.int32)
            found.append((places, tf.gather(rows, places) - first))
        return found

    def read(self, rows: Tensor) -> Tensor:
        if len(self.shards) == 1:
            return tf.gather(self.shards[0], rows)
        parts, values = self.shared_out(rows), []
        for shard, (_, own) in zip(self.shards, parts, strict=True):
            with tf.device(shard.device):
                values.append(shard.sparse_read(own))
        return tf.dynamic_stitch([places for places, _ in parts], values)

    def pooled(self, bags: Sequence[Bag]) -> Tensor:
        rows = tf.size(bags[0].lengths)
        lookups = self.layout.lookups(bags, rows)
        distinct, places = tf.unique(lookups.rows)
        return self.layout.pooled(self.read(distinct), lookups._replace(rows=places), rows)

    def choose(self, takes_first: Tensor, first: "Table", second: "Table") -> Any:
        """Becomes a copy of one or the other."""
        each = tf.broadcast_to(tf.reshape(takes_first, [-1]), self.layout.members or [1])
        mask, copies = tf.repeat(each, self.layout.width), []
        for shard, *others in zip(self.shards, first.shards, second.shards, strict=True):
            with tf.device(shard.device):
                chosen = tf.where(mask, *(other.read_value() for other in others))
                copies.append(shard.assign(chosen, read_value=False))
        return tf.group(copies)


class Kept(NamedTuple):
    """The best tables so far and those to serve, which follow the choice of the other weights.

    Each choice is one truth, or one for each member. Without tables it does nothing.
    """

    newest: Table | None = None
    best: Table | None = None
    served: Table | None = None

    @classmethod
    def of(cls, newest: Table | None, has_best: bool) -> "Kept":
        if not newest:
            return cls()
        best = Table.zeros(BEST, newest.layout, len(newest.shards)) if has_best else newest
        return cls(newest, best, Table.zeros(SERVED, newest.layout, len(newest.shards)))

    def _choose(self, into: Table | None, takes_newest: Tensor) -> Any:
        if into and self.newest and self.best:
            return into.choose(takes_newest, self.newest, self.best)
        return tf.no_op()

    def remember(self, is_better: Tensor) -> Any:
        return self._choose(self.best, is_better)

    def serve(self, serves_newest: Tensor) -> Any:
        return self._choose(self.served, serves_newest)


class Learner(NamedTuple):
    """The tables in training. `begun` is the pass that they are in, or -1 before the first."""

    weights: Table
    squares: Table
    begun: tf.Variable
    first_values: FirstValues | None = None

    @classmethod
    def of(cls, layout: Layout, servers: int, first_values: FirstValues | None = None) -> "Learner":
        weights, squares = (Table.zeros(name, layout, servers) for name in (WEIGHTS, SQUARES))
        return cls(weights, squares, tf.Variable(-1, False, name="table_pass"), first_values)

    def begin(self, number: Tensor) -> Any:
        """Begins this pass, unless some trainer has."""

        def afresh() -> Tensor:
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
                noted = self.begun.assign(number, read_value=False)
            with tf.control_dependencies([noted]):
                return tf.constant(True)

        return tf.cond(number > self.begun.read_value(), afresh, lambda: tf.constant(False))

    def apply(self, rows: Tensor, gradient: Tensor) -> Any:
        """An Adagrad step (Duchi et al., 2011) for these rows, which must be distinct."""
        parts = [(rows, gradient)]
        if len(self.weights.shards) > 1:
            parts = [(own, tf.gather(gradient, at)) for at, own in self.weights.shared_out(rows)]
        updates = []
        for weights, squares, (own, slope) in zip(
            self.weights.shards, self.squares.shards, parts, strict=True
        ):
            with tf.device(weights.device):
                updates.append(
                    tf.raw_ops.ResourceSparseApplyAdagrad(
                        var=weights.handle, accum=squares.handle, lr=_RATE, grad=slope, indices=own
                    )
                )
        return tf.group(updates)


class Run(NamedTuple):
    """The tables' part in a run of steps. `passes` has each step's, or is None for a lone pass."""

    learner: Learner
    steps: Steps
    lanes: Tensor
    batch_size: Tensor
    passes: Tensor | None

    def read(self, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The step's distinct rows, their values, and `Layout.pooled`."""
        table, lookups = self.learner.weights, self.steps.take(step)
        rows, places = tf.unique(lookups.rows)
        begun = [] if self.passes is None else [self.learner.begin(tf.gather(self.passes, step))]
        with tf.control_dependencies(begun):
            values = table.read(rows)
        return rows, values, table.layout.pooled(values, lookups._replace(rows=places), self.lanes)

    def learn(self, gradient: tf.IndexedSlices, has_repeats: bool) -> Any:
        rows, values = gradient.indices, gradient.values
        if has_repeats:
            rows, places = tf.unique(rows)
            values = tf.math.unsorted_segment_sum(values, places, tf.size(rows))
        return self.learner.apply(rows, values * tf.cast(self.batch_size, tf.float32))
