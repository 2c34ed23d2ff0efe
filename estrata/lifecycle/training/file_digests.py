"""A digest of any number of files, which reads only a bounded number of bytes."""

import collections
import contextlib
import hashlib
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from estrata import storage

_MAX_BYTES = 1 << 26
_MAX_FILES = 4096
_BLOCK_BYTES = 1 << 14
_MAX_BLOCKS = 1024
_MAX_SINGLE_LOOKUPS = 8


class FileDigests(NamedTuple):
    contents: bytes  # The same for a copy of the files. Large files are only sampled.
    dates: bytes  # The modification times of sampled files, which change with any edit.
    are_regular: bool  # No file is a pipe or a device.


def _describe_remote(paths: list[str]) -> Iterable[str]:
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


def _blocks(path: str, size: int, count: int) -> Iterable[bytes]:
    with open(path, "rb") as file:
        for start in np.linspace(0, max(size - _BLOCK_BYTES, 0), count):
            file.seek(int(start))
            yield file.read(_BLOCK_BYTES)


def digest_files(paths: Iterable[str]) -> FileDigests:
    """Reads small data whole, samples large data, and uses a bucket's own checksums.

    Missing files are skipped.
    """
    ordered, local = sorted(paths), {}
    for path in ordered:
        with contextlib.suppress(OSError, ValueError):
            if not storage.is_remote(path) and not stat.S_ISDIR((found := os.stat(path)).st_mode):
                local[path] = found
    regular = {path: found for path, found in local.items() if stat.S_ISREG(found.st_mode)}
    remote = "".join(_describe_remote([path for path in ordered if storage.is_remote(path)]))
    contents, dates = hashlib.sha256(os.fsencode(remote)), []
    is_small = len(regular) <= _MAX_FILES and sum(f.st_size for f in regular.values()) <= _MAX_BYTES
    blocks = min(16, _MAX_BLOCKS // max(len(regular), 1))
    for path, found in regular.items():
        contents.update(os.fsencode(f"{os.path.basename(path)} {found.st_size}\n"))
        if is_small:
            contents.update(storage.read_bytes(path))
            continue
        for block in _blocks(path, found.st_size, blocks) if blocks else ():
            contents.update(block)
        # A program can set mtime back, but not ctime.
        dates.append(f"{found.st_mtime_ns} {found.st_ctime_ns}")
    return FileDigests(
        contents.digest() if regular or remote else b"",
        " ".join(dates).encode(),
        len(regular) == len(local),
    )
