"""File operations on local paths and object stores alike. Every failure is an `OSError`.

Neither plain paths nor `gs://` need TensorFlow, so commands that only move rows do not import it.
"""

import contextlib
import fnmatch
import functools
import glob as local_glob
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from estrata.storage.store import TEMPORARY_NAME, Store, is_hidden
from estrata.storage.store import Stat as Stat

_GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
_Others = ParamSpec("_Others")
_Result = TypeVar("_Result")


def is_remote(path: str) -> bool:
    return "://" in path


def is_in_bucket(path: str) -> bool:
    return path.startswith("gs://")


def is_safe_to_probe(text: str) -> bool:
    """Whether it is safe to try text as a path. Trying an unknown URL would contact its host."""
    is_stored = text.startswith(("gs://", "file://", "ram://"))
    return text.isprintable() and (is_stored or not is_remote(text))


def absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def renames_atomically(path: str) -> bool:
    # Vertex AI mounts buckets under /gcs, where a rename is a series of copies.
    return not is_remote(path) and not path.startswith("/gcs/")


@functools.cache
def _bucket_store() -> Store:
    # Google's clients warn about older versions of Python.
    warnings.filterwarnings("ignore", "You are using a Python version", FutureWarning)
    from estrata.storage.bucket import BucketStore

    return BucketStore()


def _store(path: str) -> Store:
    if not is_remote(path):
        return Store()
    if is_in_bucket(path):
        return _bucket_store()
    from estrata.storage.gfile import GfileStore

    return GfileStore(path)


def _by_path(
    method: Callable[Concatenate[Store, str, _Others], _Result],
) -> Callable[Concatenate[str, _Others], _Result]:
    """Turns a method of `Store` into a function, which calls it on the store of its path."""

    def call(path: str, /, *others: _Others.args, **keywords: _Others.kwargs) -> _Result:
        result: _Result = getattr(_store(path), method.__name__)(path, *others, **keywords)
        return result

    return call


open_read = _by_path(Store.open_read)
open_write = _by_path(Store.open_write)
read_bytes = _by_path(Store.read_bytes)
write_bytes = _by_path(Store.write_bytes)
exists = _by_path(Store.exists)
is_folder = _by_path(Store.is_folder)
is_plain_file = _by_path(Store.is_plain_file)
stat = _by_path(Store.stat)
checksum = _by_path(Store.checksum)
files_under = _by_path(Store.files_under)
stats_under = _by_path(Store.stats_under)
make_folder = _by_path(Store.make_folder)
remove_if_empty = _by_path(Store.remove_if_empty)
rate_limited_write = _by_path(Store.rate_limited_write)
cached_listing = _by_path(Store.cached_listing)


def require_reachable(path: str) -> None:
    """Raises if no store supports the path's URI scheme. It makes no request."""
    if not is_safe_to_probe(path):
        _store(path)


def read_json(path: str) -> Any:
    """Returns None for a file that is absent, or is not JSON."""
    try:
        return json.loads(read_bytes(path))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except OSError:
        if is_folder(path):
            return None
        raise


def write_json(path: str, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1).encode() + b"\n")


def write_status(path: str, value: Any, seconds: float) -> None:
    """Writes a small JSON file that others poll. A stalled request is retried after `seconds`."""
    _store(path).write_status(path, json.dumps(value), seconds)


def read_statuses(folder: str, prefix: str, seconds: float) -> dict[str, Any]:
    """Reads a folder's `write_status` files with a prefix. In a bucket it takes one request."""
    texts = _store(folder).read_statuses(folder, prefix, seconds)
    return {
        name: json.loads(text) if text else read_json(os.path.join(folder, name))
        for name, text in texts.items()
        if name.endswith(".json")
    }


def list_folder(path: str) -> list[str]:
    """Returns the sorted names in a folder, without hidden ones. A missing folder is empty."""
    return sorted(name for name in _store(path).names(path) if not is_hidden(name))


def _matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    """Matches as Python's `glob` does: `**` crosses folders, and wildcards skip hidden names."""
    if not names or not patterns:
        return not names and all(pattern == "**" for pattern in patterns)
    is_visible = patterns[0].startswith(".") or not is_hidden(names[0])
    if patterns[0] == "**":
        return _matches(names, patterns[1:]) or (is_visible and _matches(names[1:], patterns))
    is_match = is_visible and fnmatch.fnmatchcase(names[0], patterns[0])
    return is_match and _matches(names[1:], patterns[1:])


def glob(pattern: str) -> list[str]:
    if not is_remote(pattern):
        return sorted(local_glob.glob(pattern, recursive=True))
    if not (parts := re.fullmatch(r"([^*?[]*/)(.*[*?[].*?)/?", pattern, re.DOTALL)):
        return [pattern] if exists(pattern) else []
    folder, below = parts.groups()
    paths = set(_store(folder).paths_matching(folder, below))
    return sorted(folder + path for path in paths if _matches(path.split("/"), below.split("/")))


def copy(source: str, target: str) -> None:
    _store(target).copy(source, target, _store(source))


def remove(path: str) -> None:
    """Removes a file or a folder tree, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        _store(path).remove(path)


def remove_file(path: str) -> None:
    """Removes a file if it exists, but never a folder."""
    if not is_folder(path):
        remove(path)


def remove_files(folder: str, names: Iterable[str]) -> None:
    """Removes these files below a folder, their temporary files, and folders left empty."""
    files = {name for name in names if not os.path.isabs(name) and ".." not in name.split("/")}
    parents = {""}
    for name in files:
        while name := os.path.dirname(name):
            parents.add(name)
    for parent in sorted(parents, reverse=True):
        path = os.path.join(folder, parent).rstrip("/")
        for name in _store(path).names(path):
            temporary = TEMPORARY_NAME.fullmatch(name)
            if os.path.join(parent, temporary[1] if temporary else name) in files:
                remove_file(os.path.join(path, name))
        remove_if_empty(path)


def discard(path: str) -> None:
    """Removes a path, ignoring errors: for cleaning up while a worker may still be writing."""
    with contextlib.suppress(OSError):
        remove(path)


def holds_model(folder: str) -> bool:
    return any(exists(os.path.join(folder, name)) for name in _GRAPH_FILES)


def model_files(folder: str) -> list[str]:
    """A SavedModel's files, with any hidden asset, relative to its folder. The graph is last."""
    names = set(_store(folder).paths_matching(folder, "**"))
    files = sorted(name for name in names if not is_folder(os.path.join(folder, name)))
    return sorted(files, key=lambda name: name in _GRAPH_FILES)


def copy_model(source: str, target: str, copy: Callable[[str, str], None] = copy) -> None:
    """Copies a SavedModel, its graph last, so that a folder with the graph is complete."""
    for name in model_files(source):
        copy(os.path.join(source, name), os.path.join(target, name))
