"""Digests of any number of files, which read a bounded number of bytes."""

import collections
import contextlib
import hashlib
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from estrata import storage

_MOST_BYTES = 1 << 26
_MOST_FILES = 4096
_BLOCK_BYTES = 1 << 14
_MOST_BLOCKS = 1024
_WORTH_LISTING = 8


class FileDigests(NamedTuple):
    """`contents` is the same for a copy. Where that is of a part, `dates` changes with any edit."""

    contents: bytes
    dates: bytes
    are_plain: bool  # No file is a pipe or a device.


def _of_stored(paths: list[str]) -> Iterable[str]:
    by_folder = collections.defaultdict(list)
    for path in paths:
        by_folder[os.path.dirname(path)].append(path)
    for folder, inside in by_folder.items():
        is_worth_listing = len(inside) > _WORTH_LISTING
        with storage.cached_listing(folder) if is_worth_listing else contextlib.nullcontext():
            for path in inside:
                with contextlib.suppress(FileNotFoundError):
                    size, date = storage.stat(path)
                    yield f"{os.path.basename(path)} {size} {storage.checksum(path) or date}\n"


def _blocks(path: str, size: int, count: int) -> Iterable[bytes]:
    with open(path, "rb") as file:
        for start in np.linspace(0, max(size - _BLOCK_BYTES, 0), count):
            file.seek(int(start))
            yield file.read(_BLOCK_BYTES)


def digest_files(paths: Iterable[str]) -> FileDigests:
    """Leaves out what is not there. Reads little data whole, and takes a bucket's own checksums."""
    ordered, local = sorted(paths), {}
    for path in ordered:
        with contextlib.suppress(OSError, ValueError):
            if not storage.is_remote(path) and not stat.S_ISDIR((found := os.stat(path)).st_mode):
                local[path] = found
    plain = {path: found for path, found in local.items() if stat.S_ISREG(found.st_mode)}
    stored = "".join(_of_stored([path for path in ordered if storage.is_remote(path)]))
    contents, dates = hashlib.sha256(os.fsencode(stored)), []
    is_small = len(plain) <= _MOST_FILES and sum(f.st_size for f in plain.values()) <= _MOST_BYTES
    blocks = min(16, _MOST_BLOCKS // max(len(plain), 1))
    for path, found in plain.items():
        contents.update(os.fsencode(f"{os.path.basename(path)} {found.st_size}\n"))
        if is_small:
            contents.update(storage.read_bytes(path))
            continue
        for block in _blocks(path, found.st_size, blocks) if blocks else ():
            contents.update(block)
        # A program can put the date of the last edit back, but not that of the last change.
        dates.append(f"{found.st_mtime_ns} {found.st_ctime_ns}")
    return FileDigests(
        contents.digest() if plain or stored else b"",
        " ".join(dates).encode(),
        len(plain) == len(local),
    )
