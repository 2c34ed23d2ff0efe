"""The part of a graph that an `input_fn` has built."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf


def functions_called_by(node: Any) -> Iterator[str]:
    for value in node.attr.values():
        yield from (function.name for function in (value.func, *value.list.func) if function.name)


class InputGraph:
    """The nodes and functions of the default graph, or only those added since an `earlier` one.

    Attributes:
        nodes: The top-level `NodeDef`s.
        functions: The `FunctionDef`s by name, such as those given to `Dataset.map`.
        function_nodes: The `NodeDef`s inside those functions.
        op_types: The op types of both kinds of node.
    """

    def __init__(self, earlier: "InputGraph | None" = None) -> None:
        self.graph = tf.compat.v1.get_default_graph()
        self.definition = self.graph.as_graph_def()
        first = len(earlier.nodes) if earlier else 0
        self.nodes: list[Any] = [op.node_def for op in self.graph.get_operations()[first:]]
        self.functions: dict[str, Any] = {
            function.signature.name: function
            for function in self.definition.library.function
            if not earlier or function.signature.name not in earlier.functions
        }
        self.function_nodes = [node for f in self.functions.values() for node in f.node_def]
        self.op_types = {node.op for node in (*self.nodes, *self.function_nodes)}
        self.placeholders = [f"{node.name}:0" for node in self.nodes if node.op == "Placeholder"]

    def python_objects(self, input_fn: Callable[..., Any]) -> list[Any]:
        """The Python objects that give the input rows while it runs."""
        return [
            *getattr(self.graph, "_py_funcs_used_in_graph", []),
            *self.graph.get_collection(tf.compat.v1.GraphKeys.QUEUE_RUNNERS),
            *([input_fn] if self.placeholders else []),  # A hook will feed its data.
        ]
