"""Skips the reshapes that change nothing, and so the ops that compute their shapes.

Exact where the new shape is computed from the old one and is provably the same. A reshape to a
constant shape is left to Grappler.
"""

import tensorflow as tf

from estrata.optimization.editing import bypass, consumers, operations, producer
from estrata.optimization.shapes import dimensions, keeps_shape, sizes


def skip_idle_reshapes() -> None:
    for op in operations("SparseReshape", "Reshape"):
        if op.type == "SparseReshape":
            indices, shape, new_shape = op.inputs
            if keeps_shape(sizes(shape), sizes(new_shape)):
                bypass(op.outputs[0], indices)
                bypass(op.outputs[1], shape)
        elif producer(op.inputs[1], "Pack", "ConcatV2"):
            tensor, new_shape = op.inputs
            if keeps_shape(dimensions(tensor), sizes(new_shape)):
                bypass(op.outputs[0], tensor)
                _skip_gradient(op, tensor)


def _skip_gradient(reshape: tf.Operation, tensor: tf.Tensor) -> None:
    """A gradient has its tensor's shape, so reshaping it back changes nothing either."""
    for shape in consumers(tensor, "Shape"):
        for op in consumers(shape.outputs[0], "Reshape"):
            if op.name.endswith(f"/{reshape.name}_grad/Reshape") and not shape.control_inputs:
                bypass(op.outputs[0], op.inputs[0])
