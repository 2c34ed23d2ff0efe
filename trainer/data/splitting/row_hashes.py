"""Hashes of what rows hold, equal in every process, piece and file format."""

import zlib
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns.arrow import is_text
from estrata.columns.statistics import as_floats
from estrata.sampling.randomness import mix
from estrata.types import Rows
from trainer.data.schema import Schema

Hashes: TypeAlias = NDArray[np.uint64]


def combined(first: Hashes, second: NDArray[np.integer]) -> Hashes:
    return mix(mix(first) + second.astype(np.uint64))


def _of_distinct(values: pa.Array) -> tuple[Hashes, NDArray[np.integer]]:
    """The hash of each distinct text, and each cell's place among them. A missing one is ""."""
    import pandas as pd

    coded = values.dictionary_encode()
    distinct = np.append(coded.dictionary.to_numpy(zero_copy_only=False), np.array("", object))
    places = coded.indices.fill_null(len(distinct) - 1) if coded.null_count else coded.indices
    return pd.util.hash_array(distinct, categorize=False), places.to_numpy()


def _of_lists(values: pa.Array) -> Hashes:
    lengths = pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
    ends = np.cumsum(lengths)
    items = _of_cells(values.flatten())
    items = combined(items, np.arange(1, len(items) + 1) - np.repeat(ends - lengths, lengths))
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(items)])
    return running[ends] - running[ends - lengths]


def _of_cells(values: pa.Array) -> Hashes:
    if pa.types.is_nested(values.type):
        return _of_lists(values)
    if is_text(values.type):
        return np.take(*_of_distinct(values))
    # Zero and NaN each have several bit patterns.
    numbers = as_floats(values) + 0.0
    numbers[np.isnan(numbers)] = np.nan
    return numbers.view(np.uint64)


def _of_column(name: str, values: pa.Array | pa.ChunkedArray) -> Hashes:
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    hashes, places = _of_distinct(values) if is_text(values.type) else (_of_cells(values), None)
    hashes = mix(mix(hashes) + np.uint64(zlib.crc32(name.encode())))
    return hashes if places is None else hashes.take(places)


def of_columns(rows: Rows, names: Iterable[str]) -> Hashes:
    """A sum over the columns, so their order does not matter."""
    total = np.zeros(rows.num_rows, np.uint64)
    for name in names:
        total += _of_column(name, rows.column(name))
    return total


def content(schema: Schema, rows: Rows) -> Hashes:
    """Equal for copies of a row: all that a model learns from, whatever its key or weight."""
    return of_columns(rows, (column.name for column in (*schema.features, *schema.labels)))
