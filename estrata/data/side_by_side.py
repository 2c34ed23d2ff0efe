"""Joins two readings of the same rows, whose batches differ in size."""

import itertools
from collections.abc import Iterable, Iterator

import pyarrow as pa


def side_by_side(
    batches: Iterable[pa.RecordBatch], others: Iterable[pa.RecordBatch], mismatch: Exception
) -> Iterator[pa.RecordBatch]:
    """Adds the columns of `others` to `batches`. Raises `mismatch` if either has more rows."""
    others = iter(others)
    waiting: list[pa.RecordBatch] = []
    for rows in filter(len, batches):
        while sum(map(len, waiting)) < len(rows):
            if (more := next(others, None)) is None:
                raise mismatch
            waiting.append(more)
        joined = pa.concat_batches(waiting)
        for name in joined.schema.names:
            rows = rows.append_column(name, joined[name][: len(rows)])
        waiting = [joined[len(rows) :]]
        yield rows
    if any(map(len, itertools.chain(waiting, others))):
        raise mismatch
