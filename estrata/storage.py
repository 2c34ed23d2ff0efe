"""Files that may be local or in an object store.

URIs go through `tf.io.gfile`. Plain paths go to the operating system, so that commands on local
files need not import TensorFlow. Both raise `OSError`.
"""

import contextlib
import errno
import glob as local_glob
import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple, cast

_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp", re.DOTALL)
_GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")


class Stat(NamedTuple):
    size: int
    modified_ns: int


def is_remote(path: str) -> bool:
    return "://" in path


def is_safe_to_look_for(text: str) -> bool:
    """For text that may be no path: to look for any other URL would be to call its host."""
    is_stored = text.startswith(("gs://", "file://", "ram://"))
    return text.isprintable() and (is_stored or not is_remote(text))


def absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def renames_atomically(path: str) -> bool:
    # Vertex AI mounts buckets under /gcs, where a rename is a series of copies.
    return not is_remote(path) and not path.startswith("/gcs/")


@contextlib.contextmanager
def _gfile(path: str) -> Iterator[Any]:
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        code = {
            tf.errors.NOT_FOUND: errno.ENOENT,
            tf.errors.PERMISSION_DENIED: errno.EACCES,
            tf.errors.RESOURCE_EXHAUSTED: errno.ENOSPC,
        }.get(error.error_code, errno.EIO)
        raise OSError(code, error.message, path) from error


class _RemoteFile(io.RawIOBase):
    """A GFile with the standard file interface, which Arrow, gzip and zipfile expect."""

    def __init__(self, path: str, mode: str) -> None:
        self._path, self._reading = path, mode == "rb"
        with _gfile(path) as gfile:
            self._file = gfile.GFile(path, mode)
            if not self._reading:
                self._file.write(b"")  # GFile creates nothing until the first write.

    def readable(self) -> bool:
        return self._reading

    seekable = readable

    def writable(self) -> bool:
        return not self._reading

    def readinto(self, buffer: Any) -> int:
        with _gfile(self._path):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        data = bytes(data)
        with _gfile(self._path):
            self._file.write(data)
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        with _gfile(self._path):
            self._file.seek(offset, whence)
        return self.tell()

    def tell(self) -> int:
        with _gfile(self._path):
            return int(self._file.tell())

    def close(self) -> None:
        super().close()
        with _gfile(self._path):
            self._file.close()


def open_read(path: str) -> IO[bytes]:
    if is_remote(path):
        return io.BufferedReader(_RemoteFile(path, "rb"))
    return open(path, "rb")


@contextlib.contextmanager
def _drafting(path: str) -> Iterator[str]:
    """Yields a hidden name to write to, which replaces `path` only if nothing goes wrong.

    A store needs this too: TensorFlow uploads whatever was written, even to an abandoned file.
    """
    folder, name = os.path.split(path)
    make_folder(folder or ".")
    draft = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield draft
        if is_remote(path):
            with _gfile(path) as gfile:
                gfile.rename(draft, path, overwrite=True)
        else:
            os.replace(draft, path)
    except BaseException as error:
        if isinstance(error, OSError) and error.filename in (None, draft):
            error.filename = path
        discard(draft)
        raise


@contextlib.contextmanager
def open_write(path: str) -> Iterator[IO[bytes]]:
    """Opens a file that appears whole on closing. After an error, the old one is still there."""
    with (
        _drafting(path) as draft,
        _RemoteFile(draft, "wb") if is_remote(path) else open(draft, "wb") as file,
    ):
        yield cast(IO[bytes], file)


def read_bytes(path: str) -> bytes:
    with open_read(path) as file:
        # To the end, not to a size taken earlier: the file may have been replaced since.
        return b"".join(iter(lambda: file.read(1 << 20), b""))


def write_bytes(path: str, data: bytes) -> None:
    with open_write(path) as file:
        file.write(data)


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


def exists(path: str) -> bool:
    if not is_remote(path):
        return os.path.exists(path)
    with _gfile(path) as gfile:
        return bool(gfile.exists(path))


def is_folder(path: str) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    with _gfile(path) as gfile:
        return bool(gfile.isdir(path))


def is_plain_file(path: str) -> bool:
    return exists(path) and not is_folder(path) and not os.path.islink(path)


def stat(path: str) -> Stat:
    if not is_remote(path):
        local = os.stat(path)
        return Stat(local.st_size, local.st_mtime_ns)
    with _gfile(path) as gfile:
        remote = gfile.stat(path)
    return Stat(remote.length, remote.mtime_nsec)


def _all_names(path: str) -> list[str]:
    try:
        if not is_remote(path):
            return os.listdir(path)
        with _gfile(path) as gfile:
            return [name.rstrip("/") for name in gfile.listdir(path) if name.rstrip("/")]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError:
        if exists(path) and not is_folder(path):
            return []
        raise


def list_folder(path: str) -> list[str]:
    """Returns the sorted names in a folder, without hidden ones. A missing folder is empty."""
    return sorted(name for name in _all_names(path) if not name.startswith("."))


def glob(pattern: str) -> list[str]:
    if not is_remote(pattern):
        return sorted(local_glob.glob(pattern, recursive=True))
    with _gfile(pattern) as gfile:
        return sorted(gfile.glob(pattern))


def make_folder(path: str) -> None:
    if not is_remote(path):
        os.makedirs(path, exist_ok=True)
        return
    with _gfile(path) as gfile:
        gfile.makedirs(path)


def copy(source: str, target: str) -> None:
    if not is_remote(source) and not is_remote(target):
        with open_read(source) as reading, open_write(target) as writing:
            shutil.copyfileobj(reading, writing)
        return
    with _drafting(target) as draft, _gfile(source) as gfile:
        gfile.copy(source, draft)


def remove(path: str) -> None:
    """Removes a file or a folder tree, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            with _gfile(path) as gfile:
                (gfile.rmtree if gfile.isdir(path) else gfile.remove)(path)
        elif os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.remove(path)


def remove_file(path: str) -> None:
    """Leaves a folder of that name alone."""
    if not is_folder(path):
        remove(path)


def remove_if_empty(folder: str) -> None:
    if not is_remote(folder):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    elif is_folder(folder) and not _all_names(folder):
        remove(folder)


def remove_files(folder: str, names: Iterable[str]) -> None:
    """Removes these files below a folder, drafts of them, and the folders that this empties."""
    files = {name for name in names if not os.path.isabs(name) and ".." not in name.split("/")}
    parents = {""}
    for name in files:
        while name := os.path.dirname(name):
            parents.add(name)
    for parent in sorted(parents, reverse=True):
        path = os.path.join(folder, parent).rstrip("/")
        for name in _all_names(path):
            draft = _DRAFT.fullmatch(name)
            if os.path.join(parent, draft[1] if draft else name) in files:
                remove_file(os.path.join(path, name))
        remove_if_empty(path)


def discard(path: str) -> None:
    """Clears up after an error without hiding it: a worker may still be writing there."""
    with contextlib.suppress(OSError):
        remove(path)


def files_under(folder: str) -> Iterator[str]:
    """Yields the path of every file below a folder, relative to it."""
    for name in list_folder(folder):
        child = os.path.join(folder, name)
        if is_folder(child):
            for below in files_under(child):
                yield os.path.join(name, below)
        else:
            yield name


def holds_model(folder: str) -> bool:
    return any(exists(os.path.join(folder, name)) for name in _GRAPH_FILES)


def copy_model(source: str, target: str, copy: Callable[[str, str], None] = copy) -> None:
    """Copies a SavedModel's graph last, so that a folder which has the graph is whole."""
    for name in sorted(files_under(source), key=lambda name: name in _GRAPH_FILES):
        copy(os.path.join(source, name), os.path.join(target, name))
