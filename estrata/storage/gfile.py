"""The other URIs that TensorFlow has a file system for, such as `file://` and `ram://`."""

import contextlib
import errno
import io
from collections.abc import Iterator
from typing import IO, Any, cast

import tensorflow as tf

from estrata.storage.store import Stat, Store


@contextlib.contextmanager
def _gfile(path: str) -> Iterator[Any]:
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


class GfileStore(Store):
    def __init__(self, path: str) -> None:
        # A script that imports tensorflow-io registers more schemes.
        if (scheme := path.partition("://")[0]) not in tf.io.gfile.get_registered_schemes():
            message = f"estrata cannot reach {scheme}:// paths. Use gs://, or a mounted folder"
            raise OSError(errno.EPROTONOSUPPORT, message, path)

    def open_read(self, path: str) -> IO[bytes]:
        return io.BufferedReader(_RemoteFile(path, "rb"))

    def _create(self, path: str) -> IO[bytes]:
        return cast(IO[bytes], _RemoteFile(path, "wb"))

    def _rename(self, source: str, target: str) -> None:
        with _gfile(target) as gfile:
            gfile.rename(source, target, overwrite=True)

    def names(self, folder: str) -> list[str]:
        try:
            with _gfile(folder) as gfile:
                return [name.rstrip("/") for name in gfile.listdir(folder) if name.rstrip("/")]
        except OSError as error:
            if error.errno == errno.ENOENT or self.is_plain_file(folder):
                return []
            raise

    def exists(self, path: str) -> bool:
        with _gfile(path) as gfile:
            return bool(gfile.exists(path))

    def is_folder(self, path: str) -> bool:
        with _gfile(path) as gfile:
            return bool(gfile.isdir(path))

    def stat(self, path: str) -> Stat:
        with _gfile(path) as gfile:
            status = gfile.stat(path)
        return Stat(status.length, status.mtime_nsec)

    def make_folder(self, path: str) -> None:
        with _gfile(path) as gfile:
            gfile.makedirs(path)

    def remove(self, path: str) -> None:
        with _gfile(path) as gfile:
            (gfile.rmtree if gfile.isdir(path) else gfile.remove)(path)

    def remove_if_empty(self, folder: str) -> None:
        if self.is_folder(folder) and not self.names(folder):
            self.remove(folder)
