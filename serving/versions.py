"""Publishes one model version under a TF Serving base path, where other pushes may be at work.

Each push keeps a lease file there, which names its process and the files that it writes. Cleaning
up after a dead push removes only those files.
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
from estrata.prediction.saved_model import complete_versions, versions_under

_LEASE = re.compile(r"\.push-([0-9]+)-([0-9a-f]{32})\.json")
_STAGING_FOLDER = re.compile(r"\.push-[0-9a-f]{32}")
_DRAFT = ".draft"
_ABANDONED_SECS = 24 * 3600
_REQUEST_SECS = 20
_TRIES = 20


def _pid_namespace() -> str:
    """Returns an id that two processes share only if they can see each other's process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/pid")
    except OSError:
        return uuid.uuid4().hex


def _write_lease(lease: str, files: Sequence[str]) -> None:
    owner = {"machine": _pid_namespace(), "pid": os.getpid(), "time": time.time(), "files": files}
    storage.write_status(lease, owner, _REQUEST_SECS)


def _read_leases(base_path: str) -> dict[str, Any]:
    """Returns the contents of each lease file, by its path."""
    owners = storage.read_statuses(base_path, ".push-", _REQUEST_SECS)
    return {
        os.path.join(base_path, name): owners[name] for name in filter(_LEASE.fullmatch, owners)
    }


def _reserved_versions(base_path: str) -> list[int]:
    """Lists the versions being written in place. With atomic renames, none needs reserving."""
    leases = [] if storage.renames_atomically(base_path) else _read_leases(base_path)
    return [int(lease.split("-")[-2]) for lease in leases]


def _push_folder(lease: str) -> str:
    """Returns where a push writes: a hidden folder if renames are atomic, else the version's."""
    base_path, name = os.path.split(lease)
    _, version, push_id = name.removesuffix(".json").split("-")
    is_staged = storage.renames_atomically(base_path)
    return os.path.join(base_path, f".push-{push_id}" if is_staged else version)


def _clean_up(lease: str, files: Sequence[str]) -> None:
    """Removes a push's lease, and its files unless they have become a version."""
    folder = _push_folder(lease)
    if files and (storage.renames_atomically(folder) or not storage.holds_model(folder)):
        storage.remove_files(folder, [*files, _DRAFT])
    storage.remove(lease)


def _is_dead(owner: Mapping[str, Any]) -> bool:
    if owner["machine"] != _pid_namespace():
        return bool(time.time() - owner["time"] > _ABANDONED_SECS)
    try:
        return psutil.Process(owner["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _clean_up_dead_pushes(base_path: str) -> None:
    leases = _read_leases(base_path)
    for lease, owner in leases.items():
        # The lease may be damaged, or another push may be cleaning it up too.
        with contextlib.suppress(OSError, KeyError, TypeError):
            if _is_dead(owner):
                _clean_up(lease, owner["files"])
    # Backward compatibility: removes the old staging folders of 0.1.0, which have no lease.
    if storage.renames_atomically(base_path):
        for name in filter(_STAGING_FOLDER.fullmatch, os.listdir(base_path)):
            folder = os.path.join(base_path, name)
            with contextlib.suppress(OSError):
                is_old = time.time() - os.lstat(folder).st_mtime > _ABANDONED_SECS
                if is_old and folder not in map(_push_folder, leases):
                    storage.remove(folder)


def _reserve(base_path: str) -> tuple[int, str]:
    """Returns a version that no other push will write in place, and the lease that reserves it.

    Object stores cannot create a file only if it is absent. So each push writes its lease before
    reading the others: if two want the same number, at least one sees the other and withdraws.
    """
    for _ in range(_TRIES):
        version = max([*_reserved_versions(base_path), *versions_under(base_path)], default=0) + 1
        lease = os.path.join(base_path, f".push-{version}-{uuid.uuid4().hex}.json")
        _write_lease(lease, [])
        is_sole_claim = _reserved_versions(base_path).count(version) <= 1
        if is_sole_claim and version not in versions_under(base_path):
            return version, lease
        storage.remove(lease)
        time.sleep(random.uniform(0, 0.5))
    raise ServingError(f"Other pushes keep writing to {base_path}. Push again later.")


def _check_newest(base_path: str, live: int | None) -> None:
    newest = max(complete_versions(base_path), default=None)
    if live is not None and (newest is None or newest < live):
        raise ServingError(f"Version {live} was removed from {base_path} meanwhile. Push again.")
    if newest != live:
        raise ServingError(
            f"Another push has just made {os.path.join(base_path, str(newest))}. Push again to "
            "check your model against that version."
        )


@contextlib.contextmanager
def _explaining_errors(base_path: str, live: int | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        with contextlib.suppress(OSError):
            _check_newest(base_path, live)  # A rename fails if another push got there first.
        raise ServingError(f"Cannot write to {base_path}: {error.strerror or error}") from None


def add_version(base_path: str, files: Mapping[str, str | bytes], live: int | None) -> int:
    """Writes each file, from a path or from bytes. `live` must still be the newest version.

    `files` must end with saved_model.pb, which appears last because it marks the version complete.
    """
    last = list(files)[-1]
    with _explaining_errors(base_path, live):
        _check_newest(base_path, live)
        # Reserve before cleaning up, or a version might be reused while its files are deleted.
        version, lease = _reserve(base_path)
        folder = _push_folder(lease)
        draft = os.path.join(folder, _DRAFT)
        try:
            with contextlib.suppress(PermissionError):  # Another user's lease may be unreadable.
                _clean_up_dead_pushes(base_path)
            _write_lease(lease, list(files))
            # Upload the last file as a draft, to keep the gap between checks and publication short.
            for name, source in files.items():
                target = draft if name == last else os.path.join(folder, name)
                if isinstance(source, bytes):
                    storage.write_bytes(target, source)
                else:
                    storage.copy(source, target)
            _check_newest(base_path, live)
            if not storage.exists(lease):
                raise ServingError("The push took over a day, and was cleaned up. Push again.")
            storage.copy(draft, os.path.join(folder, last))
            storage.discard(draft)
            if storage.renames_atomically(base_path):
                os.rename(folder, os.path.join(base_path, str(version)))
        finally:
            with contextlib.suppress(OSError):  # The next push will try again.
                _clean_up(lease, list(files))
    return version
