"""Rows on their way to a batch, and the way back to the original functions for a bad record."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from estrata.optimization.inputs import stages
from estrata.optimization.inputs.layouts import Layout
from estrata.optimization.inputs.values import Value
from estrata.optimization.inputs.vectorize import Vectorizer

_MAX_WORKERS = 8
_CORES_PER_WORKER = 3


def traced(function: Callable[..., Any]) -> Any:
    """AutoGraph would take longer than all the rest of the rewrite."""
    return tf.autograph.experimental.do_not_convert(function)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A dataset of single rows, and the maps that have been put off and must still be applied.

    Attributes:
        has_flag: Whether each element ends in a filter's verdict, which the layout does not hold.
    """

    dataset: tf.data.Dataset
    layout: Layout
    pending: tuple[tf.Operation, ...] = ()
    has_flag: bool = False

    def compute(self, tensors: Sequence[tf.Tensor], vectorizer: Vectorizer) -> list[Value]:
        """Applies the pending maps to a batch of the dataset's elements."""
        values = self.layout.unpack(tensors[: len(tensors) - self.has_flag])
        for stage in self.pending:
            values = vectorizer.apply(stage, values)
        return values

    def one_by_one(self, tensors: Sequence[tf.Tensor]) -> tf.data.Dataset:
        """Applies them to such a batch as they were written, except one that also batches."""
        kept = tuple(tensors[: len(tensors) - self.has_flag])
        dataset = tf.data.Dataset.from_tensor_slices(kept)
        if type(self.layout) is not Layout:
            dataset = dataset.map(traced(lambda *row: self.layout.unpack_one(row)))
        for stage in self.pending:
            if stages.kind(stage) not in stages.BATCHES:
                dataset = stages.copy_onto(stage, dataset)
        return dataset


def attempt(
    tensors: Sequence[tf.Tensor], function: Callable[..., Any], count: tf.Tensor | None = None
) -> tf.data.Dataset:
    """A dataset of the function's one result, or of nothing if it fails or `count` is 0."""
    dataset = tf.data.Dataset.from_tensors(tuple(tensors))
    dataset = dataset if count is None else dataset.take(count, name=stages.OWN)
    return dataset.map(traced(function)).ignore_errors()


def workers() -> int:
    """How many batches are worked on at once. `tf.data` ran the original maps in parallel too."""
    return min((os.cpu_count() or 1) // _CORES_PER_WORKER, _MAX_WORKERS)


def for_each(
    batches: tf.data.Dataset, function: Callable[..., Any], results: int, reads_ahead: bool
) -> tf.data.Dataset:
    """A `flat_map` of a function that gives this many results for each batch but the last."""
    if reads_ahead and (count := workers()) > 1:
        return batches.interleave(traced(function), count, results, count, deterministic=True)
    return batches.flat_map(traced(function))
