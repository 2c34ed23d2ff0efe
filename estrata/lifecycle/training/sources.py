"""Where the rows of an input come from, as far as its graph shows."""

import collections
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from estrata import storage

_READERS = re.compile(
    r"(TFRecord|TextLine|FixedLengthRecord|CSV|LMDB)Dataset(V\d)?|ReadFile|MatchingFiles(Dataset)?"
    r"|InitializeTableFromTextFile(V2)?"
)
# These get data from Python, a server or the session.
_HIDING = re.compile(
    r"PyFunc|^Placeholder|^Generator|^Sql|^DataService|^Load|^Snapshot|^Restore|^Timestamp"
    r"|Queue|Reader|^RecordInput|^ImmutableConst|^Variable|^VarHandle|^IteratorFromString"
)
# These pick among texts or count them, and make no new one.
_SELECTING = re.compile(
    r"(Const|Identity|Reshape|Pack|Unpack|Concat|StridedSlice|Gather|ExpandDims|Squeeze|Shape|Size"
    r"|Maximum|RandomShuffle|MatchingFiles|\w+SeedGenerator|DummyMemoryCache)(V\d)?"
    r"|(Tensor|TensorSlice|Shuffle|ShuffleAndRepeat|Repeat|Shard|Take|Skip|Prefetch|Batch|Unbatch"
    r"|Options|Concatenate|Zip|Range|Cache|Filter|MatchingFiles|(Parallel|Flat)?Map"
    r"|(Legacy)?(Parallel)?Interleave)Dataset(V\d)?"
)
_Place = tuple[str, str]  # A function's name, or "" for the graph, and a node's or argument's.


class Reader(NamedTuple):
    """An operation that reads files, and the paths or patterns that it may be given."""

    type: str
    names: list[str]
    compression: str


def _functions_of(node: Any) -> Iterator[str]:
    for value in node.attr.values():
        yield from (function.name for function in (value.func, *value.list.func) if function.name)


def _place(scope: str, tensor: str) -> _Place:
    return scope, tensor.partition(":")[0]


class Sources:
    """Of the nodes and functions that an `input_fn` has built.

    `are_known` says that its rows come from nothing but its constants and its `readers`' files.
    """

    def __init__(self, nodes: list[Any], functions: list[Any]) -> None:
        self._nodes = {("", node.name): node for node in nodes}
        self._results = {f.signature.name: list(f.ret.values()) for f in functions}
        for function in functions:
            self._nodes |= {(function.signature.name, n.name): n for n in function.node_def}
        self._callers = collections.defaultdict(list)
        for place, node in self._nodes.items():
            for name in _functions_of(node):
                self._callers[name].append(place)
        types = {node.op for node in self._nodes.values()}
        # An operation that TensorFlow lacks is a plug-in's, such as a reader of BigQuery or Kafka.
        self.are_known = all(hasattr(tf.raw_ops, op) and not _HIDING.search(op) for op in types)
        self.readers = [
            self._reader(scope, node)
            for (scope, _), node in self._nodes.items()
            if _READERS.fullmatch(node.op)
        ]

    def _reader(self, scope: str, node: Any) -> Reader:
        names = self._texts(_place(scope, node.input[node.op.startswith("InitializeTable")]))
        has_compression = node.op.startswith(("TFRecord", "TextLine", "CSV"))
        kinds = self._texts(_place(scope, node.input[1])) if has_compression else []
        return Reader(
            node.op, names, next((kind for kind in kinds if kind in ("GZIP", "ZLIB")), "")
        )

    def _inputs(self, place: _Place) -> list[_Place]:
        return [_place(place[0], name) for name in self._nodes[place].input if name[0] != "^"]

    def _texts(self, start: _Place) -> list[str]:
        """The constants that a tensor may be one of. A text from anywhere else is not known."""
        texts: list[str] = []
        seen, pending = set(), [start]
        while pending:
            if (place := pending.pop()) in seen:
                continue
            seen.add(place)
            node = self._nodes.get(place)
            if node is None and self._callers[place[0]]:  # An argument.
                pending += [x for caller in self._callers[place[0]] for x in self._inputs(caller)]
            elif node is None or not _SELECTING.fullmatch(node.op):
                self.are_known = False
            elif node.op == "Const":
                texts += map(os.fsdecode, node.attr["value"].tensor.string_val)
            else:
                pending += self._inputs(place)
                for name in _functions_of(node) if node.op != "FilterDataset" else ():
                    pending += [_place(name, result) for result in self._results.get(name, [])]
        return texts


def of_graph(graph: tf.Graph) -> Sources:
    definition = graph.as_graph_def()
    return Sources(list(definition.node), list(definition.library.function))


def paths(name: str) -> list[str]:
    """What a path or a pattern stands for, by TensorFlow's rules, which match hidden files too."""
    if not storage.is_safe_to_probe(name):
        return []
    name = name.removeprefix("file://")
    if not re.search(r"[*?\[]", name) or storage.exists(name):
        return [name]
    try:
        return sorted(tf.io.gfile.glob(name))
    except tf.errors.NotFoundError:
        return []
