"""The part of a graph that an `input_fn` has built, and the files that it reads."""

import collections
import contextlib
import os
import random
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata import storage

_READERS = re.compile(
    r"(TFRecord|TextLine|FixedLengthRecord|CSV|LMDB)Dataset(V\d)?|ReadFile|MatchingFiles(Dataset)?"
    r"|InitializeTableFromTextFile(V2)?"
)
# These get data from Python, a server or the session.
_EXTERNAL_DATA = re.compile(
    r"PyFunc|^Placeholder|^Generator|^Sql|^DataService|^Load|^Snapshot|^Restore|^Timestamp"
    r"|Queue|Reader|^RecordInput|^ImmutableConst|^Variable|^VarHandle|^IteratorFromString"
)
# These select or count strings, and compute no new one.
_SELECTING = re.compile(
    r"(Const|Identity|Reshape|Pack|Unpack|Concat|StridedSlice|Gather|ExpandDims|Squeeze|Shape|Size"
    r"|Maximum|RandomShuffle|MatchingFiles|\w+SeedGenerator|DummyMemoryCache)(V\d)?"
    r"|(Tensor|TensorSlice|Shuffle|ShuffleAndRepeat|Repeat|Shard|Take|Skip|Prefetch|Batch|Unbatch"
    r"|Options|Concatenate|Zip|Range|Cache|Filter|MatchingFiles|(Parallel|Flat)?Map"
    r"|(Legacy)?(Parallel)?Interleave)Dataset(V\d)?"
)
_NodeId = tuple[str, str]  # The function's name, or "" for the graph; and the node's name.


@contextlib.contextmanager
def scratch_graph() -> Iterator[tf.Graph]:
    """A new default graph for an extra call of an `input_fn`.

    Python's and NumPy's random states are restored after it, so a seeded script is not affected.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with tf.Graph().as_default() as graph:
            tf.compat.v1.train.create_global_step()
            yield graph
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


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


class ReaderOp(NamedTuple):
    """An operation that reads files, and the paths or patterns that it may be given."""

    type: str
    names: list[str]
    compression: str


def _node_id(scope: str, tensor: str) -> _NodeId:
    return scope, tensor.partition(":")[0]


class FileTracer:
    """Traces the files that an input reads back to the constants that name them.

    Attributes:
        readers: The ops that read files.
        are_known: Whether all its rows come from its constants and from those files.
    """

    def __init__(self, graph: InputGraph) -> None:
        self._results = {name: list(f.ret.values()) for name, f in graph.functions.items()}
        self._nodes = {("", node.name): node for node in graph.nodes}
        for name, function in graph.functions.items():
            self._nodes |= {(name, node.name): node for node in function.node_def}
        self._callers = collections.defaultdict(list)
        for node_id, node in self._nodes.items():
            for name in functions_called_by(node):
                self._callers[name].append(node_id)
        # An op that TensorFlow lacks comes from a plug-in, such as a reader of BigQuery or Kafka.
        self.are_known = all(
            hasattr(tf.raw_ops, op) and not _EXTERNAL_DATA.search(op) for op in graph.op_types
        )
        self.readers = [
            self._reader(node_id, node.op)
            for node_id, node in self._nodes.items()
            if _READERS.fullmatch(node.op)
        ]

    def _reader(self, node_id: _NodeId, op: str) -> ReaderOp:
        inputs = self._inputs(node_id)
        names = self._possible_strings(inputs[1 if op.startswith("InitializeTable") else 0])
        has_compression = op.startswith(("TFRecord", "TextLine", "CSV"))
        compressions = self._possible_strings(inputs[1]) if has_compression else []
        return ReaderOp(op, names, next((x for x in compressions if x in ("GZIP", "ZLIB")), ""))

    def _inputs(self, node_id: _NodeId) -> list[_NodeId]:
        return [_node_id(node_id[0], name) for name in self._nodes[node_id].input if name[0] != "^"]

    def _possible_strings(self, start: _NodeId) -> list[str]:
        """The string constants that can reach a tensor. Any other source clears `are_known`."""
        strings: list[str] = []
        seen, pending = set(), [start]
        while pending:
            if (node_id := pending.pop()) in seen:
                continue
            seen.add(node_id)
            node = self._nodes.get(node_id)
            if node is None and self._callers[node_id[0]]:  # An argument.
                pending += [x for caller in self._callers[node_id[0]] for x in self._inputs(caller)]
            elif node is None or not _SELECTING.fullmatch(node.op):
                self.are_known = False
            elif node.op == "Const":
                strings += map(os.fsdecode, node.attr["value"].tensor.string_val)
            else:
                pending += self._inputs(node_id)
                for name in functions_called_by(node) if node.op != "FilterDataset" else ():
                    pending += [_node_id(name, result) for result in self._results.get(name, [])]
        return strings


def matching_files(name: str) -> list[str]:
    """Expands a path or pattern by TensorFlow's rules, under which hidden files match too."""
    if not storage.is_safe_to_probe(name):
        return []
    name = name.removeprefix("file://")
    if not re.search(r"[*?\[]", name) or storage.exists(name):
        return [name]
    try:
        return sorted(tf.io.gfile.glob(name))
    except tf.errors.NotFoundError:
        return []
