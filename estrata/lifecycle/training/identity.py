"""Computes an input's identity without reading a row, since reading may consume rows.

When in doubt, two inputs are different: a different input is read from its first row, as stock
Estimator would read it. `coordination.identities` describes the format.
"""

import contextlib
import hashlib
import os
import random
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from estrata import storage
from estrata.lifecycle.coordination import identities
from estrata.lifecycle.training import closures, sources
from estrata.lifecycle.training.file_digests import digest_files
from estrata.lifecycle.training.input_graph import InputGraph

_MAX_TEXTS = 1024
_MAX_PATH_LENGTH = 1024
# These attributes hold names, which depend on what else the process has built.
_NAME_ATTRIBUTES = re.compile(r"_.*|metadata|container|shared_name|token")
# TensorFlow derives these seeds from the number of operations already in the graph.
_SEED = re.compile(r"(^|/)seed2?(_\d+)?(/|$)")


def _files_named(text: str | bytes) -> list[str]:
    """The files that a string names, if it happens to be a path or a glob pattern."""
    path = os.fsdecode(text)
    if len(path) > _MAX_PATH_LENGTH or not storage.is_safe_to_probe(path):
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


def _digest(nodes: Iterable[Any], file_names: Collection[str]) -> bytes:
    """A digest of what the nodes compute, without their names, which vary from run to run."""
    digest = hashlib.sha256()
    for node in nodes:
        digest.update(node.op.encode())
        for key in sorted(key for key in node.attr if not _NAME_ATTRIBUTES.fullmatch(key)):
            digest.update(node.attr[key].s)  # Such as the regular expression of a filter.
        if node.op == "Const" and not _SEED.search(node.name):
            tensor = node.attr["value"].tensor
            for text in tensor.string_val:
                value = os.path.basename(text) if os.fsdecode(text) in file_names else text
                digest.update(b"%d %s" % (len(value), value))
            if not tensor.string_val:
                digest.update(tensor.SerializeToString(deterministic=True))
    return digest.digest()


def _python_digest(roots: list[Any], files: set[str]) -> bytes:
    digest, texts = hashlib.sha256(), set[str]()
    for part in closures.contents(roots):
        if isinstance(part, str) and part not in texts and len(texts) < _MAX_TEXTS:
            texts.add(part)
            files.update(_files_named(part))
        digest.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return digest.digest()


def call_and_identify(input_fn: Callable[..., Any], call: Callable[[], Any]) -> tuple[Any, str]:
    """Runs `call`, which calls `input_fn`, and returns its result and the input's identity.

    The identity covers the new operations in the default graph, the data that their Python code
    holds, and the files that they name. If rows may come from anywhere else, it is unverifiable.
    """
    earlier = InputGraph()
    result = call()
    graph = InputGraph(earlier)
    found = sources.Sources(graph)
    paths = {name: sources.paths(name) for reader in found.readers for name in reader.names}
    files = {path for each in paths.values() for path in each}
    file_names = {name for name, each in paths.items() if each}
    parts = sorted(_digest(function.node_def, file_names) for function in graph.functions.values())
    parts.append(_digest(graph.nodes, file_names))
    parts.append(_python_digest(graph.python_objects(input_fn), files))
    try:
        contents, dates, are_regular = digest_files(files)
    except OSError:
        contents, dates, are_regular = b"", b"", False
    digest = short_digest(b"".join([*parts, contents]))
    if not (found.are_known and are_regular and all(map(storage.is_safe_to_probe, paths))):
        return result, identities.unverifiable(digest)
    return result, identities.with_dates(digest, short_digest(dates) if dates else "")


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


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


def identify(input_fn: Callable[..., Any], call: Callable[[], Any]) -> str:
    """The identity of the input that `call` builds from an `input_fn`, in a graph of its own."""
    if value := getattr(input_fn, "estrata_identity", None):
        return str(value)
    with scratch_graph():
        return call_and_identify(input_fn, call)[1]
