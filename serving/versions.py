"""Writes one version under a base path, where other pushes may be running or may have died.

Each push keeps a note there of who it is and what it writes. Nothing else is ever removed.
"""

import contextlib
import json
import os
import random
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import tensorflow as tf

from estrata.errors import ServingError
from estrata.prediction.saved_model import is_saved_model, versions_under

gfile = tf.io.gfile
_NOTE = re.compile(r"\.push-([0-9]+)-([0-9a-f]{32})\.json")
_STAGE = re.compile(r"\.push-[0-9a-f]{32}")
_DRAFT = ".draft"
_ABANDONED_SECS = 24 * 3600
_TRIES = 20


def whole_versions(base_path: str) -> dict[int, str]:
    return {
        version: path for version, path in versions_under(base_path).items() if is_saved_model(path)
    }


def _can_rename(base_path: str) -> bool:
    return "://" not in base_path and not base_path.startswith("/gcs/")


def _write(path: str, data: str | bytes) -> None:
    with gfile.GFile(path, "wb") as file:
        file.write(data)


def _machine() -> str:
    """Equal for two processes only if they can see each other's process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/pid")
    except OSError:
        return uuid.uuid4().hex


def _write_note(note: str, files: Sequence[str]) -> None:
    owner = {"machine": _machine(), "pid": os.getpid(), "time": time.time()}
    _write(note, json.dumps(owner | {"files": files}))


def _notes(base_path: str) -> dict[str, int]:
    """The version that each push has asked for, by the path of its note."""
    found = filter(None, map(_NOTE.fullmatch, gfile.listdir(base_path)))
    return {os.path.join(base_path, match[0]): int(match[1]) for match in found}


def _folder_of(note: str) -> str:
    """Where that push writes: a hidden folder if it can be renamed, or else the version's."""
    base_path, name = os.path.split(note)
    _, version, push_id = name.removesuffix(".json").split("-")
    return os.path.join(base_path, f".push-{push_id}" if _can_rename(base_path) else version)


def _undo(note: str, files: Sequence[str]) -> None:
    folder = _folder_of(note)
    if files and (_can_rename(folder) or not is_saved_model(folder)):
        own = {os.path.join(folder, name) for name in [*files, _DRAFT]}
        for parent, _, names in gfile.walk(folder, topdown=False):
            for path in own.intersection(os.path.join(parent, name) for name in names):
                gfile.remove(path)
            if gfile.isdir(parent) and not gfile.listdir(parent):
                gfile.rmtree(parent)
    gfile.remove(note)


def _is_dead(owner: Mapping[str, Any]) -> bool:
    if owner["machine"] != _machine():
        return bool(time.time() - owner["time"] > _ABANDONED_SECS)
    try:
        return psutil.Process(owner["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _clear_after_the_dead(base_path: str) -> None:
    for note in _notes(base_path):
        # The note may be half written, or another push may be clearing it up too.
        with contextlib.suppress(tf.errors.OpError, ValueError, KeyError, TypeError):
            with gfile.GFile(note, "rb") as file:
                owner = json.loads(file.read())
            if _is_dead(owner):
                _undo(note, owner["files"])
    if _can_rename(base_path):  # Release 0.1.0 kept no notes.
        noted = set(map(_folder_of, _notes(base_path)))
        for name in filter(_STAGE.fullmatch, os.listdir(base_path)):
            stage = os.path.join(base_path, name)
            with contextlib.suppress(OSError):
                if stage not in noted and time.time() - os.lstat(stage).st_mtime > _ABANDONED_SECS:
                    shutil.rmtree(stage)


def _reserve(base_path: str) -> tuple[int, str]:
    """Returns a version that no other push will write in place, and the note that holds it.

    A store has no exclusive create. So each push writes its note before it looks at the others':
    of two that want one number, at least one sees the other and withdraws.
    """
    for _ in range(_TRIES):
        reserved = [] if _can_rename(base_path) else _notes(base_path).values()
        version = max([*reserved, *versions_under(base_path)], default=0) + 1
        note = os.path.join(base_path, f".push-{version}-{uuid.uuid4().hex}.json")
        _write_note(note, [])
        is_alone = _can_rename(base_path) or list(_notes(base_path).values()).count(version) == 1
        if is_alone and version not in versions_under(base_path):
            return version, note
        gfile.remove(note)
        time.sleep(random.uniform(0, 0.5))
    raise ServingError(f"Other pushes keep writing to {base_path}. Push again later.")


def _check_newest(base_path: str, live: int | None) -> None:
    if (newest := max(whole_versions(base_path), default=None)) != live:
        raise ServingError(
            f"Another push has just made {os.path.join(base_path, str(newest))}. Push again, to be "
            "checked against it."
        )


@contextlib.contextmanager
def _explained(base_path: str, live: int | None) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, OSError) as error:
        with contextlib.suppress(tf.errors.OpError):
            _check_newest(base_path, live)  # A rename fails if another push got there first.
        cause = error.strerror if isinstance(error, OSError) else error.message
        raise ServingError(f"Cannot write to {base_path}: {cause}") from None


def _copy(files: Mapping[str, str | bytes], folder: str) -> None:
    for name, source in files.items():
        target = os.path.join(folder, name)
        gfile.makedirs(os.path.dirname(target))
        if isinstance(source, bytes):
            _write(target, source)
        else:
            gfile.copy(source, target)


def add_version(base_path: str, files: Mapping[str, str | bytes], live: int | None) -> int:
    """Writes each file, from a path or from bytes. `live` must still be the newest version.

    The last file makes it a version, so that appears whole, and only after all the others.
    """
    *others, last = files
    with _explained(base_path, live):
        gfile.makedirs(base_path)
        _check_newest(base_path, live)
        # First, so that a dead push's number is not used again while another still clears it up.
        version, note = _reserve(base_path)
        folder = _folder_of(note)
        try:
            _clear_after_the_dead(base_path)
            if base_path.startswith("gs://"):
                time.sleep(1)  # A bucket takes one write a second to the note.
            _write_note(note, list(files))
            _copy({name: files[name] for name in others} | {_DRAFT: files[last]}, folder)
            _check_newest(base_path, live)
            if not gfile.exists(note):
                raise ServingError("The push took over a day, and was cleared up. Push again.")
            gfile.rename(os.path.join(folder, _DRAFT), os.path.join(folder, last))
            if _can_rename(base_path):
                os.rename(folder, os.path.join(base_path, str(version)))
        finally:
            with contextlib.suppress(tf.errors.OpError):  # The next push will see to it.
                _undo(note, list(files))
    return version
