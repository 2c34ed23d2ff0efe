"""Lets the tables on one device share the arithmetic on an optimizer's hyperparameters.

Keras's FTRL repeats it for each table, colocated with that table, which keeps Grappler from merging
the copies. Only the colocation is dropped: each op keeps its device, and computes a scalar.
"""

import tensorflow as tf

from estrata.optimization.editing import operations


def share_hyperparameters() -> None:
    for update in operations("ResourceSparseApplyFtrl", "ResourceSparseApplyFtrlV2"):
        for tensor in update.inputs:
            _drop_colocation(tensor)


def _drop_colocation(tensor: tf.Tensor) -> None:
    if tensor.op.type in ("AddV2", "Mul", "RealDiv", "Const") and tensor.shape.rank == 0:
        tensor.op._clear_attr("_class")
        for operand in tensor.op.inputs:
            _drop_colocation(operand)
