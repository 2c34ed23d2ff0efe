"""Tells one input from another without reading a row of it, since reading may use rows up.

A doubt counts as a difference: a different input is read from its start, as stock Estimator would.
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

_MOST_TEXTS = 1024
_LONGEST_PATH = 1024
# These attributes hold names, which depend on what else the process has built.
_NAMING = re.compile(r"_.*|metadata|container|shared_name|token")
# TensorFlow makes these from the number of operations that the graph already had.
_SEED = re.compile(r"(^|/)seed2?(_\d+)?(/|$)")


def _files_named(text: str | bytes) -> list[str]:
    """A text may be a path or a pattern, or anything else."""
    path = os.fsdecode(text)
    if len(path) > _LONGEST_PATH or not storage.is_safe_to_probe(path):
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
    """Of what the nodes do. Their names depend on what else the process has built."""
    digest = hashlib.sha256()
    for node in nodes:
        digest.update(node.op.encode())
        for key in sorted(key for key in node.attr if not _NAMING.fullmatch(key)):
            digest.update(node.attr[key].s)  # Such as the regular expression of a filter.
        if node.op == "Const" and not _SEED.search(node.name):
            tensor = node.attr["value"].tensor
            for text in tensor.string_val:
                own = os.path.basename(text) if os.fsdecode(text) in file_names else text
                digest.update(b"%d %s" % (len(own), own))
            if not tensor.string_val:
                digest.update(tensor.SerializeToString(deterministic=True))
    return digest.digest()


def _python_digest(roots: list[Any], files: set[str]) -> bytes:
    digest, texts = hashlib.sha256(), set[str]()
    for part in closures.contents(roots):
        if isinstance(part, str) and part not in texts and len(texts) < _MOST_TEXTS:
            texts.add(part)
            files.update(_files_named(part))
        digest.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return digest.digest()


def call_and_identify(input_fn: Callable[..., Any], call: Callable[[], Any]) -> tuple[Any, str]:
    """What `call` builds from an `input_fn` in the default graph, and the identity of that.

    It covers the operations, the data of their Python code, and the files that they name. If rows
    may come from anywhere else, as Python's may, no later identity equals it.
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
        contents, dates, are_plain = digest_files(files)
    except OSError:
        contents, dates, are_plain = b"", b"", False
    outline = short_digest(b"".join([*parts, contents]))
    if not (found.are_known and are_plain and all(map(storage.is_safe_to_probe, paths))):
        return result, identities.unverifiable(outline)
    return result, identities.with_dates(outline, short_digest(dates) if dates else "")


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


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
    if own := getattr(input_fn, "estrata_identity", None):
        return str(own)
    with tf.Graph().as_default(), random_state_kept():
        tf.compat.v1.train.create_global_step()
        return call_and_identify(input_fn, call)[1]
