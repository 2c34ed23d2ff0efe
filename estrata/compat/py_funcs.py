"""Records a graph's Python functions on the outermost graph, as TensorFlow 2.15 did.

Newer versions record each on the inner function's graph, such as that of a `Dataset.map`. estrata
would not find it there when it looks for the data that an input holds.
"""

import functools
from typing import Any

_ATTRIBUTE = "_py_funcs_used_in_graph"


def keep_on_the_outermost_graph(script_ops: Any) -> None:
    if not (add_py_func := getattr(script_ops, "_internal_py_func", None)):
        return  # Let TensorFlow load. `versions.check` reports the missing name.

    @functools.wraps(add_py_func)
    def add_and_keep(*arguments: Any, **keywords: Any) -> Any:
        import tensorflow as tf

        result = add_py_func(*arguments, **keywords)
        # The eager context's graph is never freed, so functions recorded there would leak.
        if not tf.compat.v1.executing_eagerly_outside_functions():
            graph = inner = tf.compat.v1.get_default_graph()
            while hasattr(graph, "outer_graph"):
                graph = graph.outer_graph
            if graph is not inner:
                setattr(
                    graph,
                    _ATTRIBUTE,
                    getattr(graph, _ATTRIBUTE, []) + getattr(inner, _ATTRIBUTE, [])[-1:],
                )
        return result

    script_ops._internal_py_func = add_and_keep
