"""Builds, from the functions that a pipeline applies to one record, their like for many records."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import function_def_to_graph

from estrata.optimization.inputs import arrays, elementwise, parsing, stages
from estrata.optimization.inputs.values import (
    Dense,
    Ragged,
    Sparse,
    Value,
    copy_op,
    for_each_row,
    is_shared,
    require,
)

_RULES = elementwise.RULES | arrays.RULES | parsing.RULES
# A larger row costs more than the calls that are saved, and a batch of them leaves the CPU's cache.
MAX_ROW_ELEMENTS = 1 << 14


def is_stateless(stage: tf.Operation) -> bool:
    return _is_stateless(stages.function_name(stage))


def _is_stateless(name: str) -> bool:
    return all(
        _is_stateless(node.attr["f"].func.name)
        if node.op in stages.CALLS
        else not stages.has_state(node.op)
        for node in stages.definition(name).node_def
    )


class Vectorizer:
    """Applies the functions of stages to many rows, in the default graph."""

    def __init__(self) -> None:
        self._computed: list[tf.Tensor] = []

    def apply(self, stage: tf.Operation, rows: Sequence[Value]) -> list[Value]:
        """The results of a map's function, or of a filter's."""
        results = self._call(stages.function_name(stage), [*rows, *stages.captures(stage)])
        results = [for_each_row(result, rows) for result in results]
        require(all(isinstance(result, Dense | Ragged | Sparse) for result in results))
        if stages.kind(stage) == "Filter":
            return results
        first_axis = int(stages.kind(stage) == "MapAndBatch")
        shapes = [spec.shape[first_axis:] for spec in stages.specs(stage)]
        return list(map(arrays.with_shape, results, shapes))

    def keeping_errors(self, outputs: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
        """Makes the outputs wait for results that they do not use, since those may fail."""
        used = stages.upstream(outputs)
        if unused := [tensor for tensor in self._computed if tensor.op not in used]:
            with tf.control_dependencies([tf.raw_ops.Assert(condition=True, data=unused)]):
                return (tf.identity(outputs[0]), *outputs[1:])
        return tuple(outputs)

    def _call(self, name: str, arguments: Sequence[Value]) -> list[Value]:
        body = function_def_to_graph.function_def_to_graph(stages.definition(name))
        known = {x.op: [value] for x, value in zip(body.inputs, arguments, strict=True)}

        def outputs(op: tf.Operation) -> list[Value]:
            if op not in known:
                for earlier in op.control_inputs:
                    outputs(earlier)
                pieces = parsing.split_pieces(op.outputs[0]) if op.outputs else None
                if pieces is None:
                    known[op] = self._convert(op, [value(x) for x in op.inputs])
                else:
                    known[op] = [value(pieces)]
            return known[op]

        def value(tensor: tf.Tensor) -> Value:
            result = outputs(tensor.op)[tensor.value_index]
            require(result is not None)
            return result

        return [value(tensor) for tensor in body.outputs]

    def _convert(self, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        if op.type in stages.CALLS:
            return self._call(op.get_attr("f").name, inputs)
        if op.type in stages.LOOKUPS:  # Other tables may change while the input is read.
            require(is_shared(inputs[0]) and inputs[0].op.type == "HashTableV2")
        if op.type == "NoOp":
            return []
        if is_shared(*inputs):
            require(not any(x.HasField("func") for x in op.node_def.attr.values()))
            return inputs if op.type == "Identity" else copy_op(op, inputs)
        require(op.type in _RULES)
        result: Any = _RULES[op.type](op, *inputs)
        results = result if isinstance(result, list) else [result]
        for each in results:
            if isinstance(each, Dense):
                require(np.prod([size or 1 for size in each.shape]) <= MAX_ROW_ELEMENTS)
            if isinstance(each, Dense | Ragged):
                self._computed.append(each.values)
        return results
