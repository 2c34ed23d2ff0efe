"""Where the rows of an input come from, as far as its graph shows."""

import collections
import os
import re
from typing import Any, NamedTuple

import tensorflow as tf

from estrata import storage
from estrata.lifecycle.training.input_graph import InputGraph, functions_called_by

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


class Reader(NamedTuple):
    """An operation that reads files, and the paths or patterns that it may be given."""

    type: str
    names: list[str]
    compression: str


def _node_id(scope: str, tensor: str) -> _NodeId:
    return scope, tensor.partition(":")[0]


class Sources:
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
            self._reader(scope, node)
            for (scope, _), node in self._nodes.items()
            if _READERS.fullmatch(node.op)
        ]

    def _reader(self, scope: str, node: Any) -> Reader:
        names = self._possible_strings(
            _node_id(scope, node.input[node.op.startswith("InitializeTable")])
        )
        has_compression = node.op.startswith(("TFRecord", "TextLine", "CSV"))
        compressions = (
            self._possible_strings(_node_id(scope, node.input[1])) if has_compression else []
        )
        return Reader(
            node.op, names, next((each for each in compressions if each in ("GZIP", "ZLIB")), "")
        )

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


def paths(name: str) -> list[str]:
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
