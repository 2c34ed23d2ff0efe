"""The progress of a pipeline. Its workers may be anywhere, so they tell it in files' names."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from estrata import progress, storage


class Tally(NamedTuple):
    folder: str | None  # None if nobody is watching.

    def add(self, name: object, rows: int, work: int) -> None:
        """Work that a runner repeats has the same name, and so counts once."""
        if self.folder:
            storage.write_bytes(os.path.join(self.folder, f"{name}_{rows}_{work}"), b"")


@contextlib.contextmanager
def tallying(title: str, total: int, scratch: str) -> Iterator[Tally]:
    """Shows what workers add, which comes to `total` work in the end."""
    if not progress.is_wanted():
        yield Tally(None)
        return
    folder, counted = os.path.join(scratch, "progress"), set[str]()

    def look(shown: progress.Progress) -> None:
        for name in set(storage.list_folder(folder)) - counted:
            if not name.startswith("."):  # A draft.
                counted.add(name)
                shown.advance(*map(int, name.split("_")[-2:]))

    try:
        with progress.Progress(title, total, look):
            yield Tally(folder)
    finally:
        storage.discard(folder)
