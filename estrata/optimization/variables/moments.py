"""Stops Adam, and optimizers like it, from copying a table's moments three times in each step.

They decay a whole moment, assign it, add the gradient's rows to the variable, and read it again.
Once a variable is updated by rows, each of those reads and assignments makes a copy. Here the rows
are added before the assignment, by the same arithmetic. Exact where nothing reads the variable
between the two updates.
"""

import tensorflow as tf

from estrata.optimization import switch
from estrata.optimization.editing import in_place_of, operations, replace_control


def update_moments_whole() -> None:
    for scatter in operations("ResourceScatterAdd"):
        # In an optimizer's scope, so no program holds this op to run it by itself.
        if "/update_" not in scatter.name:
            continue
        for assign in scatter.control_inputs:
            if read := _read_for_decay(assign, scatter):
                _add_before_assigning(read, assign, scatter)


def _read_for_decay(assign: tf.Operation, scatter: tf.Operation) -> tf.Operation | None:
    """The read in `assign(moment, moment * decay)`, if only `scatter` follows the assignment."""
    handle, ids, rows = scatter.inputs
    if assign.type != "AssignVariableOp" or assign.inputs[0] is not handle:
        return None
    decayed = assign.inputs[1].op
    read = decayed.inputs[0].op if decayed.type == "Mul" else None
    if not read or read.type != "ReadVariableOp" or read.inputs[0] is not handle:
        return None
    is_by_rows = ids.shape.rank == 1 and rows.shape.rank == read.outputs[0].shape.rank
    # The read is going to wait for these, so they must not depend on it.
    awaited = [ids.op, rows.op, *(op for op in scatter.control_inputs if op is not assign)]
    if not is_by_rows or any(op._id > read._id for op in awaited):
        return None
    followers = scatter._control_outputs
    if not all(map(_is_unused_read, set(assign._control_outputs) - {scatter, *followers})):
        return None
    return read if followers and all(op.type == "ReadVariableOp" for op in followers) else None


def _is_unused_read(op: tf.Operation) -> bool:
    return op.type == "ReadVariableOp" and not (op.outputs[0].consumers() or op._control_outputs)


def _add_before_assigning(read: tf.Operation, assign: tf.Operation, scatter: tf.Operation) -> None:
    _, ids, rows = scatter.inputs
    others = [op for op in scatter.control_inputs if op is not assign]
    with in_place_of(assign), tf.control_dependencies(others):
        moment = tf.tensor_scatter_nd_add(assign.inputs[1], tf.expand_dims(ids, 1), rows)
    # An earlier read would undo what other trainers added in the meantime.
    read._add_control_input(rows.op)
    assign._update_input(1, moment)
    replace_control(scatter, assign)
    switch.note("stopped copying whole tables")
