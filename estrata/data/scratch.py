"""Chooses the folder for a pipeline's intermediate files: a local one if the workers are local."""

import contextlib
import errno
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from estrata import storage
from estrata.data import runner
from estrata.data.files.remote import size_of

T = TypeVar("T")
_PREFIX = "estrata-scratch-"
_SCRATCH_BYTES_PER_INPUT_BYTE = 4


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned() -> None:
    """Deletes the folders of killed commands. Keeps empty ones, which may not be locked yet."""
    for folder in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{_PREFIX}*")):
        with contextlib.suppress(OSError):
            if os.stat(folder).st_uid == os.getuid() and os.listdir(folder):
                with _locked(folder):
                    shutil.rmtree(folder)


def with_scratch(
    work: Callable[[str], T], shared: str, inputs: Sequence[str], beam_arguments: Sequence[str]
) -> T:
    """Calls `work` with a scratch folder, which is normally `shared`.

    If `shared` is remote and the workers are local, uses the local disk unless that lacks room.
    """
    if not storage.is_remote(shared) or not runner.is_local(beam_arguments):
        return work(shared)
    _remove_abandoned()
    needed_bytes = _SCRATCH_BYTES_PER_INPUT_BYTE * sum(map(size_of, inputs))
    if shutil.disk_usage(tempfile.gettempdir()).free > needed_bytes:
        try:
            with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, _locked(folder):
                return work(folder)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
    return work(shared)
