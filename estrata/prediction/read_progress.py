"""How far prediction has read into its files, in bytes."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from estrata.data.files.formats import Format
from estrata.data.files.parquet import Parquet
from estrata.data.files.remote import position_of_reader, size_of
from estrata.progress import Progress

TITLE = "Predicting"


def total_bytes(paths: Sequence[str]) -> int:
    return sum(map(size_of, paths))


def with_bytes(
    batches: Iterable[pa.RecordBatch], file: Format
) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Each batch that is made from a whole file, and about how many of its bytes that took."""
    size, all_rows = size_of(file.path), None
    if isinstance(file, Parquet):  # It reads a whole row group at once.
        with file.open() as opened:
            all_rows = opened.metadata.num_rows
    rows = done = 0
    for batch in batches:
        rows += batch.num_rows
        reached = size * rows // all_rows if all_rows else position_of_reader()
        more = max((size if reached is None else min(reached, size)) - done, 0)
        done += more
        yield batch, more


def advancing(
    progress: Progress | None, batches: Iterable[pa.RecordBatch], file: Format
) -> Iterator[pa.RecordBatch]:
    for batch, size in with_bytes(batches, file):
        if progress:
            progress.advance(batch.num_rows, size)
        yield batch
