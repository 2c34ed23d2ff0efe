"""The network's inputs, and how a block of rows is split into steps and a step into parts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from estrata.columns.column import RaggedIds


class Inputs(NamedTuple):
    """Encoded examples. An embedding is a sum of terms: a table row times a coefficient."""

    rows: tf.Tensor  # [terms, examples]: rows of the embedding table.
    coefficients: tf.Tensor  # [terms, examples]
    dense: tuple[tf.Tensor, ...]  # [examples, ...] each: the arrays, and any numbers not embedded.
    bags: tuple[RaggedIds, ...] = ()  # For the sparse tables.

    def take(self, indices: tf.Tensor) -> "Inputs":
        rows, coefficients = (tf.gather(x, indices, axis=1) for x in self[:2])
        return Inputs(rows, coefficients, *_take_dense_and_bags(self, indices))

    def by_step(self, batch_rows: int) -> "Inputs":
        """Splits the examples axis into [steps, batch_rows]. `tables.Layout` splits the bags."""
        steps = tf.shape(self.rows)[1] // batch_rows
        rows, coefficients = (tf.reshape(x, [x.shape[0], steps, batch_rows]) for x in self[:2])
        return Inputs(rows, coefficients, tuple(by_step(x, batch_rows) for x in self.dense))

    def parts(self, step: tf.Tensor, sizes: Sequence[int]) -> list["Inputs"]:
        """Returns one step of `by_step`, in parts of these sizes. With no sizes, in one part."""
        rows, coefficients, dense, _ = self.take(step)
        pieces = split(rows, sizes, 1), split(coefficients, sizes, 1), _split_each(dense, sizes)
        return [Inputs(*part) for part in zip(*pieces, strict=True)]


class TransposedInputs(Inputs):
    """`Inputs` whose `rows` and `coefficients` are [examples, terms]."""


class CachedInputs(NamedTuple):
    """A selection from `Inputs` that are all in memory. Terms are gathered one step at a time.

    Gathering a whole block's terms at once would overflow the processor's cache.
    """

    terms: tf.Tensor  # [all examples, 2 * terms]: `rows`, and then the bits of `coefficients`.
    indices: tf.Tensor  # The selected examples.
    dense: tuple[tf.Tensor, ...]
    bags: tuple[RaggedIds, ...] = ()

    @classmethod
    def from_inputs(cls, inputs: Inputs) -> "CachedInputs":
        bits = tf.bitcast(inputs.coefficients, tf.int32)
        terms = tf.transpose(tf.concat([inputs.rows, bits], 0))
        return cls(terms, tf.range(tf.shape(terms)[0]), inputs.dense, inputs.bags)

    def take(self, indices: tf.Tensor) -> "CachedInputs":
        """Selects examples from the result of `from_inputs`."""
        return CachedInputs(self.terms, indices, *_take_dense_and_bags(self, indices))

    def by_step(self, batch_rows: int) -> "CachedInputs":
        dense = tuple(by_step(values, batch_rows) for values in self.dense)
        return CachedInputs(self.terms, by_step(self.indices, batch_rows), dense)

    def parts(self, step: tf.Tensor, sizes: Sequence[int]) -> list[Inputs]:
        parts: list[Inputs] = []
        batch = [tf.gather(values, step) for values in (self.indices, *self.dense)]
        for indices, *dense in _split_each(batch, sizes):
            rows, bits = tf.split(tf.gather(self.terms, indices), 2, 1)
            parts.append(TransposedInputs(rows, tf.bitcast(bits, tf.float32), tuple(dense)))
        return parts


def _take_dense_and_bags(inputs: Inputs | CachedInputs, indices: tf.Tensor) -> tuple[Any, Any]:
    dense = tuple(tf.gather(values, indices) for values in inputs.dense)
    return dense, tuple(bag.take(indices) for bag in inputs.bags)


def by_step(values: tf.Tensor, batch_rows: int) -> tf.Tensor:
    """Reshapes [examples, ...] to [steps, batch_rows, ...]."""
    return tf.reshape(values, [tf.shape(values)[0] // batch_rows, batch_rows, *values.shape[1:]])


def split(values: tf.Tensor | None, sizes: Sequence[int], axis: int) -> list[Any]:
    """Like `tf.split`, but empty `sizes` gives one part, and None gives None for each part."""
    if values is None or not sizes:
        return [values] * max(len(sizes), 1)
    return list(tf.split(values, sizes, axis))


def _split_each(tensors: Sequence[tf.Tensor], sizes: Sequence[int]) -> list[tuple[tf.Tensor, ...]]:
    pieces = [split(values, sizes, 0) for values in tensors]
    return [tuple(each[part] for each in pieces) for part in range(max(len(sizes), 1))]
