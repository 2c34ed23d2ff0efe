"""Records the files that estrata writes in a folder, so that it never touches anyone else's.

A file is recorded before it is moved into place. Files that other processes write, such as
checkpoints, are recorded when the command ends, or by the next command if this one was killed.
`recognition` finds those files.
"""

import contextlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import pydantic

from estrata import storage
from estrata.errors import JobError
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.storage.checksums import crc32c

_RECORD = "written.json"
_DRAFTS = r"drafts-[0-9a-f]{32}"
_HEAD_BYTES = 16
_THREADS = 16
# Training appends to these files, or overwrites them.
_CHANGED_IN_PLACE = r"checkpoint|model\.ckpt-.*|logs/.*|(eval/)?events\..*"


class Stamp(pydantic.BaseModel):
    size: int
    modified_ns: int
    head: str  # The first bytes, in hex.
    checksum: str  # In Cloud Storage's format, so that a folder can be moved to a bucket.


class _Record(pydantic.BaseModel):
    files: dict[str, list[Stamp]] = {}  # Two stamps while a file is being replaced.
    theirs: set[str] = set()  # Files that look like ours, but were there before the command.
    is_settled: bool = False  # Whether the last command recorded all that it wrote.


def read_head(path: str, size: int) -> bytes:
    with storage.open_read(path) as file:
        return file.read(size)


def _checksum(path: str) -> str:
    if stored := storage.checksum(path):
        return stored
    with storage.open_read(path) as file:
        return f"crc32c:{crc32c(file).hex()}"


def _stamp(path: str) -> Stamp:
    head = read_head(path, _HEAD_BYTES).hex()
    return Stamp(**storage.stat(path)._asdict(), head=head, checksum=_checksum(path))


def _stamp_if_exists(path: str) -> Stamp | None:
    with contextlib.suppress(FileNotFoundError):
        return _stamp(path)
    return None


def _matches(stamp: Stamp, path: str) -> bool:
    """Whether a file still has the stamp's content, even if it was moved or touched."""
    size, modified_ns = storage.stat(path)
    is_checkpoint = os.path.basename(path).startswith(("checkpoint", "model.ckpt-"))
    if is_checkpoint and size < stamp.size:  # A truncated checkpoint is still ours.
        return stamp.head.startswith(read_head(path, _HEAD_BYTES).hex())
    if size != stamp.size:
        return False
    return modified_ns == stamp.modified_ns or _checksum(path) == stamp.checksum


def _move(source: str, target: str) -> None:
    if storage.is_remote(target):
        storage.copy(source, target)
    else:
        storage.make_folder(os.path.dirname(target))
        os.replace(source, target)


class WrittenFiles:
    """The files that estrata wrote in a folder, by relative name. Get one from `owning`."""

    def __init__(self, folder: str) -> None:
        self.folder, self._ledger = folder, Ledger(folder)
        try:
            self._record = _Record.model_validate(storage.read_json(self._ledger.path(_RECORD)))
        except pydantic.ValidationError:  # A new folder has no record, nor has one from 0.1.0.
            self._record = _Record()
        self._saved = b""

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def _save(self) -> None:
        if (content := self._record.model_dump_json().encode()) != self._saved:
            storage.write_bytes(self._ledger.path(_RECORD), content)
            self._saved = content

    def _adopt(self, recognised: Iterable[str]) -> None:
        """Records files that another process wrote for us."""
        files = self._record.files
        with storage.cached_listing(self.folder):
            names = [
                name
                for name in set(recognised) - self._record.theirs
                if name not in files
                or (re.fullmatch(_CHANGED_IN_PLACE, name) and not self.owns(name))
            ]
        with ThreadPoolExecutor(_THREADS) as pool:
            stamps = pool.map(_stamp_if_exists, map(self.path, names))
            files.update({name: [s] for name, s in zip(names, stamps, strict=True) if s})

    def begin(self, recognised: set[str], is_new: bool) -> None:
        """Starts a command. If the folder `is_new` to estrata, no existing file is adopted."""
        record = self._record
        with storage.cached_listing(self.folder):
            record.files = {n: s for n, s in record.files.items() if storage.exists(self.path(n))}
            if not record.is_settled and not is_new:
                self._adopt(recognised)
            record.theirs = {name for name in recognised if not self.owns(name)}
        record.is_settled = False
        for name in storage.list_folder(self._ledger.path()):
            if re.fullmatch(_DRAFTS, name):
                storage.discard(self._ledger.path(name))
        self._save()

    def end(self, recognised: set[str], is_settled: bool) -> None:
        """Ends a command. `is_settled` is false if its processes may still write files."""
        self._adopt(recognised)
        self._record.is_settled = is_settled
        self._save()

    def owns(self, name: str) -> bool:
        """Whether estrata wrote this file, and no one has changed it since."""
        stamps, path = self._record.files.get(name, []), self.path(name)
        return (
            bool(stamps) and storage.is_plain_file(path) and any(_matches(s, path) for s in stamps)
        )

    def is_recorded(self, name: str) -> bool:
        return name in self._record.files

    def names(self, pattern: str) -> list[str]:
        """Lists our files whose names match a regular expression."""
        return self._owned(sorted(n for n in self._record.files if re.fullmatch(pattern, n)))

    def _owned(self, names: Iterable[str]) -> list[str]:
        if not (recorded := list(filter(self.is_recorded, names))):
            return []
        with storage.cached_listing(self.folder):
            return list(filter(self.owns, recorded))

    def require_free(self, names: Iterable[str], folders: Iterable[str] = ()) -> None:
        """Raises an error if someone else's file has one of these file or folder names."""
        names, needed = set(names), set()
        for folder in {*folders, *map(os.path.dirname, names)}:
            while folder:
                needed.add(folder)
                folder = os.path.dirname(folder)
        with storage.cached_listing(self.folder):
            candidates = [name for name in names if not self.owns(name)]
            candidates += [name for name in needed if not storage.is_folder(self.path(name))]
            taken = sorted(
                name
                for name in candidates
                if storage.exists(self.path(name)) or os.path.islink(self.path(name))
            )
        if taken:
            more = f" (and {len(taken) - 1} more, such as {taken[1]!r})" if taken[1:] else ""
            what = "is damaged or was changed" if self.is_recorded(taken[0]) else "is not estrata's"
            raise JobError(
                f"{self.folder} holds {taken[0]!r}, which {what}{more}, and this command must "
                "write there. Move it away and run the command again, or choose another --job-dir."
            )

    def remove(self, pattern: str) -> None:
        """Removes our files that match a regular expression, and any folders left empty."""
        self.remove_named(self.names(pattern))

    def remove_named(self, names: Iterable[str]) -> None:
        names = self._owned(names)
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(storage.remove, map(self.path, names)))
        for name in names:
            del self._record.files[name]
            with contextlib.suppress(OSError):  # Not empty, or in a bucket, which has no folders.
                while name := os.path.dirname(name):
                    os.rmdir(self.path(name))
        self._save()

    @contextlib.contextmanager
    def drafts(self) -> Iterator[str]:
        """Yields a temporary folder. Write files there under their final names, then `publish`."""
        folder = self._ledger.path(f"drafts-{uuid.uuid4().hex}")
        try:
            yield folder
        finally:
            storage.discard(folder)

    def publish(self, drafts: str, names: Iterable[str] | None = None) -> None:
        """Moves drafts into place: the named ones, or all that are there."""
        names = list(storage.files_under(drafts) if names is None else names)
        self.require_free(names)
        sources, files = [os.path.join(drafts, name) for name in names], self._record.files
        with ThreadPoolExecutor(_THREADS) as pool:
            stamps = dict(zip(names, pool.map(_stamp, sources), strict=True))
            for name, stamp in stamps.items():
                files[name] = [stamp, *files.get(name, [])]
            self._save()
            list(pool.map(_move, sources, map(self.path, names)))
        for name, stamp in stamps.items():
            files[name] = [stamp]

    def write(self, name: str, content: bytes) -> None:
        if self.owns(name) and storage.read_bytes(self.path(name)) == content:
            return
        with self.drafts() as drafts:
            storage.write_bytes(os.path.join(drafts, name), content)
            self.publish(drafts)
