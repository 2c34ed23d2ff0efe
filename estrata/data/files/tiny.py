"""Tiny files, which cost more to open than to keep.

Preparation reads its first rows to infer the columns, which may take in every file, and then reads
them again.
"""

import contextlib
from collections.abc import Iterator, Sequence

from estrata.data.files.discovery import open_file
from estrata.data.files.formats import Format, Split, only_batch
from estrata.data.files.remote import size_of
from estrata.data.options import ReadOptions

TINY_BYTES = 20_000
_MOST_HELD_BYTES = 32 << 20
_BYTES_PER_COLUMN = 500  # About what Arrow takes for an array, apart from its cells.
# None for a file that is still to be read.
_files: dict[str, Format | None] = {}


@contextlib.contextmanager
def holding(paths: Sequence[str]) -> Iterator[None]:
    """Meanwhile, this process may open each of these files only once."""
    _files.update(dict.fromkeys(paths))
    try:
        yield
    finally:
        for path in paths:
            _files.pop(path, None)


def opened(path: str, options: ReadOptions) -> Format:
    file = _files.get(path)
    return file if file and file.options == options else open_file(path, options)


def each_held(paths: Sequence[str], options: ReadOptions) -> Iterator[Format]:
    room = _MOST_HELD_BYTES
    for path in paths:
        file = opened(path, options)
        is_wanted = file.held is None and path in _files and room > 0 and size_of(path) < TINY_BYTES
        if is_wanted and (batch := only_batch(file.read_own(Split()))):
            file.held, _files[path] = [batch], file
        for cells, _ in file.held or ():
            room -= cells.get_total_buffer_size() + _BYTES_PER_COLUMN * cells.num_columns
        yield file
