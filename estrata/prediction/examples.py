"""Finds the inputs of a signature that take serialized `tf.Example`s, and their features."""

import collections
import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from estrata.process.lazy import tf

_SEQUENCE_OPS = ("ParseSequenceExample", "ParseSequenceExampleV2", "ParseSingleSequenceExample")
_EXAMPLE_OPS = ("ParseExample", "ParseExampleV2", "ParseSingleExample")


class Feature(NamedTuple):
    """A feature that the graph parses. `shape` is per record, with -1 for a variable length."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = (-1,)
    is_required: bool = False

    @property
    def size(self) -> int | None:
        return None if -1 in self.shape else math.prod(self.shape)


Features: TypeAlias = dict[str, Feature]
_Nodes: TypeAlias = Mapping[str, Any]


def _node_name(tensor: str) -> str:
    return tensor.partition(":")[0]


def _data_inputs(node: Any) -> list[str]:
    return [_node_name(tensor) for tensor in node.input if not tensor.startswith("^")]


def _parsers(
    nodes: Sequence[Any], sources: list[str], functions: _Nodes
) -> Iterator[tuple[Any, _Nodes]]:
    """Yields each parse op that the sources flow into, with the nodes of its graph or function."""
    by_name = {node.name: node for node in nodes}
    consumers = collections.defaultdict(list)
    for node in nodes:
        for name in _data_inputs(node):
            consumers[name].append(node)
    reached, waiting = set(sources), collections.deque(sources)
    while waiting:
        source = waiting.popleft()
        for node in consumers[source]:
            if node.op in (*_EXAMPLE_OPS, *_SEQUENCE_OPS, "DecodeProtoV2"):
                yield node, by_name
                continue
            called = [node.op, *sorted(value.func.name for value in node.attr.values())]
            for function in [functions[name] for name in called if name in functions]:
                # Pair them from the end: a conditional's first input goes to neither branch.
                parameters = function.signature.input_arg
                pairs = zip(_data_inputs(node)[::-1], parameters[::-1], strict=False)
                arguments = [argument.name for given, argument in pairs if given == source]
                yield from _parsers(function.node_def, arguments, functions)
            # Follow only string outputs: no other can hold a record, and the graph may be large.
            if node.name not in reached and _may_give_text(node):
                reached.add(node.name)
                waiting.append(node.name)


def _may_give_text(node: Any) -> bool:
    text = tf.string.as_datatype_enum
    return any(value.type == text or text in value.list.type for value in node.attr.values())


def _constant(name: str, nodes: _Nodes) -> np.ndarray | None:
    node = nodes.get(name)
    if node and node.op == "Identity":
        return _constant(_data_inputs(node)[0], nodes)
    return tf.make_ndarray(node.attr["value"].tensor) if node and node.op == "Const" else None


def _keys_and_defaults(node: Any, nodes: _Nodes) -> tuple[list[Any], list[Any], list[str]]:
    """Returns the variable-length keys, the dense keys, and the dense keys' default nodes."""
    inputs, attr = _data_inputs(node), node.attr
    if node.op == "ParseSingleExample":
        return list(attr["sparse_keys"].list.s), list(attr["dense_keys"].list.s), inputs[1:]
    defaults_from = len(inputs) - len(attr["Tdense"].list.type)
    constants = [_constant(name, nodes) for name in inputs[2:defaults_from]]
    keys = [each.ravel().tolist() for each in constants if each is not None]
    if len(keys) < len(constants):
        raise LookupError("The keys are computed.")
    if node.op == "ParseExampleV2":
        sparse, dense, ragged = keys
        return sparse + ragged, dense, inputs[defaults_from:]
    flat, sparse_count = [key for (key,) in keys], attr["Nsparse"].i
    return flat[:sparse_count], flat[sparse_count:], inputs[defaults_from:]


def _dtype(enum: int) -> np.dtype[Any]:
    return np.dtype(tf.as_dtype(enum).as_numpy_dtype)


def _features(node: Any, nodes: _Nodes) -> Features:
    varying, dense, defaults = _keys_and_defaults(node, nodes)
    attr, features = node.attr, {}
    types = [*attr["sparse_types"].list.type, *attr["ragged_value_types"].list.type]
    for key, enum in zip(varying, types, strict=True):
        features[key.decode()] = Feature(_dtype(enum))
    for key, enum, shape, default in zip(
        dense, attr["Tdense"].list.type, attr["dense_shapes"].list.shape, defaults, strict=True
    ):
        sizes, value = tuple(dim.size for dim in shape.dim), _constant(default, nodes)
        is_required = -1 not in sizes and value is not None and not value.size
        features[key.decode()] = Feature(_dtype(enum), sizes, is_required)
    return features


def parsed_inputs(graph_def: Any, signature: Any) -> dict[str, Features | None]:
    """Returns the features of each input that takes records: None if the graph lists none."""
    functions = {function.signature.name: function for function in graph_def.library.function}
    parsed: dict[str, Features | None] = {}
    for alias, info in signature.inputs.items():
        if info.dtype != tf.string.as_datatype_enum:
            continue
        if not (parsers := list(_parsers(graph_def.node, [_node_name(info.name)], functions))):
            continue
        parsed[alias] = None
        if all(node.op in _EXAMPLE_OPS for node, _ in parsers):
            with contextlib.suppress(LookupError):
                parsed[alias] = _merged([_features(node, nodes) for node, nodes in parsers])
    return parsed


def _merged(by_parser: Sequence[Features]) -> Features:
    """Merges the features of several parse ops. If two parse one feature, the stricter wins."""
    merged: Features = {}
    for features in by_parser:
        for name, feature in features.items():
            merged[name] = max(merged.get(name, feature), feature, key=_strictness)
    return merged


def _strictness(feature: Feature) -> tuple[bool, bool, str]:
    return feature.is_required, feature.size is not None, feature.dtype.kind
