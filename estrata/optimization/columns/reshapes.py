"""Skips the reshapes that change nothing, and so the ops that compute their shapes.

Exact where the new shape is computed from the old one and is provably the same. A gradient has its
tensor's shape, so reshaping it back changes nothing either.
"""

import tensorflow as tf

from estrata.optimization.editing import bypass, operations, producer
from estrata.optimization.shapes import SEGMENT_REDUCTIONS, dimensions, keeps_shape, sizes

_GRADIENT = "_grad/Reshape"
# The ops that end a column. Elsewhere, one reshape fewer could let Grappler regroup a sum.
_COLUMNS = (*SEGMENT_REDUCTIONS, "Select", "Sum", "Cast", "ExpandDims", "IteratorGetNext")


def skip_idle_reshapes() -> None:
    is_idle: dict[str, bool] = {}
    for op in operations("SparseReshape", "Reshape"):
        if op.type == "SparseReshape":
            indices, shape, new_shape = op.inputs
            if keeps_shape(sizes(shape), sizes(new_shape)):
                bypass(op.outputs[0], indices)
                bypass(op.outputs[1], shape)
            continue
        is_idle[op.name] = _keeps_shape(op) or _undoes_idle_reshape(op, is_idle)
        if is_idle[op.name]:
            bypass(op.outputs[0], op.inputs[0])


def _keeps_shape(reshape: tf.Operation) -> bool:
    """A reshape to a constant shape is left to Grappler."""
    tensor, new_shape = reshape.inputs
    is_computed = producer(new_shape, "Pack", "ConcatV2") is not None
    return (
        is_computed
        and tensor.op.type in _COLUMNS
        and keeps_shape(dimensions(tensor), sizes(new_shape))
    )


def _undoes_idle_reshape(reshape: tf.Operation, is_idle: dict[str, bool]) -> bool:
    """A gradient is named after its op, within a scope of any depth."""
    if not reshape.name.endswith(_GRADIENT):
        return False
    if reshape.inputs[0].shape.rank != reshape.outputs[0].shape.rank:
        return False
    parts = reshape.name.removesuffix(_GRADIENT).split("/")
    names = ("/".join(parts[start:]) for start in range(1, len(parts)))
    return next((is_idle[name] for name in names if name in is_idle), False)
