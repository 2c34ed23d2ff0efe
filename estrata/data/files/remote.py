"""Opens input files. A file in a bucket is looked up once, and downloaded once.

Reading a table opens it several times: for its format, its columns, its splits and its rows.
"""

import io
import itertools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeVar

from estrata import storage
from estrata.errors import DataError

T = TypeVar("T")
_BLOCK_BYTES = 1 << 20
_MAX_BLOCKS_AHEAD = 16
_MAX_CACHED_BYTES = 8 << 30
_REQUESTS_AT_ONCE = 32
_latest = threading.local()


class ListedPath(str):
    """A file's URI, with the size and time that the file had when the command began."""

    stat: storage.Stat

    @classmethod
    def create(cls, path: str, stat: storage.Stat | None = None) -> "ListedPath":
        if isinstance(path, cls):
            return path
        listed = cls(path)
        listed.stat = stat or storage.stat(path)
        return listed


def listed_under(folder: str) -> dict[str, str]:
    """Returns the path of each file under a folder, keyed by its relative name."""
    if not storage.is_remote(folder):
        return {name: os.path.join(folder, name) for name in storage.files_under(folder)}
    stats = storage.stats_under(folder)
    return {name: ListedPath.create(os.path.join(folder, name), stats[name]) for name in stats}


def size_of(path: str) -> int:
    return ListedPath.create(path).stat.size


def for_each_file(work: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """Maps `work` over the paths, in order. Remote files are worked on concurrently."""
    if len(paths) < 2 or not any(map(storage.is_remote, paths)):
        return list(map(work, paths))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(work, paths))


class _BlockCache:
    """Downloaded blocks, in an unlinked temporary file. When it is full, it is emptied."""

    def __init__(self) -> None:
        self.room = min(_MAX_CACHED_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        self._descriptor, name = tempfile.mkstemp(prefix="estrata-")
        os.remove(name)
        self._spans: dict[Hashable, tuple[int, int]] = {}
        self._end = 0
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._spans

    def get(self, key: Hashable) -> bytes | None:
        with self._lock:
            return os.pread(self._descriptor, *self._spans[key]) if key in self else None

    def put(self, key: Hashable, block: bytes) -> None:
        with self._lock:
            if self._end + len(block) > self.room:
                self._spans, self._end = {}, 0
            try:
                is_written = os.pwrite(self._descriptor, block, self._end) == len(block)
            except OSError:
                is_written = False
            if is_written:
                self._spans[key] = (len(block), self._end)
                self._end += len(block)
            else:  # The disk is full: free the cache's space, and use less from now on.
                self._spans, self._end, self.room = {}, 0, self._end // 2
                os.ftruncate(self._descriptor, 0)


_cache_by_process: dict[int, _BlockCache] = {}
_first_use = threading.Lock()


def _cache() -> _BlockCache:
    with _first_use:
        if os.getpid() not in _cache_by_process:
            _cache_by_process[os.getpid()] = _BlockCache()
        return _cache_by_process[os.getpid()]


class _CachedReader(io.RawIOBase):
    """Reads a file in a bucket through the cache, and reads ahead while reads are sequential."""

    def __init__(self, path: ListedPath) -> None:
        self._path, self._size, self._position = path, path.stat.size, 0
        self._fetched: dict[int, bytes] = {}  # The blocks that the last request downloaded.

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to {position}")
        self._position = position
        return position

    def _key(self, number: int) -> Hashable:
        return str(self._path), self._path.stat, number

    def _fetch(self, first: int, wanted: int) -> None:
        # Read-ahead doubles with each sequential request, so little is wasted if reading stops.
        ahead = 2 * len(self._fetched) if first - 1 in self._fetched else 1
        end = first + 1
        while end < first + min(max(wanted, ahead), _MAX_BLOCKS_AHEAD):
            if self._key(end) in _cache():
                break
            end += 1
        start = first * _BLOCK_BYTES
        length = min(end * _BLOCK_BYTES, self._size) - start
        with storage.open_read(self._path) as file:
            file.seek(start)
            data = file.read(length + 1 if start + length == self._size else length)
        is_in_pieces = self._size > _BLOCK_BYTES
        if len(data) != length or (is_in_pieces and storage.stat(self._path) != self._path.stat):
            raise DataError(f"{self._path} changed while it was being read.")
        starts = enumerate(range(0, length, _BLOCK_BYTES), first)
        self._fetched = {number: data[at : at + _BLOCK_BYTES] for number, at in starts}
        for number, block in self._fetched.items():
            _cache().put(self._key(number), block)

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        number, skipped = divmod(self._position, _BLOCK_BYTES)
        block = self._fetched.get(number) or _cache().get(self._key(number))
        if block is None:
            self._fetch(number, -(-(skipped + len(buffer)) // _BLOCK_BYTES))
            block = self._fetched[number]
        data = memoryview(block)[skipped : skipped + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_input(path: str) -> IO[bytes]:
    stream: IO[bytes]
    if storage.is_in_bucket(path):  # Other stores' times are too coarse to tell versions apart.
        stream = io.BufferedReader(_CachedReader(ListedPath.create(path)), _BLOCK_BYTES // 4)
    else:
        stream = storage.open_read(path)
    _latest.stream = stream
    return stream


def reader_position() -> int | None:
    """Returns the byte offset in the file that this thread opened last, or None if closed."""
    stream = getattr(_latest, "stream", None)
    return None if stream is None or stream.closed else int(stream.tell())


def prefetch_file_heads(paths: Sequence[str]) -> None:
    """Caches each file's first block concurrently, so that opening them in turn does not wait."""

    def fetch(path: str) -> None:
        with open_input(path) as file:
            file.read(1)

    files = list(filter(storage.is_in_bucket, paths))
    totals = itertools.accumulate(min(size_of(path), _BLOCK_BYTES) for path in files)
    fitting = sum(total <= _cache().room // 2 for total in totals)
    for_each_file(fetch, files[:fitting])
