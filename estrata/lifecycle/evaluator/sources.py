"""Where an input's rows come from: the files that its graph names, or the program's memory."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from estrata.lifecycle.training import graphs

_READER = re.compile(r"(TFRecord|TextLine|CSV|FixedLengthRecord)Dataset|ReaderRead|IO>")
_PYTHON = re.compile(r".*PyFunc")
# These pass names on as constants give them.
_COPYING = {"Const", "Identity", "Reshape", "Pack", "ConcatV2", "RandomShuffle", "MatchingFiles"}
_MOST_NAMES = 1000


class Sources:
    """Of the input that has just been built in the default graph."""

    def __init__(self) -> None:
        self.graph = tf.compat.v1.get_default_graph()
        self._definition = self.graph.as_graph_def()
        self._functions = {f.signature.name: f.node_def for f in self._definition.library.function}
        self.nodes = [*self._definition.node]
        self.function_nodes = [node for body in self._functions.values() for node in body]
        self.op_types = {node.op for node in (*self.nodes, *self.function_nodes)}
        self.reads_files = any(map(_READER.match, self.op_types))
        self.matches_files = any(each.startswith("MatchingFiles") for each in self.op_types)

    def constants(self) -> list[Any]:
        return [node for node in (*self.nodes, *self.function_nodes) if node.op == "Const"]

    def _called(self, node: Any) -> list[Any]:
        bodies = [self._functions.get(value.func.name, []) for value in node.attr.values()]
        return [inner for body in bodies for inner in body]

    def _runs(self, node: Any, op_type: re.Pattern[str]) -> bool:
        inside = self._called(node)
        return bool(op_type.match(node.op)) or any(self._runs(each, op_type) for each in inside)

    def _computes_text(self, op: tf.Operation) -> bool:
        if any(tensor.dtype == tf.string for tensor in op.outputs):
            return op.type not in _COPYING
        is_dataset = "Dataset" in op.type
        return is_dataset and bool(_READER.match(op.type) or self._called(op.node_def))

    def _name_inputs(self) -> Iterator[tf.Tensor]:
        """The tensors and datasets that give readers their file names."""
        for op in self.graph.get_operations():
            if op.type == "MatchingFiles":
                yield op.outputs[0]
            elif op.type.startswith("QueueEnqueueMany"):
                yield op.inputs[1]
            elif "Dataset" in op.type and op.inputs and self._runs(op.node_def, _READER):
                yield op.inputs[0]

    def computed_names(self) -> tuple[list[str], bool]:
        """The first file names that the graph computes, and whether Python code gives others."""
        computed, from_python = [], False
        for tensor in self._name_inputs() if self.reads_files else ():
            ops = graphs.upstream([tensor.op], through_control=False)
            if any(map(self._computes_text, ops)):
                if any(self._runs(op.node_def, _PYTHON) for op in ops):
                    from_python = True  # To run a generator may be to use it up.
                else:
                    computed.append(tensor.name)
        return (self._evaluated(computed) if computed else []), from_python

    def _evaluated(self, tensor_names: list[str]) -> list[str]:
        """In a copy of the graph, since one more op would change the seeds of the model's."""
        values = []
        on_cpu = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
        with tf.Graph().as_default(), tf.compat.v1.Session(config=on_cpu) as session:
            for tensor in tf.import_graph_def(self._definition, return_elements=tensor_names):
                with contextlib.suppress(tf.errors.OpError):  # It ends, or needs a hook to start.
                    for value in _values(session, tensor):
                        values.append(np.ravel(np.array(value, object)))
        return [os.fsdecode(x) for each in values for x in each if isinstance(x, bytes)]


def _values(session: graphs.Session, tensor: tf.Tensor) -> Iterator[Any]:
    if tensor.dtype != tf.variant:
        yield session.run(tensor)
        return
    attributes = tensor.op.node_def.attr
    types = attributes["Toutput_types" if "Toutput_types" in attributes else "output_types"]
    dtypes = [tf.as_dtype(each) for each in types.list.type] or [tf.string]  # Or it is a reader.
    if tf.string in dtypes and tf.variant not in dtypes:
        specs = tuple(tf.TensorSpec(None, dtype) for dtype in dtypes)
        names = tf.data.experimental.from_variant(tensor, specs)
        iterator = tf.compat.v1.data.make_initializable_iterator(names)
        element = iterator.get_next()
        session.run(iterator.initializer)
        for _ in range(_MOST_NAMES):
            yield from session.run(element)
