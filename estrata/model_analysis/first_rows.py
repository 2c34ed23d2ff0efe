"""The first rows of some files, from which the tasks and the columns' types are inferred."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata.columns import cells
from estrata.columns.arrow import is_text
from estrata.data.files.reader import nan_as_null
from estrata.errors import DataError
from estrata.prediction.input_files import InputBatch, InputFiles

_ENOUGH_ROWS, _ENOUGH_BYTES, _ENOUGH_FILES = 5000, 32 << 20, 100
_MAX_SEARCHED_ROWS = 1_000_000  # For a feature that few records have.


def _joined(batches: Sequence[InputBatch]) -> InputBatch:
    """Joins the batches, or as many of the first as have columns of matching types."""
    try:
        tables = [pa.table(batch.rows) for batch in batches]
        rows = pa.concat_tables(tables, promote_options="permissive").combine_chunks()
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return _joined(batches[: len(batches) // 2])
    starts = [0, *itertools.accumulate(map(len, tables))]

    def locate_row(row: int) -> str:
        index = bisect.bisect(starts, row) - 1
        return batches[index].locate_row(row - starts[index])

    return InputBatch(rows.to_batches()[0], locate_row)


def _has_value(values: pa.Array) -> NDArray[np.bool_]:
    values = nan_as_null(values)
    known = cells.as_text(values, cells.MISSING_TEXT) if is_text(values.type) else values
    return np.asarray(known.is_valid())


def first_rows(
    files: InputFiles, paths: Sequence[str], labels: Sequence[str], columns: Sequence[str]
) -> InputBatch:
    """Reads a few thousand rows, and more if need be to find a value in each of `columns`.

    Returns those that have any of `labels`.
    """
    kept: list[InputBatch] = []
    empty, rows, size, is_enough = set(columns), 0, 0, False
    numbered = ((n, b) for n, path in enumerate(paths) for b in files.read_split(files.open(path)))
    for number, batch in numbered:
        filled = {name for name in empty if _has_value(batch.rows[name]).any()}
        if not is_enough or filled:
            is_alike = not kept or batch.rows.schema.names == kept[0].rows.schema.names
            kept += [batch] * is_alike
        empty, rows, size = empty - filled, rows + len(batch.rows), size + batch.rows.nbytes
        is_enough = rows >= _ENOUGH_ROWS or size >= _ENOUGH_BYTES or number >= _ENOUGH_FILES
        if is_enough and (not empty or rows >= _MAX_SEARCHED_ROWS):
            break
    if not kept:
        raise DataError(f"{paths[0]} has no rows.")
    for name in empty:
        raise DataError(f"{paths[0]}: none of the first {rows:,} rows has a value for {name!r}.")
    first = _joined(kept)
    return first.where(np.any([_has_value(first.rows[name]) for name in labels], 0))
