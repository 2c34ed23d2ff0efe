"""Locks a job folder for one command at a time, and lets other replicas wait for its data."""

import contextlib
import time
from collections.abc import Callable, Iterator

from estrata import storage
from estrata.errors import JobError, MissingRoleError
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.lifecycle.coordination.presence import Presence
from trainer.runs.recognition import recognised
from trainer.runs.written_files import WrittenFiles

_OWNER = "owner"
_COMMAND = "command.json"


@contextlib.contextmanager
def owning(folder: str, command: str) -> Iterator[WrittenFiles]:
    """Locks a folder against other runs, and yields the record of the files written there."""
    ledger = Ledger(folder)
    owner = storage.read_json(ledger.path(_COMMAND))
    if owner not in (None, command):
        raise JobError(f"{folder} belongs to `estrata {owner}`. Choose another --job-dir.")
    try:
        presence = Presence(ledger.path(_OWNER), "run").__enter__()
    except OSError as error:
        raise JobError(f"Cannot write to the job folder {folder}: {error.strerror}.") from None
    try:
        presence.claim(folder)
        presence.stop_watching()
        presence.remove_dead_members()
        written = WrittenFiles(folder)
        written.begin(recognised(folder, command), is_new=owner is None)
        storage.write_json(ledger.path(_COMMAND), command)
        is_settled = command != "search"  # Dask's workers may outlive a stopped search.
        try:
            yield written
            is_settled = True
        finally:
            with contextlib.suppress(OSError):  # The next command records what this one missed.
                written.end(recognised(folder, command), is_settled)
    finally:
        presence.__exit__(None, None, None)


def await_preparation(job_dir: str, is_ready: Callable[[], bool]) -> None:
    """Waits until the data is ready. Times out only if no process holds the folder's lock."""
    if is_ready():
        return
    with Presence(Ledger(job_dir).path(_OWNER), "waiting", watched="run") as presence:
        last_seen = time.monotonic()
        while not is_ready():
            if any(owner.status == "alive" for owner in presence.members("run")):
                last_seen = time.monotonic()
            if time.monotonic() - last_seen > presence.timing.wait:
                raise MissingRoleError(
                    f"Waited {presence.timing.wait:g} s for the chief to prepare the data in "
                    f"{job_dir}."
                )
            time.sleep(2 * presence.timing.poll)
