"""The operations that differ between stores, and how each is done on a plain path."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from typing import IO, NamedTuple

TEMPORARY_NAME = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp", re.DOTALL)


class Stat(NamedTuple):
    size: int
    modified_ns: int


def is_hidden(relative_path: str) -> bool:
    return any(name.startswith(".") for name in relative_path.split("/"))


class Store:
    """The store of plain paths. A store of URIs overrides at least the methods that touch files."""

    def open_read(self, path: str) -> IO[bytes]:
        return open(path, "rb")

    def _create(self, path: str) -> IO[bytes]:
        return open(path, "wb")

    def _rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def names(self, folder: str) -> list[str]:
        """The names in a folder, hidden ones included. Anything but a folder has none."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(folder)
        return []

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def stat(self, path: str) -> Stat:
        status = os.stat(path)
        return Stat(status.st_size, status.st_mtime_ns)

    def make_folder(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def remove(self, path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.remove(path)

    def remove_if_empty(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(folder)

    # The rest is built on the methods above.

    @contextlib.contextmanager
    def open_write(self, path: str) -> Iterator[IO[bytes]]:
        """Opens a file that appears complete when it is closed. An error keeps the old file."""
        folder, name = os.path.split(path)
        self.make_folder(folder or ".")
        temporary = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.tmp")
        try:
            with self._create(temporary) as file:
                yield file
            self._rename(temporary, path)
        except BaseException as error:
            if isinstance(error, OSError) and error.filename in (None, temporary):
                error.filename = path
            with contextlib.suppress(OSError):
                self.remove(temporary)
            raise

    def is_plain_file(self, path: str) -> bool:
        return self.exists(path) and not self.is_folder(path) and not os.path.islink(path)

    def checksum(self, path: str) -> str | None:
        """The checksum that the store keeps of a file, if any: `crc32c:` and eight hex digits."""
        return None

    def read_bytes(self, path: str) -> bytes:
        with self.open_read(path) as file:
            # To the end, not to a size taken earlier: the file may have been replaced since.
            return b"".join(iter(lambda: file.read(1 << 20), b""))

    def write_bytes(self, path: str, data: bytes) -> None:
        with self.open_write(path) as file:
            file.write(data)

    def copy(self, source: str, target: str, reader: "Store") -> None:
        with reader.open_read(source) as reading, self.open_write(target) as writing:
            shutil.copyfileobj(reading, writing, 1 << 23)

    def rate_limited_write(self, path: str) -> contextlib.AbstractContextManager[None]:
        """Wraps a write that TensorFlow makes, waiting first until the store accepts another."""
        return contextlib.nullcontext()

    def cached_listing(self, folder: str) -> contextlib.AbstractContextManager[None]:
        """Answers queries about a folder from one listing, within a block that writes nothing."""
        return contextlib.nullcontext()

    def files_under(self, folder: str) -> Iterator[str]:
        """Yields the path of every file below a folder, relative to it, without hidden ones."""
        for name in sorted(name for name in self.names(folder) if not is_hidden(name)):
            child = os.path.join(folder, name)
            if self.is_folder(child):
                for below in self.files_under(child):
                    yield os.path.join(name, below)
            else:
                yield name

    def stats_under(self, folder: str) -> dict[str, Stat]:
        """The `Stat` of each of `files_under`. A bucket lists a thousand per request."""
        return {name: self.stat(os.path.join(folder, name)) for name in self.files_under(folder)}

    def paths_matching(self, folder: str, pattern: str) -> Iterator[str]:
        """Yields, relative to a folder, at least the files and folders that match a pattern."""
        first, _, rest = pattern.partition("/")
        for name in self.names(folder):
            yield name
            child = os.path.join(folder, name)
            if (rest or first == "**") and self.is_folder(child):
                for below in self.paths_matching(child, pattern if first == "**" else rest):
                    yield f"{name}/{below}"

    def write_status(self, path: str, text: str, seconds: float) -> None:
        self.write_bytes(path, text.encode())

    def read_statuses(self, folder: str, prefix: str, seconds: float) -> dict[str, str | None]:
        """Each file's text by name, or None if the caller must read the file."""
        return {name: None for name in self.names(folder) if name.startswith(prefix)}
