"""Shows a pipeline's progress. Workers on any machine report it in the names of empty files."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from estrata import progress, storage

_POLL_SECS = 0.2


class ProgressReporter(NamedTuple):
    folder: str | None  # None if nothing follows the progress.

    def add(self, name: object, rows: int, work: int) -> None:
        """Reports finished work. Each `name` counts once, even if a runner retries the task."""
        if self.folder:
            storage.write_bytes(os.path.join(self.folder, f"{name}_{rows}_{work}"), b"")


@contextlib.contextmanager
def show_progress(title: str, total: int, scratch: str) -> Iterator[ProgressReporter]:
    """Shows the progress that workers report, out of `total` units of work."""
    if not progress.is_wanted():
        yield ProgressReporter(None)
        return
    folder, counted_files = os.path.join(scratch, "progress"), set[str]()

    def poll(display: progress.Progress) -> None:
        for name in set(storage.list_folder(folder)) - counted_files:
            if not name.startswith("."):  # A file that is still being written.
                counted_files.add(name)
                display.advance(*map(int, name.split("_")[-2:]))

    try:
        with progress.Progress(title, total, poll):
            yield ProgressReporter(folder)
    finally:
        storage.discard(folder)


@contextlib.contextmanager
def watch_progress(on_progress: Callable[[], None], scratch: str) -> Iterator[ProgressReporter]:
    """Calls `on_progress`, on a thread, each time that workers have reported more work."""
    folder, has_ended = os.path.join(scratch, "progress"), threading.Event()

    def watch() -> None:
        reports = 0
        while not has_ended.wait(_POLL_SECS):
            if reports < (reports := len(storage.list_folder(folder))):
                on_progress()

    threading.Thread(target=watch, name="estrata-progress", daemon=True).start()
    try:
        yield ProgressReporter(folder)
    finally:
        has_ended.set()
