"""What the network reads, and how a block of it is cut into steps and their parts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from estrata.columns.column import Bag


class Inputs(NamedTuple):
    """Every embedding is a weighted sum of a few table rows."""

    rows: tf.Tensor  # [terms, rows], as is `shares`.
    shares: tf.Tensor
    dense: tuple[tf.Tensor, ...]  # [rows, ...] each: the arrays, and any numbers not embedded.
    bags: tuple[Bag, ...] = ()  # For the sparse tables.

    def take(self, places: tf.Tensor) -> "Inputs":
        rows, shares = tf.gather(self.rows, places, axis=1), tf.gather(self.shares, places, axis=1)
        dense = tuple(tf.gather(values, places) for values in self.dense)
        return Inputs(rows, shares, dense, tuple(bag.take(places) for bag in self.bags))

    @property
    def row_axis(self) -> int:
        return 1

    def by_step(self, lanes: int) -> "Inputs":
        """With an axis of steps before that of the rows. The bags are left to the tables."""
        steps = tf.shape(self.rows)[1] // lanes
        rows, shares = (tf.reshape(x, [x.shape[0], steps, lanes]) for x in self[:2])
        return Inputs(rows, shares, tuple(by_step(values, lanes) for values in self.dense))

    def parts(self, step: tf.Tensor, sizes: Sequence[int]) -> list["Inputs"]:
        """One step of `by_step`, in parts of these sizes, or else whole."""
        rows, shares, dense, _ = self.take(step)
        pieces = cut(rows, sizes, 1), cut(shares, sizes, 1), _cut_each(dense, sizes)
        return [Inputs(*part) for part in zip(*pieces, strict=True)]


class _RowsFirst(Inputs):
    """Its `rows` and `shares` are [rows, terms]."""

    @property
    def row_axis(self) -> int:
        return 0


class HeldInputs(NamedTuple):
    """Some rows of `Inputs` that are all in memory. Their terms are copied only as a step begins.

    That spares a block's worth of copies, each too large for the processor's cache.
    """

    terms: tf.Tensor  # [every row, 2 * terms]: its `rows`, and then the bits of its `shares`.
    places: tf.Tensor
    dense: tuple[tf.Tensor, ...]
    bags: tuple[Bag, ...] = ()

    @classmethod
    def of(cls, inputs: Inputs) -> "HeldInputs":
        terms = tf.transpose(tf.concat([inputs.rows, tf.bitcast(inputs.shares, tf.int32)], 0))
        return cls(terms, tf.range(tf.shape(terms)[0]), inputs.dense, inputs.bags)

    def take(self, places: tf.Tensor) -> "HeldInputs":
        """From all the rows."""
        dense = tuple(tf.gather(values, places) for values in self.dense)
        return HeldInputs(self.terms, places, dense, tuple(bag.take(places) for bag in self.bags))

    def by_step(self, lanes: int) -> "HeldInputs":
        dense = tuple(by_step(values, lanes) for values in self.dense)
        return HeldInputs(self.terms, by_step(self.places, lanes), dense)

    def parts(self, step: tf.Tensor, sizes: Sequence[int]) -> list[Inputs]:
        found: list[Inputs] = []
        each = [tf.gather(values, step) for values in (self.places, *self.dense)]
        for places, *dense in _cut_each(each, sizes):
            rows, shares = tf.split(tf.gather(self.terms, places), 2, 1)
            found.append(_RowsFirst(rows, tf.bitcast(shares, tf.float32), tuple(dense)))
        return found


def by_step(values: tf.Tensor, lanes: int) -> tf.Tensor:
    return tf.reshape(values, [tf.shape(values)[0] // lanes, lanes, *values.shape[1:]])


def cut(values: tf.Tensor | None, sizes: Sequence[int], axis: int) -> list[Any]:
    if values is None or not sizes:
        return [values] * max(len(sizes), 1)
    return list(tf.split(values, sizes, axis))


def _cut_each(tensors: Sequence[tf.Tensor], sizes: Sequence[int]) -> list[tuple[tf.Tensor, ...]]:
    pieces = [cut(values, sizes, 0) for values in tensors]
    return [tuple(own[part] for own in pieces) for part in range(max(len(sizes), 1))]
