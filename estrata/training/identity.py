"""Tells one input from another without reading a row of it, since reading may use rows up.

A doubt counts as a difference: a different input is read from its start, as stock Estimator would.
"""

import contextlib
import hashlib
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from estrata import storage
from estrata.training import closures

_BLOCK_BYTES = 1 << 14
_BLOCKS = 16
_MOST_FILES = 64
_LONGEST_PATH = 1024
# TensorFlow makes these from the number of operations that the graph already had.
_SEED = re.compile(r"(^|/)seed2?(_\d+)?(/|$)")


def _files_named(text: str | bytes) -> list[str]:
    """A text may be a path or a pattern, or anything else."""
    path = os.fsdecode(text)
    if len(path) > _LONGEST_PATH or not storage.is_safe_to_look_for(path):
        return []
    has_wildcard = re.search(r"[*?\[]", path) and "**" not in path
    # A regular expression, or a lone star, would match whatever is in the working folder.
    is_pattern = has_wildcard and re.search(r"\w\w", path)
    with contextlib.suppress(OSError, ValueError, tf.errors.OpError):
        if storage.exists(path):
            return [] if storage.is_folder(path) else [path]
        if is_pattern:
            return storage.glob(path)
    return []


def _contents(files: list[str]) -> Iterator[bytes]:
    """Blocks of a local file, so that a copy is the same input; the date of a stored one."""
    for place, path in enumerate(files):
        yield os.fsencode(os.path.basename(path))
        with contextlib.suppress(OSError):
            if storage.is_remote(path):
                if place < _MOST_FILES:
                    yield repr(storage.stat(path)).encode()
            elif os.path.isfile(path):  # Reading a pipe would empty it.
                size = os.path.getsize(path)
                yield repr(size).encode()
                blocks = _BLOCKS if place < _MOST_FILES else 0
                with open(path, "rb") as file:
                    for start in np.linspace(0, max(size - _BLOCK_BYTES, 0), blocks):
                        file.seek(int(start))
                        yield file.read(_BLOCK_BYTES)


def _digest(nodes: Iterable[Any], files: set[str]) -> bytes:
    """Of what the nodes do. Their names depend on what else the process has built."""
    digest = hashlib.sha256()
    for node in nodes:
        digest.update(node.op.encode())
        if node.op == "Const" and not _SEED.search(node.name):
            tensor = node.attr["value"].tensor
            for place, text in enumerate(tensor.string_val):
                named = _files_named(text) if place < _MOST_FILES else []
                files.update(named)
                digest.update(os.path.basename(text) if named else text)
            if not tensor.string_val:
                digest.update(tensor.SerializeToString(deterministic=True))
    return digest.digest()


def _python_digest(roots: list[Any], files: set[str]) -> bytes:
    digest, texts = hashlib.sha256(), set[str]()
    for part in closures.contents(roots):
        if isinstance(part, str) and part not in texts and len(texts) < 16 * _MOST_FILES:
            texts.add(part)
            files.update(_files_named(part))
        digest.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return digest.digest()


def call_and_identify(input_fn: Callable[..., Any], call: Callable[[], Any]) -> tuple[Any, str]:
    """What `call` builds from an `input_fn` in the default graph, and a digest of that.

    The digest covers the operations, the data of their Python code, and the files that they name.
    """
    graph, files = tf.compat.v1.get_default_graph(), set[str]()
    count = len(graph.get_operations())
    known = {function.signature.name for function in graph.as_graph_def().library.function}
    result = call()
    operations = graph.get_operations()[count:]
    functions = graph.as_graph_def().library.function
    parts = sorted(_digest(f.node_def, files) for f in functions if f.signature.name not in known)
    parts.append(_digest((op.node_def for op in operations), files))
    python = [
        *getattr(graph, "_py_funcs_used_in_graph", []),
        *graph.get_collection(tf.compat.v1.GraphKeys.QUEUE_RUNNERS),
    ]
    if any(op.type == "Placeholder" for op in operations):  # A hook will feed the data.
        python.append(input_fn)
    parts.append(_python_digest(python, files))
    digest = hashlib.sha256(b"".join(parts))
    for part in _contents(sorted(files)):
        digest.update(part)
    return result, digest.hexdigest()[:32]


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Keeps an extra call of an `input_fn` from changing what a seeded script draws next."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def identify(input_fn: Callable[..., Any], call: Callable[[], Any]) -> str:
    """The identity of the input that `call` builds from an `input_fn`, in a graph of its own."""
    with tf.Graph().as_default(), random_state_kept():
        tf.compat.v1.train.create_global_step()
        return call_and_identify(input_fn, call)[1]
