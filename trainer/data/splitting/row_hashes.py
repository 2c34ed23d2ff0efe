"""Hashes of rows' values, which are the same in every process and for every file format."""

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


def combine(first: Hashes, second: NDArray[np.integer]) -> Hashes:
    return mix(mix(first) + second.astype(np.uint64))


def _hash_distinct(values: pa.Array) -> tuple[Hashes, NDArray[np.integer]]:
    """The hash of each distinct text, and each cell's index into those. Missing counts as empty."""
    import pandas as pd

    array = values.dictionary_encode()
    distinct = np.append(array.dictionary.to_numpy(zero_copy_only=False), np.array("", object))
    indices = array.indices.fill_null(len(distinct) - 1) if array.null_count else array.indices
    return pd.util.hash_array(distinct, categorize=False), indices.to_numpy()


def _hash_lists(values: pa.Array) -> Hashes:
    lengths = pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
    ends = np.cumsum(lengths)
    items = _hash_cells(values.flatten())
    items = combine(items, np.arange(1, len(items) + 1) - np.repeat(ends - lengths, lengths))
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(items)])
    return running[ends] - running[ends - lengths]


def _hash_cells(values: pa.Array) -> Hashes:
    if pa.types.is_nested(values.type):
        return _hash_lists(values)
    if is_text(values.type):
        return np.take(*_hash_distinct(values))
    # Zero and NaN each have several bit patterns.
    numbers = as_floats(values) + 0.0
    numbers[np.isnan(numbers)] = np.nan
    return numbers.view(np.uint64)


def _hash_column(name: str, values: pa.Array | pa.ChunkedArray) -> Hashes:
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    hashes, indices = (
        _hash_distinct(values) if is_text(values.type) else (_hash_cells(values), None)
    )
    hashes = mix(mix(hashes) + np.uint64(zlib.crc32(name.encode())))
    return hashes if indices is None else hashes.take(indices)


def hash_columns(rows: Rows, names: Iterable[str]) -> Hashes:
    """Hashes each row's values in these columns. The order of the columns does not matter."""
    total = np.zeros(rows.num_rows, np.uint64)
    for name in names:
        total += _hash_column(name, rows.column(name))
    return total


def hash_rows(schema: Schema, rows: Rows) -> Hashes:
    """Hashes each row's features and labels, but not its key or weight."""
    return hash_columns(rows, (column.name for column in (*schema.features, *schema.labels)))
