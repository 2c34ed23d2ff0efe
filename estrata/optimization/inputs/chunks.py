"""Runs maps and a filter on a chunk of records at a time, and passes the rows on one by one.

This is for a map that must stay where it is. Were it moved past a shuffle, a bad record would fail
at a later step, and the buffer would hold whole records, which may be far larger than their rows.

It is exact as `batch_first` is: a chunk for which the vectorized functions fail goes through the
original ones. It reads up to a chunk ahead, so the input must be one that `can_read_ahead`. A
reader's own error, as for a file that is cut short, may therefore come one step earlier.
"""

import tensorflow as tf

from estrata.optimization.inputs import stages
from estrata.optimization.inputs.layouts import Layout, Packed
from estrata.optimization.inputs.rows import Rows, attempt, for_each, traced
from estrata.optimization.inputs.values import Dense, require
from estrata.optimization.inputs.vectorize import Vectorizer


def rewrite(rows: Rows, size: int, packs: bool, keep: tf.Operation | None = None) -> Rows:
    """Applies the pending maps, and then the filter `keep`.

    Unless it `packs` them, the rows are left as the pipeline wrote them.
    """
    layout = Layout()

    def all_at_once(*tensors: tf.Tensor) -> tuple[tf.Tensor, ...]:
        nonlocal layout
        vectorizer = Vectorizer()
        values = rows.compute(tensors, vectorizer)
        layout = Packed(values) if packs else layout
        flags = vectorizer.apply(keep, values) if keep else []
        require(all(isinstance(flag, Dense) and flag.shape == [] for flag in flags))
        return vectorizer.keeping_errors([*layout.pack(values), *(flag.values for flag in flags)])

    def pack_one(*row: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return (*layout.pack_one(row), *([tf.constant(True)] if keep else []))

    def rows_or_error(*tensors: tf.Tensor) -> tf.data.Dataset:
        first = stages.unbatched(attempt(tensors, all_at_once))
        original = rows.one_by_one(tensors)
        original = stages.copy_onto(keep, original) if keep else original
        second = stages.declared(original.map(traced(pack_one)), first.element_spec)
        return first.concatenate(second).take(tf.shape(tensors[0], tf.int64)[0], name=stages.OWN)

    dataset = for_each(rows.dataset.batch(size), rows_or_error, size, reads_ahead=not keep)
    if keep:  # `tf.data` calls no function that only returns an argument.
        dataset = dataset.filter(traced(lambda *row: row[-1]))
    return Rows(dataset, layout, has_flag=keep is not None)
