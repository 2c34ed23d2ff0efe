"""Runs `map(f).batch(n)` as `batch(n).map(f)`, with `f` vectorized.

It is exact because each op of `f` has a rule that gives each row the same bits, or fails. A batch
for which it fails goes through the original `f`, a record at a time, and so gives the original
error at the original step. A short last batch that is to be dropped goes that way too.
"""

import tensorflow as tf

from estrata.optimization.inputs import layouts, stages
from estrata.optimization.inputs.rows import Rows, attempt, for_each, traced
from estrata.optimization.inputs.values import (
    Dense,
    Ragged,
    Sparse,
    Value,
    as_dense,
    checked,
    constant,
    require,
)
from estrata.optimization.inputs.vectorize import Vectorizer


def _padded(value: Value, shape: tf.Tensor, padding: tf.Tensor) -> tf.Tensor:
    sizes = constant(shape)
    if isinstance(value, Dense):
        require(None not in value.shape and len(sizes) == len(value.shape))
        require(all(size in (-1, own) for size, own in zip(sizes, value.shape, strict=True)))
        return value.values
    require(isinstance(value, Ragged) and len(sizes) == 1)
    if sizes == [-1]:
        return value.tensor().to_tensor(padding)
    padded = value.tensor().to_tensor(padding, [None, *sizes])
    return checked(value.lengths() <= sizes[0], padded)


def _components(values: list[Value], batch: tf.Operation) -> list[tf.Tensor]:
    """The tensors that the batch stage would make of these rows."""
    if stages.kind(batch) == "PaddedBatch":
        shapes, paddings = batch.inputs[2:], batch.inputs[2 + len(values) :]
        return list(map(_padded, values, shapes, paddings))
    # One serialized matrix reads back as the same SparseTensor as a stack of serialized rows does.
    return [
        layouts.serialize(x.rows.tensor().to_sparse())
        if isinstance(x, Sparse)
        else as_dense(x).values
        for x in values
    ]


def rewrite(rows: Rows, batch: tf.Operation, reads_ahead: bool) -> tf.data.Dataset:
    """The dataset that the `batch` stage gives, once the pending maps are applied."""
    size, drops_remainder = stages.batch_size(batch), stages.drops_remainder(batch)
    require(drops_remainder is not None)
    specs = stages.specs(batch)

    def all_at_once(*tensors: tf.Tensor) -> tuple[tf.Tensor, ...]:
        vectorizer = Vectorizer()
        return vectorizer.keeping_errors(_components(rows.compute(tensors, vectorizer), batch))

    def batch_or_error(*tensors: tf.Tensor) -> tf.data.Dataset:
        count = tf.shape(tensors[0], tf.int64)[0] // size if drops_remainder else None
        original = rows.one_by_one(tensors)
        if batch.inputs[0].op not in rows.pending:
            original = stages.unfused(original)
        both = (attempt(tensors, all_at_once, count), stages.copy_onto(batch, original))
        first, second = (stages.declared(dataset, specs) for dataset in both)
        return first.concatenate(second).take(1, name=stages.OWN)

    row_specs = stages.specs(batch.inputs[0].op)
    if rows.pending or not all(spec.shape.is_fully_defined() for spec in row_specs):
        batches = for_each(rows.dataset.batch(size), batch_or_error, 1, reads_ahead)
    else:  # Nothing can fail.
        batches = rows.dataset.batch(size, drops_remainder).map(traced(all_at_once))
    batches = stages.declared(batches, specs)
    # Gathering takes less time than handing a batch from thread to thread.
    only_gathers = isinstance(rows.layout, layouts.Indices) and not rows.pending
    return batches.prefetch(2) if reads_ahead and not only_gathers else batches
