"""Keeps a feature dense if it has one value in each row.

A column turns such a feature into a SparseTensor without its missing values, maps the values to
ids, and fills the empty rows again. Here the missing values are mapped too, and then overwritten.
That is exact where the feature's shape is [batch, 1] and the mapping is made of elementwise ops
that cannot fail. Every combiner of one embedding gives that embedding, so combining is a gather.
"""

import tensorflow as tf

from estrata.optimization import switch
from estrata.optimization.columns.safe_lookups import HASHES, NOTE, before_pruning
from estrata.optimization.editing import (
    constant,
    consumers,
    copy,
    in_place_of,
    operations,
    producer,
    replace,
    source,
)
from estrata.optimization.shapes import SEGMENT_REDUCTIONS, dimensions, filled_rows, sizes

_ELEMENTWISE = {
    *HASHES,
    *("AsString", "Cast", "Identity", "Add", "AddV2", "Select", "SelectV2", "LogicalOr"),
    *("Equal", "NotEqual", "Less", "GreaterEqual"),
}
_GRADIENTS = tuple(f"{reduction}Grad" for reduction in SEGMENT_REDUCTIONS)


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
        dense = sums and _dense_column(indices, values, shape)
        if not dense:
            return
        is_missing, ids = dense
        ids = tf.raw_ops.SelectV2(condition=is_missing, t=default, e=ids)
    for one_hot, total in sums:
        replace(total.outputs[0], copy(one_hot, [ids, *one_hot.inputs[1:]]))
    switch.note(NOTE)


def _rewrite_lookup(fill: tf.Operation) -> None:
    unpruned = before_pruning(fill)
    indices, values = unpruned or fill.inputs[:2]
    with in_place_of(fill):
        dense = _dense_column(indices, values, fill.inputs[2])
        if dense is None:
            return
        is_empty, ids = dense
        if unpruned:
            is_empty = tf.logical_or(is_empty, ids < 0)
        ids = tf.raw_ops.SelectV2(condition=is_empty, t=fill.inputs[3], e=ids)
    replace(fill.outputs[1], ids)
    replace(fill.outputs[2], is_empty)
    for column in consumers(fill.outputs[0], "StridedSlice"):
        if filled_rows(column.outputs[0]) is fill:
            _skip_combiner(column.outputs[0], ids)
    switch.note(NOTE)


def _dense_column(
    indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor] | None:
    """For a SparseTensor made from one dense column: the missing rows, and a value for each row."""
    where = producer(indices, "Where")
    is_present = where and producer(where.inputs[0], "NotEqual")
    if not is_present:
        return None
    feature, missing = is_present.inputs
    if feature.shape.rank != 2 or feature.shape[1] != 1 or missing.shape.rank != 0:
        return None
    if sizes(shape) != dimensions(feature):
        return None
    expanded = producer(feature, "ExpandDims")
    if expanded and constant(expanded.inputs[1]) in (-1, 1):
        flat = expanded.inputs[0]
    else:
        flat = tf.reshape(feature, [-1])
    mapped: dict[str, tf.Tensor | None] = {
        op.outputs[0].name: flat
        for op in consumers(feature, "GatherNd")
        if source(op.inputs[1]).op is where and not op.control_inputs
    }
    every_value = _map_every_row(values, mapped)
    return None if every_value is None else (tf.raw_ops.Equal(x=flat, y=missing), every_value)


def _map_every_row(tensor: tf.Tensor, mapped: dict[str, tf.Tensor | None]) -> tf.Tensor | None:
    """Computes for every row what `tensor` holds for the rows that have a value."""
    tensor = source(tensor)
    if tensor.name not in mapped:
        op = tensor.op
        is_table = op.type == "LookupTableFindV2" and op.inputs[0].op.type == "HashTableV2"
        mapped[tensor.name] = None
        if op.type == "Fill":
            shape = producer(op.inputs[0], "Shape")
            like = shape and _map_every_row(shape.inputs[0], mapped)
            if like is not None:
                mapped[tensor.name] = copy(op, [copy(shape, [like]), op.inputs[1]])
        elif op.type in _ELEMENTWISE or is_table:
            inputs = [x if x.shape.rank == 0 else _map_every_row(x, mapped) for x in op.inputs]
            if tensor.shape.rank == 1 and all(x is not None for x in inputs):
                mapped[tensor.name] = copy(op, inputs)
    return mapped[tensor.name]


def _skip_combiner(segment_ids: tf.Tensor, ids: tf.Tensor) -> None:
    """Rewrites the readers of `segment_ids`, which count from 0 with one id in each row."""
    gradients = consumers(segment_ids, *_GRADIENTS)
    readers = segment_ids.consumers()
    for op in readers[:]:
        data = op.inputs[0]
        if op.type not in (*SEGMENT_REDUCTIONS, *_GRADIENTS) or op.inputs[2] is not segment_ids:
            continue
        # Sums of shorter floats are rounded differently by the two kernels.
        if data.dtype not in (tf.float32, tf.float64):
            continue
        with in_place_of(op):
            if op.type in _GRADIENTS:
                result = tf.math.unsorted_segment_sum(data, op.inputs[1], op.inputs[3])
            elif not gradients and (gather := _gather_of_unique(op, ids)):
                result = copy(gather, [gather.inputs[0], ids])
            else:
                result = tf.raw_ops.GatherV2(params=data, indices=op.inputs[1], axis=0)
        replace(op.outputs[0], result)
        readers.remove(op)
    if readers:
        with in_place_of(segment_ids.op):
            replace(segment_ids, tf.range(tf.size(ids, out_type=segment_ids.dtype)))


def _gather_of_unique(reduction: tf.Operation, ids: tf.Tensor) -> tf.Operation | None:
    """The op that reads a row for each distinct id, unless that saves sending rows from a ps."""
    gather = producer(reduction.inputs[0], "ResourceGather")
    unique = producer(reduction.inputs[1], "Unique", output=1)
    if not (gather and unique) or gather.device != reduction.device:
        return None
    return gather if unique.inputs[0] is ids and gather.inputs[1] is unique.outputs[0] else None
