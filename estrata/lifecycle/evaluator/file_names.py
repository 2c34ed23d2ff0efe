"""The names of the files that an input reads, where its graph computes them."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from estrata.lifecycle.training import graphs
from estrata.lifecycle.training.input_graph import InputGraph, functions_called_by

_READER = re.compile(r"(TFRecord|TextLine|CSV|FixedLengthRecord)Dataset|ReaderRead|IO>")
_PYTHON = re.compile(r".*PyFunc")
# These pass a constant's strings on unchanged.
_COPYING = {"Const", "Identity", "Reshape", "Pack", "ConcatV2", "RandomShuffle", "MatchingFiles"}
_MAX_NAMES = 1000


def reads_files(graph: InputGraph) -> bool:
    return any(map(_READER.match, graph.op_types))


def _called_nodes(graph: InputGraph, node: Any) -> list[Any]:
    functions = [graph.functions[n] for n in functions_called_by(node) if n in graph.functions]
    return [inner for function in functions for inner in function.node_def]


def _runs(graph: InputGraph, node: Any, op_type: re.Pattern[str]) -> bool:
    """Whether a node is of the type, or calls a function that has such a node."""
    inside = _called_nodes(graph, node)
    return bool(op_type.match(node.op)) or any(_runs(graph, each, op_type) for each in inside)


def _computes_strings(graph: InputGraph, op: tf.Operation) -> bool:
    if any(tensor.dtype == tf.string for tensor in op.outputs):
        return op.type not in _COPYING
    is_dataset = "Dataset" in op.type
    return is_dataset and bool(_READER.match(op.type) or _called_nodes(graph, op.node_def))


def _name_inputs(graph: InputGraph) -> Iterator[tf.Tensor]:
    """The tensors and datasets that give readers their file names."""
    for op in graph.graph.get_operations():
        if op.type == "MatchingFiles":
            yield op.outputs[0]
        elif op.type.startswith("QueueEnqueueMany"):
            yield op.inputs[1]
        elif "Dataset" in op.type and op.inputs and _runs(graph, op.node_def, _READER):
            yield op.inputs[0]


def computed_names(graph: InputGraph) -> tuple[list[str], bool]:
    """The first file names that the graph computes, and whether Python code gives others."""
    computed, from_python = [], False
    for tensor in _name_inputs(graph):
        ops = graphs.upstream([tensor.op], through_control=False)
        if any(_computes_strings(graph, op) for op in ops):
            if any(_runs(graph, op.node_def, _PYTHON) for op in ops):
                from_python = True  # Running a generator could use it up.
            else:
                computed.append(tensor.name)
    return (_evaluate(graph, computed) if computed else []), from_python


def _evaluate(graph: InputGraph, tensor_names: list[str]) -> list[str]:
    """Runs tensors in a copy of the graph, since one more op would change the model's seeds."""
    values = []
    on_cpu = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    with tf.Graph().as_default(), tf.compat.v1.Session(config=on_cpu) as session:
        for tensor in tf.import_graph_def(graph.definition, return_elements=tensor_names):
            with contextlib.suppress(tf.errors.OpError):  # It ends, or needs a hook to start.
                for value in _values(session, tensor):
                    values.append(np.ravel(np.array(value, object)))
    return [os.fsdecode(x) for each in values for x in each if isinstance(x, bytes)]


def _values(session: graphs.Session, tensor: tf.Tensor) -> Iterator[Any]:
    """A tensor's value, or the first elements of a dataset that has strings."""
    if tensor.dtype != tf.variant:
        yield session.run(tensor)
        return
    attributes = tensor.op.node_def.attr
    types = attributes["Toutput_types" if "Toutput_types" in attributes else "output_types"]
    dtypes = [tf.as_dtype(each) for each in types.list.type] or [tf.string]  # A reader lists none.
    if tf.string in dtypes and tf.variant not in dtypes:
        specs = tuple(tf.TensorSpec(None, dtype) for dtype in dtypes)
        names = tf.data.experimental.from_variant(tensor, specs)
        iterator = tf.compat.v1.data.make_initializable_iterator(names)
        element = iterator.get_next()
        session.run(iterator.initializer)
        for _ in range(_MAX_NAMES):
            yield from session.run(element)
