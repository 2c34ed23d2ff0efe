"""How far prediction has read into its files, in bytes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from estrata.data.files.formats import Format
from estrata.data.files.parquet import Parquet
from estrata.data.files.remote import position_of_reader, size_of

_Batch = TypeVar("_Batch", bound=tuple[Any, ...])
TITLE = "Predicting"


def total_bytes(paths: Sequence[str]) -> int:
    return sum(map(size_of, paths))


def with_bytes(batches: Iterable[_Batch], file: Format) -> Iterator[tuple[_Batch, int]]:
    """Pairs each batch of a whole file with about how many of the file's bytes it took.

    A batch is a tuple that begins with its rows.
    """
    size, all_rows = size_of(file.path), None
    if isinstance(file, Parquet):  # It reads a whole row group at once.
        with file.open() as opened:
            all_rows = opened.metadata.num_rows
    rows = done = 0
    for batch in batches:
        rows += batch[0].num_rows
        reached = size * rows // all_rows if all_rows else position_of_reader()
        more = max((size if reached is None else min(reached, size)) - done, 0)
        done += more
        yield batch, more
