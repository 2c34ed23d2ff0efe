"""Paths that TensorFlow can take literally.

It reads a checkpoint's path as a pattern, and has no way to escape one. So it cannot restore from
`data [old]`, and when it drops an old checkpoint of `run?` it drops that of `run2` as well.
"""

import contextlib
import hashlib
import os
import re
import stat

from estrata import storage
from estrata.errors import EstrataError

# Up to the end of the last name that holds a pattern character.
_PATTERN_PART = re.compile(r".*[\[*?\\][^/]*", re.DOTALL)


def _links_folder() -> str:
    # Not $TMPDIR: a ps is handed the chief's path, so all machines must spell it alike.
    folder = f"/tmp/estrata-links-{os.getuid()}"
    os.makedirs(folder, 0o700, exist_ok=True)
    found = os.lstat(folder)
    if found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise EstrataError(f"{folder} must be a folder that only you can write to.")
    return folder


def literal(path: str) -> str:
    """The path itself or, if it would read as a pattern, a way to it through a symbolic link."""
    scheme = "file://" if path.startswith("file://") else ""
    full = storage.absolute(path.removeprefix(scheme))
    if not (found := _PATTERN_PART.match(full)):
        return path
    if storage.is_remote(full):
        raise EstrataError(
            f"TensorFlow cannot restore a model from {path}, because it reads [, *, ? and \\ as a "
            "pattern. Choose a name without them."
        )
    link = os.path.join(_links_folder(), hashlib.sha256(os.fsencode(found[0])).hexdigest()[:32])
    with contextlib.suppress(FileExistsError):
        os.symlink(found[0], link)
    return scheme + link + full[found.end() :]
