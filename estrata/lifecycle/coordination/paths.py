"""Keeps TensorFlow from reading a checkpoint's path as a glob pattern.

TensorFlow has no way to escape a pattern. So it cannot restore from `data [old]`, and when it
deletes an old checkpoint of `run?` it deletes that of `run2` as well.
"""

import contextlib
import hashlib
import os
import re
import stat

from estrata import storage
from estrata.errors import EstrataError

# Matches a path up to the end of its last component that has a glob character.
_PATTERN_PART = re.compile(r".*[\[*?\\][^/]*", re.DOTALL)


def _links_folder() -> str:
    # Not $TMPDIR: the chief sends its path to each ps, so it must be the same on every machine.
    folder = f"/tmp/estrata-links-{os.getuid()}"
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise EstrataError(f"{folder} must be a folder that only you can write to.")
    return folder


def literal(path: str) -> str:
    """Returns the path or, if it has glob characters, an equivalent through a symbolic link."""
    scheme = "file://" if path.startswith("file://") else ""
    full = storage.absolute(path.removeprefix(scheme))
    if not (match := _PATTERN_PART.match(full)):
        return path
    if storage.is_remote(full):
        raise EstrataError(
            f"TensorFlow cannot restore a model from {path}, because it reads [, *, ? and \\ as a "
            "pattern. Choose a name without them."
        )
    link = os.path.join(_links_folder(), hashlib.sha256(os.fsencode(match[0])).hexdigest()[:32])
    with contextlib.suppress(FileExistsError):
        os.symlink(match[0], link)
    return scheme + link + full[match.end() :]
