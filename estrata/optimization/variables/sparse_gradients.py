"""Shortens the way from a lookup's gradient to the table's update.

A gather's gradient is reshaped to a row for each id, which it already has if the ids are a vector.
An optimizer then sums the rows of equal ids, which changes nothing if the lookup has made its ids
distinct. Either way the update gets the same rows, in the same order.
"""

import tensorflow as tf

from estrata.optimization import switch
from estrata.optimization.editing import (
    bypass,
    consumers,
    in_place_of,
    operations,
    producer,
    replace,
)
from estrata.optimization.shapes import SEGMENT_GRADIENTS, SEGMENT_REDUCTIONS

_SORTED_GRADIENTS = tuple(f"SparseSegment{name}GradV2" for name in ("Sum", "Mean", "SqrtN"))


def count_distinct_ids() -> None:
    """A combiner's gradient has a row for each distinct id: counts those, not the rows read."""
    for gradient in operations(*SEGMENT_GRADIENTS):
        _, positions, segment_ids, count = gradient.inputs
        unique = producer(positions, "Unique", output=1)
        for reduction in consumers(positions, *SEGMENT_REDUCTIONS):
            rows = reduction.inputs[0]
            gather = producer(rows, "ResourceGather", "GatherV2")
            if not (unique and gather) or gather.inputs[1] is not unique.outputs[0]:
                continue
            if (
                reduction.inputs[2] is segment_ids
                and _gathers_rows(gather)
                and _is_length(count, rows)
            ):
                # The table must still be read before it is updated.
                gradient._add_control_input(reduction)
                with in_place_of(count.op):
                    replace(count, tf.raw_ops.Size(input=unique.outputs[0], out_type=count.dtype))


def shorten_sparse_gradients() -> None:
    for size in operations("Size"):
        _skip_reshapes(size)
    for unique in operations("Unique"):
        _skip_summing(unique)


def _skip_reshapes(size: tf.Operation) -> None:
    """`size` may count the ids, in the gradient of a gather."""
    ids, scope = size.inputs[0], size.name.removesuffix("Size")
    if not scope.endswith("_grad/") or ids.shape.rank != 1:
        return
    gathers = consumers(ids, "ResourceGather", "GatherV2")
    if not any(scope.endswith(f"/{op.name}_grad/") and _gathers_rows(op) for op in gathers):
        return
    for count in consumers(size.outputs[0], "ExpandDims"):
        for shape in (count, *consumers(count.outputs[0], "ConcatV2")):
            for reshape in consumers(shape.outputs[0], "Reshape"):
                bypass(reshape.outputs[0], reshape.inputs[0])
                switch.note("shortened the updates of embeddings")


def _gathers_rows(gather: tf.Operation) -> bool:
    by_rows = gather.type == "ResourceGather" or tf.get_static_value(gather.inputs[2]) == 0
    return by_rows and gather.get_attr("batch_dims") == 0


def _skip_summing(unique: tf.Operation) -> None:
    ids, (distinct, positions) = unique.inputs[0], unique.outputs
    for total in consumers(positions, "UnsortedSegmentSum"):
        rows, segments, count = total.inputs
        if segments is not positions or not _is_length(count, distinct):
            continue
        if _are_distinct(ids):
            bypass(total.outputs[0], rows)
            bypass(distinct, ids)
        else:
            with in_place_of(count.op):
                replace(count, tf.raw_ops.Size(input=distinct, out_type=count.dtype))


def _is_length(count: tf.Tensor, tensor: tf.Tensor) -> bool:
    """Whether `count` is `tf.shape(tensor)[0]`."""
    if count.op.type != "StridedSlice" or count.shape.rank != 0:
        return False
    shape, begin = count.op.inputs[0].op, count.op.inputs[1].op
    if shape.type != "Shape" or shape.inputs[0] is not tensor or begin.type != "Const":
        return False
    return bool(tf.get_static_value(begin.outputs[0]) == [0])


def _are_distinct(ids: tf.Tensor) -> bool:
    while ids.op.type in ("Identity", "Reshape"):
        ids = ids.op.inputs[0]
    if ids.op.type == "Unique":
        return ids.value_index == 0
    return ids.op.type in _SORTED_GRADIENTS and ids.value_index == 1
