"""How many rows to give a model at once: many for a table's, which is quicker; few for images."""

import itertools
import math
from typing import Any

CALL_BYTES = 32 << 20  # The most that a call's inputs, or any one of its tensors, should take.
_MIN_ROWS, _MAX_ROWS = 32, 8192
_OPEN_SIZE = 128  # Assumed for an axis whose size the graph leaves open, such as a text's length.
_VALUE_BYTES = 4


def rows_per_call(graph_def: Any) -> int:
    """Sizes calls by the graph's largest tensor, since a short text or JPEG can grow in a model.

    Args:
        graph_def: A `GraphDef` whose nodes have their `_output_shapes`.
    """
    functions = (function.node_def for function in graph_def.library.function)
    largest = 1
    for node in itertools.chain(graph_def.node, *functions):
        if "_output_shapes" in node.attr:
            for shape in node.attr["_output_shapes"].list.shape:
                sizes = [dim.size for dim in shape.dim]
                if -1 in sizes:  # One open axis is the batch's.
                    sizes.remove(-1)
                    largest = max(largest, math.prod(_OPEN_SIZE if n < 0 else n for n in sizes))
    return min(max(CALL_BYTES // (largest * _VALUE_BYTES), _MIN_ROWS), _MAX_ROWS)
