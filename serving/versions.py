"""Writes one version under a base path, where other pushes may be running or may have died.

Each push keeps a note there that names its process and its files. Only those files are ever
removed.
"""

import contextlib
import os
import random
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from estrata import storage
from estrata.errors import ServingError
from estrata.prediction.saved_model import versions_under, whole_versions

_NOTE = re.compile(r"\.push-([0-9]+)-([0-9a-f]{32})\.json")
_STAGING_FOLDER = re.compile(r"\.push-[0-9a-f]{32}")
_DRAFT = ".draft"
_ABANDONED_SECS = 24 * 3600
_REQUEST_SECS = 20
_TRIES = 20


def _machine() -> str:
    """Equal for two processes only if they can see each other's process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/pid")
    except OSError:
        return uuid.uuid4().hex


def _write_note(note: str, files: Sequence[str]) -> None:
    owner = {"machine": _machine(), "pid": os.getpid(), "time": time.time(), "files": files}
    storage.write_status(note, owner, _REQUEST_SECS)


def _notes(base_path: str) -> dict[str, Any]:
    """What each push's note holds, by its path."""
    found = storage.read_statuses(base_path, ".push-", _REQUEST_SECS)
    return {os.path.join(base_path, name): found[name] for name in filter(_NOTE.fullmatch, found)}


def _reserved_versions(base_path: str) -> list[int]:
    """The versions that pushes are writing in place. There are none where a folder is renamed."""
    notes = [] if storage.renames_atomically(base_path) else _notes(base_path)
    return [int(note.split("-")[-2]) for note in notes]


def _folder_of(note: str) -> str:
    """Where a push writes: a hidden folder if that can be renamed, or else the version's own."""
    base_path, name = os.path.split(note)
    _, version, push_id = name.removesuffix(".json").split("-")
    is_staged = storage.renames_atomically(base_path)
    return os.path.join(base_path, f".push-{push_id}" if is_staged else version)


def _clean_up(note: str, files: Sequence[str]) -> None:
    """Removes a push's note, and its files unless they have become a version."""
    folder = _folder_of(note)
    if files and (storage.renames_atomically(folder) or not storage.holds_model(folder)):
        storage.remove_files(folder, [*files, _DRAFT])
    storage.remove(note)


def _is_dead(owner: Mapping[str, Any]) -> bool:
    if owner["machine"] != _machine():
        return bool(time.time() - owner["time"] > _ABANDONED_SECS)
    try:
        return psutil.Process(owner["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _clean_up_dead_pushes(base_path: str) -> None:
    notes = _notes(base_path)
    for note, owner in notes.items():
        # The note may be damaged, or another push may be cleaning it up too.
        with contextlib.suppress(OSError, KeyError, TypeError):
            if _is_dead(owner):
                _clean_up(note, owner["files"])
    if storage.renames_atomically(base_path):  # Release 0.1.0 kept no notes.
        for name in filter(_STAGING_FOLDER.fullmatch, os.listdir(base_path)):
            folder = os.path.join(base_path, name)
            with contextlib.suppress(OSError):
                is_old = time.time() - os.lstat(folder).st_mtime > _ABANDONED_SECS
                if is_old and folder not in map(_folder_of, notes):
                    storage.remove(folder)


def _reserve(base_path: str) -> tuple[int, str]:
    """Returns a version that no other push will write in place, and the note that reserves it.

    A store has no exclusive create. So each push writes its note before it looks at the others':
    of two that want one number, at least one sees the other and withdraws.
    """
    for _ in range(_TRIES):
        version = max([*_reserved_versions(base_path), *versions_under(base_path)], default=0) + 1
        note = os.path.join(base_path, f".push-{version}-{uuid.uuid4().hex}.json")
        _write_note(note, [])
        is_alone = _reserved_versions(base_path).count(version) <= 1
        if is_alone and version not in versions_under(base_path):
            return version, note
        storage.remove(note)
        time.sleep(random.uniform(0, 0.5))
    raise ServingError(f"Other pushes keep writing to {base_path}. Push again later.")


def _check_newest(base_path: str, live: int | None) -> None:
    if (newest := max(whole_versions(base_path), default=None)) != live:
        raise ServingError(
            f"Another push has just made {os.path.join(base_path, str(newest))}. Push again, to be "
            "checked against it."
        )


@contextlib.contextmanager
def _explaining_errors(base_path: str, live: int | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        with contextlib.suppress(OSError):
            _check_newest(base_path, live)  # A rename fails if another push got there first.
        raise ServingError(f"Cannot write to {base_path}: {error.strerror}") from None


def add_version(base_path: str, files: Mapping[str, str | bytes], live: int | None) -> int:
    """Writes each file, from a path or from bytes. `live` must still be the newest version.

    The last file is what makes the folder a version, so it appears only after all the others.
    """
    last = list(files)[-1]
    with _explaining_errors(base_path, live):
        _check_newest(base_path, live)
        # First, so that a dead push's number is not used again while another still cleans it up.
        version, note = _reserve(base_path)
        folder = _folder_of(note)
        draft = os.path.join(folder, _DRAFT)
        try:
            with contextlib.suppress(PermissionError):  # Another user's note may be unreadable.
                _clean_up_dead_pushes(base_path)
            _write_note(note, list(files))
            # The last file is uploaded as a draft, so that little time follows the checks below.
            for name, source in files.items():
                target = draft if name == last else os.path.join(folder, name)
                if isinstance(source, bytes):
                    storage.write_bytes(target, source)
                else:
                    storage.copy(source, target)
            _check_newest(base_path, live)
            if not storage.exists(note):
                raise ServingError("The push took over a day, and was cleaned up. Push again.")
            storage.copy(draft, os.path.join(folder, last))
            storage.discard(draft)
            if storage.renames_atomically(base_path):
                os.rename(folder, os.path.join(base_path, str(version)))
        finally:
            with contextlib.suppress(OSError):  # The next push will try again.
                _clean_up(note, list(files))
    return version
