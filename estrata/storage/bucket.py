"""Cloud Storage, through Google's Python client.

TensorFlow's client fetches 64 MiB for each open or seek, caches a file's size for 5 s, and lets a
request stall for a minute. Changing those settings would change them for the user's input too.
"""

import base64
import bisect
import contextlib
import contextvars
import errno
import functools
import io
import os
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, cast

import google.auth
import requests
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage import Blob, Client
from google.cloud.storage.retry import DEFAULT_RETRY
from google.oauth2.credentials import Credentials

from estrata.storage.store import Stat, Store, is_hidden

_CONNECTIONS = 32
_IDLE_SECS = 20
_RETRY = DEFAULT_RETRY.with_delay(initial=0.1, maximum=10)
_CALL: dict[str, Any] = {"timeout": _IDLE_SECS, "retry": _RETRY}
_SECS_BETWEEN_WRITES = 1.05  # The service takes one write per second to an object.
_STATUS_KEY, _MAX_STATUS_LENGTH = "estrata", 8000  # An object's own metadata may take 8 KiB.
_LISTING_FIELDS = "items(name,size,updated,generation,crc32c,metadata),prefixes,nextPageToken"


def _credentials() -> Any:
    """The credentials that TensorFlow's client would choose, since both read the same files."""
    if token := os.environ.get("GOOGLE_AUTH_TOKEN_FOR_TESTING"):
        return Credentials(token)
    try:
        return google.auth.default(Client.SCOPE)[0]
    except DefaultCredentialsError:
        return AnonymousCredentials()


@functools.cache
def _client() -> Client:
    credentials = _credentials()
    session = AuthorizedSession(credentials)
    session.mount("https://", requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))
    return Client(project=None, credentials=credentials, _http=session)


os.register_at_fork(after_in_child=_client.cache_clear)


@contextlib.contextmanager
def _request(path: str) -> Iterator[tuple[Any, str]]:
    """Yields the bucket and the object's name, and turns the client's errors into `OSError`."""
    bucket, _, name = path.removeprefix("gs://").partition("/")
    try:
        yield _client().bucket(bucket), name
    except exceptions.NotFound as error:
        raise OSError(errno.ENOENT, "No such bucket or object", path) from error
    except (exceptions.Unauthorized, exceptions.Forbidden, GoogleAuthError) as error:
        message = f"{error} To sign in, run `gcloud auth application-default login`"
        raise OSError(errno.EACCES, message, path) from error
    except Exception as error:  # The client's errors have no common base class.
        if isinstance(error, OSError) and not isinstance(error, requests.RequestException):
            raise
        raise OSError(errno.EIO, str(error), path) from error


@contextlib.contextmanager
def _object(path: str) -> Iterator[Blob]:
    with _request(path) as (bucket, name):
        if not name or name.endswith("/"):
            raise OSError(errno.ENOENT, "A folder, not a file", path)
        yield bucket.blob(name)


class _Listing:
    """Every object below a folder, at one moment."""

    def __init__(self, folder: str) -> None:
        self.folder = folder.rstrip("/") + "/"
        self.blobs = {self.folder + name: blob for name, blob in _list_objects(folder).items()}
        self._paths = sorted(self.blobs)

    def below(self, folder: str, start: str, delimiter: str | None) -> dict[str, Blob | None]:
        objects: dict[str, Blob | None] = {}
        first = bisect.bisect_left(self._paths, folder + start)
        end = bisect.bisect_left(self._paths, folder + start + _LAST_CHARACTER)
        for path in self._paths[first:end]:
            name = path.removeprefix(folder)
            if delimiter and delimiter in name:
                objects[name.partition(delimiter)[0] + delimiter] = None
            else:
                objects[name] = self.blobs[path]
        return objects


_LAST_CHARACTER = chr(0x10FFFF)
_cached_listing = contextvars.ContextVar[_Listing | None]("listing", default=None)


def _listing_covering(path: str) -> _Listing | None:
    listing = _cached_listing.get()
    return listing if listing and f"{path}/".startswith(listing.folder) else None


def _metadata(path: str) -> Blob:
    if listing := _listing_covering(path):
        if path.endswith("/") or path not in listing.blobs:
            raise OSError(errno.ENOENT, "No such object", path)
        return listing.blobs[path]
    with _object(path) as blob:
        blob.reload(**_CALL)
        return blob


def _stat(blob: Blob) -> Stat:
    return Stat(blob.size, round(blob.updated.timestamp() * 1000) * 1_000_000)


def _list_objects(folder: str, start: str = "", **options: Any) -> dict[str, Blob | None]:
    """The objects below a folder, by relative name. With a `delimiter`, folders are None."""
    if cached := _listing_covering(folder):
        return cached.below(folder.rstrip("/") + "/", start, options.get("delimiter"))
    with contextlib.suppress(FileNotFoundError), _request(folder) as (bucket, name):
        prefix = f"{name.rstrip('/')}/" if name else ""
        listing = bucket.list_blobs(
            prefix=prefix + start, fields=_LISTING_FIELDS, **_CALL | options
        )
        objects = {blob.name: blob for blob in listing} | dict.fromkeys(listing.prefixes)
        return {name.removeprefix(prefix): blob for name, blob in objects.items()}
    return {}


def _delete(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), _request(path) as (bucket, name):
        if name:
            bucket.delete_blob(name, **_CALL)


class _Reader(io.BufferedIOBase):
    """Makes one request for each read, so read large blocks. `files.remote` adds read-ahead.

    It is tied to the object's generation at the first read, and fails if the object is replaced.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._generation: int | None = None
        self._size: int | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += self._known_size()
        elif whence == os.SEEK_CUR:
            offset += self._position
        if offset < 0:
            raise OSError(errno.EINVAL, "Cannot seek to before the start", self._path)
        self._position = offset
        return offset

    def _known_size(self) -> int:
        if self._size is None:
            blob = _metadata(self._path)
            self._generation, self._size = self._generation or blob.generation, blob.size
        return self._size

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        if size == 0 or (self._size is not None and start >= self._size):
            return b""
        wanted = None if size is None or size < 0 else size
        with _object(self._path) as blob:
            try:
                data: bytes = blob.download_as_bytes(
                    start=start,
                    end=None if wanted is None else start + wanted - 1,
                    raw_download=True,
                    checksum=None,  # The store has none for a range.
                    if_generation_match=self._generation,
                    **_CALL,
                )
            except exceptions.RequestRangeNotSatisfiable:
                data = b""
            except exceptions.PreconditionFailed:
                raise OSError(errno.ESTALE, "Replaced while it was read", self._path) from None
            self._generation = self._generation or blob.generation
        self._position += len(data)
        if (data or not start) and (wanted is None or len(data) < wanted):
            self._size = self._position
        return data


class BucketStore(Store):
    """An upload is atomic, so it needs no temporary file."""

    def __init__(self) -> None:
        self._written_at: dict[str, float] = {}

    @contextlib.contextmanager
    def rate_limited_write(self, path: str) -> Iterator[None]:
        since = time.monotonic() - _SECS_BETWEEN_WRITES
        time.sleep(max(0, self._written_at.get(path, since) - since))
        yield
        for other, written_at in self._written_at.copy().items():
            if written_at < since:
                self._written_at.pop(other, None)
        self._written_at[path] = time.monotonic()

    @contextlib.contextmanager
    def cached_listing(self, folder: str) -> Iterator[None]:
        token = _cached_listing.set(_listing_covering(folder) or _Listing(folder))
        try:
            yield
        finally:
            _cached_listing.reset(token)

    def open_read(self, path: str) -> IO[bytes]:
        return cast(IO[bytes], _Reader(path))

    def read_bytes(self, path: str) -> bytes:
        with _object(path) as blob:
            return bytes(blob.download_as_bytes(raw_download=True, **_CALL))

    @contextlib.contextmanager
    def open_write(self, path: str) -> Iterator[IO[bytes]]:
        with tempfile.NamedTemporaryFile(prefix="estrata-upload-") as spool:
            with open(spool.name, "wb") as file:
                yield file
            self._upload(spool.name, path)

    def _upload(self, local: str, path: str) -> None:
        with self.rate_limited_write(path), _object(path) as blob:
            blob.upload_from_filename(local, checksum="crc32c", **_CALL)

    def write_status(self, path: str, text: str, seconds: float) -> None:
        with self.rate_limited_write(path), _object(path) as blob:
            if len(text) <= _MAX_STATUS_LENGTH:
                blob.metadata = {_STATUS_KEY: text}  # A listing returns metadata, but no content.
            blob.upload_from_string(text, timeout=seconds, retry=_RETRY)

    def read_statuses(self, folder: str, prefix: str, seconds: float) -> dict[str, str | None]:
        objects = _list_objects(folder, prefix, delimiter="/", timeout=seconds)
        return {
            name: (blob.metadata or {}).get(_STATUS_KEY) for name, blob in objects.items() if blob
        }

    def copy(self, source: str, target: str, reader: Store) -> None:
        if "://" not in source:
            self._upload(source, target)
        elif reader is not self:
            super().copy(source, target, reader)
        else:
            with self.rate_limited_write(target), _object(source) as old, _object(target) as new:
                token = new.rewrite(old, **_CALL)[0]
                while token:
                    token = new.rewrite(old, token, **_CALL)[0]

    def is_plain_file(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(_metadata(path))
        return False

    def is_folder(self, path: str) -> bool:
        return bool(_list_objects(path, max_results=1))

    def exists(self, path: str) -> bool:
        return self.is_plain_file(path) or self.is_folder(path)

    def stat(self, path: str) -> Stat:
        try:
            return _stat(_metadata(path))
        except FileNotFoundError:
            if self.is_folder(path):
                return Stat(0, 0)
            raise

    def checksum(self, path: str) -> str:
        return f"crc32c:{base64.b64decode(_metadata(path).crc32c).hex()}"

    def names(self, folder: str) -> list[str]:
        return list({name.rstrip("/") for name in _list_objects(folder, delimiter="/")} - {""})

    def stats_under(self, folder: str) -> dict[str, Stat]:
        objects = _list_objects(folder)
        files = [name for name in objects if os.path.basename(name) and not is_hidden(name)]
        return {name: _stat(objects[name]) for name in sorted(files, key=lambda n: n.split("/"))}

    def files_under(self, folder: str) -> Iterator[str]:
        return iter(self.stats_under(folder))

    def paths_matching(self, folder: str, pattern: str) -> Iterator[str]:
        is_deep = "/" in pattern or pattern == "**"
        start = re.split(r"[*?[]", pattern)[0]
        for name in _list_objects(folder, start, delimiter=None if is_deep else "/"):
            name = name.rstrip("/")
            while name:
                yield name
                name = name.rpartition("/")[0]

    def make_folder(self, path: str) -> None:
        """Does nothing: a folder exists as soon as it holds a file."""

    def remove(self, path: str) -> None:
        below = [path.rstrip("/") + "/" + name for name in _list_objects(path)]
        _delete(path)
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            list(pool.map(_delete, below))

    def remove_if_empty(self, folder: str) -> None:
        """Deletes only TensorFlow's folder marker, so a file written meanwhile is safe."""
        if list(_list_objects(folder, max_results=2)) == [""]:
            _delete(folder.rstrip("/") + "/")
