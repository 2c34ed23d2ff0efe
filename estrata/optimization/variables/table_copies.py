"""Stops Grappler from copying a table for each sparse lookup.

Grappler turns a gather of distinct ids and their reduction into one reduction over the whole
variable. But once a variable is read or updated by rows, each read of the whole makes a copy. An
`EnsureShape` between the two ops hides the pattern, and changes no value.
"""

import tensorflow as tf

from estrata.optimization import switch
from estrata.optimization.editing import in_place_of, operations
from estrata.optimization.shapes import SEGMENT_REDUCTIONS

# Any update has a gradient, which reads by rows.
_BY_ROWS = ("Resource", "AssignAdd", "AssignSub")


def avoid_table_copies() -> None:
    for reduction in operations(*SEGMENT_REDUCTIONS):
        rows = reduction.inputs[0]
        gather = rows.op.inputs[0].op if rows.op.type == "Identity" else rows.op
        if gather.type != "ResourceGather" or not reduction.outputs[0].consumers():
            continue
        others = (op for op in gather.inputs[0].consumers() if op is not gather)
        if any(op.type.startswith(_BY_ROWS) for op in others):
            with in_place_of(reduction):
                reduction._update_input(0, tf.raw_ops.EnsureShape(input=rows, shape=rows.shape))
            switch.note("stopped copying whole tables")
