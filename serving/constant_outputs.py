"""The outputs of a signature that do not depend on its inputs' values, such as class names."""

from collections.abc import Mapping, Sequence
from typing import Any

_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")


def _sources(nodes: Sequence[Any], tensor: str, functions: Mapping[str, Any]) -> set[str]:
    """The names of the nodes and arguments whose values flow into a tensor."""
    by_name = {node.name: node for node in nodes}
    seen, waiting = {tensor}, [tensor]
    while waiting:
        name, *port = waiting.pop().split(":")
        node = by_name.get(name)
        if node is None or node.op in _SHAPE_OPS:
            continue
        inputs = [each for each in node.input if not each.startswith("^")]
        if node.op in _CALL_OPS:
            function = functions[node.attr["f"].func.name]
            output = function.signature.output_arg[int(port[-1]) if port else 0]
            inner = _sources(function.node_def, function.ret[output.name], functions)
            pairs = zip(inputs, function.signature.input_arg, strict=True)
            inputs = [given for given, argument in pairs if argument.name in inner]
        waiting += set(inputs) - seen
        seen.update(inputs)
    return {each.partition(":")[0] for each in seen}


def constant_outputs(graph_def: Any, signature: Any) -> list[str]:
    """Such an output may still be tiled to the number of rows."""
    functions = {function.signature.name: function for function in graph_def.library.function}
    inputs = {info.name.partition(":")[0] for info in signature.inputs.values()}
    return [
        alias
        for alias, info in sorted(signature.outputs.items())
        if info.name and not inputs & _sources(graph_def.node, info.name, functions)
    ]
