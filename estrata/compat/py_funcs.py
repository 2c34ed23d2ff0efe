"""Keeps a graph's Python functions on the outermost graph, as TensorFlow 2.15 did.

Newer ones keep each on the function that calls it, such as a `Dataset.map`'s, where estrata would
not find the data that an input holds.
"""

import functools
from typing import Any

_KEPT = "_py_funcs_used_in_graph"


def keep_on_the_outermost_graph(script_ops: Any) -> None:
    if not (add_py_func := getattr(script_ops, "_internal_py_func", None)):
        return  # TensorFlow must still load. `versions.check` names it.

    @functools.wraps(add_py_func)
    def add_and_keep(*arguments: Any, **named: Any) -> Any:
        import tensorflow as tf

        result = add_py_func(*arguments, **named)
        if not tf.compat.v1.executing_eagerly_outside_functions():  # That graph lives for ever.
            graph = inner = tf.compat.v1.get_default_graph()
            while hasattr(graph, "outer_graph"):
                graph = graph.outer_graph
            if graph is not inner:
                setattr(graph, _KEPT, getattr(graph, _KEPT, []) + getattr(inner, _KEPT, [])[-1:])
        return result

    script_ops._internal_py_func = add_and_keep
