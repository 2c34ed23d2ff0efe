"""Shows a pipeline's progress. Workers on any machine report it in the names of empty files."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from estrata import progress, storage


class ProgressReporter(NamedTuple):
    folder: str | None  # None if progress is not shown.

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
