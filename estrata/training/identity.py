"""Tells one input from another without reading a row of it, since reading may use rows up."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import tensorflow as tf

from estrata import storage

_HEAD_BYTES = 1 << 16
_MOST_FILES = 64
_LONGEST_PATH = 1024


def _files_named(tensor: Any) -> list[str]:
    """A constant may be a path or a pattern, or any other text."""
    files: list[str] = []
    for text in tensor.string_val[:_MOST_FILES]:
        path = os.fsdecode(text)
        is_local = not storage.is_remote(path)
        is_stored = path.startswith(("gs://", "file://", "ram://"))
        if len(path) < _LONGEST_PATH and path.isprintable() and (is_local or is_stored):
            with contextlib.suppress(OSError, ValueError):
                is_pattern = "*" in path and "**" not in path and any(map(str.isalnum, path))
                if is_pattern:
                    files += storage.glob(path)
                elif storage.exists(path):
                    files.append(path)
    return [path for path in files if os.path.isfile(path) or storage.is_remote(path)]


def _contents(files: list[str]) -> Iterator[bytes]:
    """Sizes, and the start of local files: a copy of a file is the same input."""
    for place, path in enumerate(files):
        with contextlib.suppress(OSError):
            if place < _MOST_FILES and not storage.is_remote(path):
                with open(path, "rb") as file:
                    yield file.read(_HEAD_BYTES)
            if place < _MOST_FILES or not storage.is_remote(path):
                yield repr(storage.stat(path).size).encode()
        yield os.fsencode(os.path.basename(path))


def _digest(nodes: Any, files: dict[str, None]) -> str:
    """Of what the nodes do. Their names depend on what else the process has built."""
    digest = hashlib.sha256()
    for node in nodes:
        digest.update(node.op.encode())
        if node.op == "Const":
            tensor = node.attr["value"].tensor
            named = _files_named(tensor)
            files.update(dict.fromkeys(named))
            if not named or len(tensor.string_val) > _MOST_FILES:
                digest.update(tensor.SerializeToString(deterministic=True))
    return digest.hexdigest()


def identify(input_fn: Callable[..., Any], call: Callable[[], Any]) -> str:
    """A digest of the graph that `call` builds from an `input_fn`, and of the files that it names.

    Python code that the graph calls is judged by its pickle, which has a closure's data.
    """
    with tf.Graph().as_default() as graph:
        tf.compat.v1.train.create_global_step()
        call()
        has_queues = bool(graph.get_collection(tf.compat.v1.GraphKeys.QUEUE_RUNNERS))
    definition, files = graph.as_graph_def(), dict[str, None]()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    digest = hashlib.sha256("".join(sorted(_digest(body, files) for body in bodies)).encode())
    for part in _contents(sorted(files)):
        digest.update(part)
    if has_queues or any("PyFunc" in node.op for body in bodies for node in body):
        with contextlib.suppress(Exception):  # Pickling runs the user's code.
            digest.update(cloudpickle.dumps(input_fn))
    return digest.hexdigest()[:32]
