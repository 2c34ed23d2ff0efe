"""Trims what `safe_embedding_lookup_sparse` does before and after its lookup.

It drops negative ids, which is skipped where the ids are hashes. It zeroes the empty rows through
a mask tiled to the result's shape, where `Select` takes a flag for each row just as well.
"""

import tensorflow as tf

from estrata.optimization import switch
from estrata.optimization.editing import (
    bypass,
    constant,
    consumers,
    copy,
    operations,
    producer,
    replace,
)
from estrata.optimization.shapes import sizes

HASHES = ("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong")
NOTE = "shortened the lookups of feature columns"


def trim_safe_lookups() -> None:
    for fill in operations("SparseFillEmptyRows"):
        unpruned = before_pruning(fill)
        if unpruned and _are_hashes(unpruned[1]):
            for index, tensor in enumerate(unpruned):
                fill._update_input(index, tensor)
        _select_whole_rows(fill.outputs[2])


def before_pruning(fill: tf.Operation) -> tuple[tf.Tensor, tf.Tensor] | None:
    """The indices and ids that `fill` gets once the negative ids are dropped, if they are."""
    indices, ids = (producer(tensor, "GatherV2") for tensor in fill.inputs[:2])
    if not (indices and ids) or indices.inputs[1] is not ids.inputs[1]:
        return None
    if constant(indices.inputs[2]) != 0 or ids.inputs[0].shape.rank != 1:
        return None
    kept = producer(ids.inputs[1], "Reshape")
    where = kept and constant(kept.inputs[1]) == [-1] and producer(kept.inputs[0], "Where")
    test = where and producer(where.inputs[0], "GreaterEqual")
    if test and test.inputs[0] is ids.inputs[0] and constant(test.inputs[1]) == 0:
        return indices.inputs[0], ids.inputs[0]
    return None


def _are_hashes(ids: tf.Tensor) -> bool:
    cross = producer(ids, "SparseCross", output=1)
    # With no buckets, a cross is taken modulo the largest int64.
    return bool(cross.get_attr("hashed_output") if cross else producer(ids, *HASHES))


def _select_whole_rows(is_empty: tf.Tensor) -> None:
    for column in consumers(is_empty, "Reshape"):
        if constant(column.inputs[1]) != [-1, 1] or column.control_inputs:
            continue
        for tile in consumers(column.outputs[0], "Tile"):
            multiples = sizes(tile.inputs[1])
            if not multiples or multiples[0] != 1 or tile.control_inputs:
                continue
            for select in consumers(tile.outputs[0], "Select"):
                if select.inputs[0].op is tile and select.outputs[0].consumers():
                    for branch in select.inputs[1:]:
                        _reuse_zeros(branch)
                    replace(select.outputs[0], copy(select, [is_empty, *select.inputs[1:]]))
                    switch.note(NOTE)


def _reuse_zeros(tensor: tf.Tensor) -> None:
    if tensor.op.type == "ZerosLike" and producer(tensor.op.inputs[0], "ZerosLike"):
        bypass(tensor, tensor.op.inputs[0])
