"""Checks whether the data that a sample was drawn from has changed since."""

import contextlib
import contextvars
import functools
import os
import re
import threading
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from glob import escape, has_magic
from typing import Any, TypeVar

from estrata import storage

T = TypeVar("T")
_REQUESTS_AT_ONCE = 32
_CONNECT_TIMEOUT_SECS = 15
_BLOCK_BYTES = 1 << 22
_MARKER_OR_TEMPORARY = re.compile(r"(^|/)(_|~\$)[^=/]*(/|$)")  # Such as _SUCCESS and _temporary/.


def _for_each(work: Callable[[str], T], paths: Sequence[str]) -> dict[str, T]:
    context = contextvars.copy_context()  # It may hold a bucket's listing.
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        results = pool.map(lambda path: context.copy().run(work, path), paths)
        return dict(zip(paths, results, strict=True))


def _suffix(path: str) -> str:
    """Returns a file's extension with its digits masked, so that shards share one."""
    return re.sub(r"\d+", "0", os.path.splitext(path)[1])


def _matches(pattern: str) -> list[str]:
    if not has_magic(pattern) or storage.exists(pattern):
        return [pattern]
    if storage.is_remote(pattern):
        return storage.glob(pattern)
    folder = pattern  # A folder called "data [old]" is meant as it is written.
    while not storage.exists(folder):
        folder = os.path.dirname(folder)
    return storage.glob(escape(folder) + pattern[len(folder) :])


def _listing(patterns: Sequence[str], data: Sequence[str]) -> dict[str, storage.Stat]:
    """Returns the files that the patterns match now, skipping markers and other file types."""
    suffixes = set(map(_suffix, data))

    def stats(match: str) -> dict[str, storage.Stat]:
        try:
            stat = storage.stat(match)
        except FileNotFoundError:
            return {}
        if stat.size and (storage.is_in_bucket(match) or not storage.is_folder(match)):
            return {match: stat}
        return {
            os.path.join(match, name): each
            for name, each in storage.stats_under(match).items()
            if each.size and _suffix(name) in suffixes and not _MARKER_OR_TEMPORARY.search(name)
        }

    matches = [match for pattern in patterns for match in _matches(pattern)]
    return {path: x for listed in _for_each(stats, matches).values() for path, x in listed.items()}


@functools.cache
def _checksum(path: str, stat: storage.Stat) -> str:
    if stored := storage.checksum(path):
        return stored
    total = 0
    with storage.open_read(path) as file:
        while block := file.read(_BLOCK_BYTES):
            total = zlib.crc32(block, total)
    return f"crc32:{total:08x}"


def describe_data(patterns: Sequence[str], data: Sequence[str]) -> dict[str, Any]:
    """Returns what `sample.json` records about its data: the patterns and their files."""

    def versions_of(some_patterns: Sequence[str]) -> dict[str, list[Any]]:
        stats = _listing(some_patterns, data)
        return _for_each(lambda path: [*stats[path], _checksum(path, stats[path])], sorted(stats))

    files = set(data)
    folders = [each for each in patterns if each not in files and storage.is_folder(each)]
    versions = versions_of([each for each in patterns if each not in folders])
    for folder in folders:
        with storage.cached_listing(folder):
            versions |= versions_of([folder])
    return {"data": list(data), "patterns": list(patterns), "versions": versions}


@functools.cache
def _is_reachable(uri: str) -> bool:
    """Whether a bucket answers soon. Without a network, its client would retry for minutes."""
    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(OSError):
            storage.exists(uri)
            answered.set()

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_CONNECT_TIMEOUT_SECS)
    return answered.is_set()


def _is_same(path: str, now: storage.Stat, then: storage.Stat, checksum: str) -> bool:
    """Whether the contents are unchanged, even if the file was touched or copied again."""
    return now == then or (now.size == then.size and _checksum(path, now) == checksum)


def changes(manifest_path: str, manifest: dict[str, Any]) -> list[str] | None:
    """Describes each change to the data since the draw. Returns None if the data is unreachable."""
    data = manifest["data"]
    if storage.is_remote(data[0]) and not _is_reachable(data[0]):
        return None
    try:
        now = _listing(manifest.get("patterns", data), data)
        if not now:
            return None
        if "versions" not in manifest:  # 0.2.0 stored no checksums, so compare times.
            drawn_ns = storage.stat(manifest_path).modified_ns
            newer = [path for path, stat in now.items() if stat.modified_ns > drawn_ns]
            return [f"{path} is newer than {manifest_path}" for path in newer]
        recorded = manifest["versions"]
        messages = [f"{path} was added" for path in sorted(now.keys() - recorded.keys())]
        for path, (size, modified_ns, checksum) in recorded.items():
            if path not in now:
                messages.append(f"{path} was removed")
            elif not _is_same(path, now[path], storage.Stat(size, modified_ns), checksum):
                messages.append(f"{path} has changed")
        return messages
    except OSError:
        return None
