"""Computes an input's identity, a hash of its code and data, without consuming any row.

When in doubt, two inputs are different: a different input is read from its first row, as stock
Estimator would read it. `coordination.identities` describes the format.
"""

import collections
import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from estrata import storage
from estrata.lifecycle.coordination import identities
from estrata.lifecycle.training import closures, input_graph

_MAX_TEXTS = 1024
_MAX_PATH_LENGTH = 1024
# Files are read in full up to these limits. Beyond them, only some blocks are.
_MAX_BYTES = 1 << 26
_MAX_FILES = 4096
_BLOCK_BYTES = 1 << 14
_MAX_BLOCKS = 1024
_MAX_SINGLE_LOOKUPS = 8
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


def _describe_remote(paths: list[str]) -> Iterator[str]:
    by_folder = collections.defaultdict(list)
    for path in paths:
        by_folder[os.path.dirname(path)].append(path)
    for folder, files in by_folder.items():
        is_worth_listing = len(files) > _MAX_SINGLE_LOOKUPS
        with storage.cached_listing(folder) if is_worth_listing else contextlib.nullcontext():
            for path in files:
                with contextlib.suppress(FileNotFoundError):
                    size, date = storage.stat(path)
                    yield f"{os.path.basename(path)} {size} {storage.checksum(path) or date}\n"


def _digest_files(paths: list[str]) -> tuple[bytes, str, bool]:
    """Returns a digest of the files' contents, equal for a copy. Missing files are skipped.

    Also returns the dates of files that were only sampled, which change with any edit, and whether
    no file is a pipe or a device. For files in a bucket, the stored checksums are used.
    """
    local = {}
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if not storage.is_remote(path) and not stat.S_ISDIR((status := os.stat(path)).st_mode):
                local[path] = status
    regular = {path: status for path, status in local.items() if stat.S_ISREG(status.st_mode)}
    remote = "".join(_describe_remote([path for path in paths if storage.is_remote(path)]))
    contents, dates = hashlib.sha256(os.fsencode(remote)), []
    is_small = len(regular) <= _MAX_FILES and sum(f.st_size for f in regular.values()) <= _MAX_BYTES
    blocks = min(16, _MAX_BLOCKS // max(len(regular), 1))
    for path, status in regular.items():
        contents.update(os.fsencode(f"{os.path.basename(path)} {status.st_size}\n"))
        if is_small:
            contents.update(storage.read_bytes(path))
            continue
        for start in np.linspace(0, max(status.st_size - _BLOCK_BYTES, 0), blocks):
            with open(path, "rb") as file:
                file.seek(int(start))
                contents.update(file.read(_BLOCK_BYTES))
        # A program can set mtime back, but not ctime.
        dates.append(f"{status.st_mtime_ns} {status.st_ctime_ns}")
    digest = contents.digest() if regular or remote else b""
    return digest, " ".join(dates), len(regular) == len(local)


def call_and_identify(input_fn: Callable[..., Any], call: Callable[[], Any]) -> tuple[Any, str]:
    """Runs `call`, which calls `input_fn`, and returns its result and the input's identity.

    The identity covers the new operations in the default graph, the data that their Python code
    holds, and the files that they name. If rows may come from anywhere else, it is unverifiable.
    """
    earlier = input_graph.InputGraph()
    result = call()
    graph = input_graph.InputGraph(earlier)
    sources = input_graph.FileTracer(graph)
    paths = {n: input_graph.matching_files(n) for reader in sources.readers for n in reader.names}
    files = {path for each in paths.values() for path in each}
    file_names = {name for name, each in paths.items() if each}
    parts = sorted(_digest(function.node_def, file_names) for function in graph.functions.values())
    parts.append(_digest(graph.nodes, file_names))
    parts.append(_python_digest(graph.python_objects(input_fn), files))
    try:
        contents, dates, are_regular = _digest_files(sorted(files))
    except OSError:
        contents, dates, are_regular = b"", "", False
    digest = short_digest(b"".join([*parts, contents]))
    if not (sources.are_known and are_regular and all(map(storage.is_safe_to_probe, paths))):
        return result, identities.unverifiable(digest)
    return result, identities.with_dates(digest, short_digest(dates.encode()) if dates else "")


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def identify(input_fn: Callable[..., Any], call: Callable[[], Any]) -> str:
    """The identity of the input that `call` builds from an `input_fn`, in a graph of its own."""
    if value := getattr(input_fn, "estrata_identity", None):
        return str(value)
    with input_graph.scratch_graph():
        return call_and_identify(input_fn, call)[1]
