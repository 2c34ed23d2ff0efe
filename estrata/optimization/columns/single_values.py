"""Looks up a column without SparseTensors, if it has at most one id in each row.

Filling the empty rows is then a `Select`. Every combiner of one embedding gives that embedding,
so combining is a gather, and its gradient adds the same rows in the same order. An empty row still
updates the default id with a zero gradient, which matters to FTRL.
"""

import tensorflow as tf

from estrata.optimization import switch
from estrata.optimization.columns.dense_ids import dense_ids
from estrata.optimization.columns.safe_lookups import NOTE, before_pruning
from estrata.optimization.editing import (
    bypass,
    constant,
    consumers,
    copy,
    in_place_of,
    operations,
    producer,
    replace,
    replace_control,
)
from estrata.optimization.shapes import SEGMENT_GRADIENTS, SEGMENT_REDUCTIONS, filled_rows


def keep_single_values_dense() -> None:
    for op in operations("SparseFillEmptyRows", "SparseToDense"):
        if op.type == "SparseToDense":
            _rewrite_indicator(op)
        else:
            _rewrite_lookup(op)


def _rewrite_indicator(to_dense: tf.Operation) -> None:
    indices, shape, values, default = to_dense.inputs
    sums = [
        (one_hot, total)
        for one_hot in consumers(to_dense.outputs[0], "OneHot")
        for total in consumers(one_hot.outputs[0], "Sum")
        if one_hot.get_attr("axis") == -1
        and constant(total.inputs[1]) == [-2]
        and not (total.get_attr("keep_dims") or total.control_inputs)
    ]
    with in_place_of(to_dense):
        dense = dense_ids(indices, values, shape) if sums else None
        if dense is None:
            return
        ids, is_missing = dense
        if is_missing is not None:
            ids = tf.raw_ops.SelectV2(condition=is_missing, t=default, e=ids)
    for one_hot, total in sums:
        replace(total.outputs[0], copy(one_hot, [ids, *one_hot.inputs[1:]]))
    switch.note(NOTE)


def _rewrite_lookup(fill: tf.Operation) -> None:
    unpruned = before_pruning(fill)
    indices, values = unpruned or fill.inputs[:2]
    with in_place_of(fill):
        dense = dense_ids(indices, values, fill.inputs[2])
        if dense is None:
            return
        ids, is_empty = dense
        if is_empty is None:
            for select in consumers(fill.outputs[2], "Select"):
                if select.inputs[0] is fill.outputs[2]:
                    bypass(select.outputs[0], select.inputs[2])
        else:
            if unpruned:
                is_empty = tf.logical_or(is_empty, ids < 0)
            ids = tf.raw_ops.SelectV2(condition=is_empty, t=fill.inputs[3], e=ids)
            replace(fill.outputs[2], is_empty)
    bypass(fill.outputs[1], ids)
    for column in consumers(fill.outputs[0], "StridedSlice"):
        if filled_rows(column.outputs[0]) is fill:
            _skip_combiner(column.outputs[0], ids)
    switch.note(NOTE)


def _skip_combiner(segment_ids: tf.Tensor, ids: tf.Tensor) -> None:
    """Rewrites the readers of `segment_ids`, which count from 0 with one id in each row."""
    readers = segment_ids.consumers()
    for op in consumers(segment_ids, *SEGMENT_REDUCTIONS, *SEGMENT_GRADIENTS):
        data = op.inputs[0]
        # Sums of shorter floats are rounded differently by the two kernels.
        if op.inputs[2] is not segment_ids or data.dtype not in (tf.float32, tf.float64):
            continue
        with in_place_of(op):
            if op.type in SEGMENT_GRADIENTS:
                result = tf.math.unsorted_segment_sum(data, op.inputs[1], op.inputs[3])
            elif gather := _gather_of_unique(op, ids):
                result = copy(gather, [gather.inputs[0], ids])
            else:
                result = tf.raw_ops.GatherV2(params=data, indices=op.inputs[1], axis=0)
        replace(op.outputs[0], result)
        replace_control(op, result.op)
        readers.remove(op)
    if readers:
        with in_place_of(segment_ids.op):
            replace(segment_ids, tf.range(tf.size(ids, out_type=segment_ids.dtype)))


def _gather_of_unique(reduction: tf.Operation, ids: tf.Tensor) -> tf.Operation | None:
    """The op that reads a row for each distinct id, unless that saves sending rows from a ps."""
    gather = producer(reduction.inputs[0], "ResourceGather")
    unique = producer(reduction.inputs[1], "Unique", output=1)
    if not (gather and unique) or gather.device != reduction.device or reduction.control_inputs:
        return None
    return gather if unique.inputs[0] is ids and gather.inputs[1] is unique.outputs[0] else None
