"""Cuts rows into slices, by one column or by several crossed."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata.columns.arrow import cast_to_text, decode_values, unchunk
from estrata.columns.limits import MAX_SLICE_VALUES
from estrata.errors import DataError
from estrata.sampling import bins
from estrata.types import Rows

CROSS = " × "  # noqa: RUF001
_SIGN = CROSS.strip()
_PART = re.compile(rf'(?:^|{CROSS})("(?:[^"\\]|\\.)*"|[^{_SIGN}]*?)(?={CROSS}|\Z)')

BinEdges = Mapping[str, Sequence[float]]


def _joined(values: Sequence[str]) -> str:
    """Names a combination. A value that could pass for part of another one is quoted."""
    if len(values) == 1:
        return values[0]
    return CROSS.join(
        json.dumps(value, ensure_ascii=False) if _SIGN in value or value[:1] == '"' else value
        for value in values
    )


def _split(name: str, count: int) -> list[str]:
    if count == 1:
        return [name]
    return [json.loads(part) if part[:1] == '"' else part for part in _PART.findall(name)]


def check_count(key: str, values: int) -> None:
    """Refuses a slicing that has too many values. Missing values may make one more."""
    if values > MAX_SLICE_VALUES + 1:
        raise DataError(
            f"Slicing by {key!r} gives more than {MAX_SLICE_VALUES:,} slices, the limit. "
            "Slice by fewer columns, or by a column with fewer values."
        )


def _encoded(rows: Rows, column: str, edges: BinEdges) -> tuple[list[str], NDArray[np.intp]]:
    """Returns the names of one column's slices, and each row's index into them."""
    values = decode_values(unchunk(rows.column(column)))
    if pa.types.is_nested(values.type):
        raise DataError(f"The slice column {column!r} holds {values.type}, not one value a row.")
    if column_edges := edges.get(column):
        values = bins.binned(values, column_edges)
    elif pa.types.is_null(values.type):
        values = values.cast(pa.string())
    encoded = values.dictionary_encode("encode")
    # Only the distinct values are cast to text. Two of them may get one name, like NaN and null.
    try:
        names = cast_to_text(encoded.dictionary).fill_null(bins.MISSING).dictionary_encode()
    except pa.ArrowInvalid as error:
        raise DataError(f"The slice column {column!r} holds bytes that are not text.") from error
    indices = np.asarray(names.indices, np.intp)[np.asarray(encoded.indices)]
    return names.dictionary.to_pylist(), indices


def members(
    rows: Rows, columns: Sequence[str], edges: BinEdges, *, is_limited: bool = True
) -> dict[str, NDArray[np.intp]]:
    """Returns the row indices of each combination of values that occurs, by its name."""
    combinations: list[tuple[str, ...]] = [()]
    ids = np.zeros(rows.num_rows, np.intp)
    for position, column in enumerate(columns):
        names, indices = _encoded(rows, column, edges)
        pairs: Sequence[int] = range(len(names))
        if position:
            encoded = pa.array(ids * len(names) + indices).dictionary_encode()
            pairs, indices = encoded.dictionary.to_pylist(), np.asarray(encoded.indices, np.intp)
        if is_limited:
            check_count(CROSS.join(columns), len(pairs))
        combinations = [(*combinations[i // len(names)], names[i % len(names)]) for i in pairs]
        ids = indices
    order = np.argsort(ids.astype(np.min_scalar_type(len(combinations))), kind="stable")
    parts = np.split(order, np.cumsum(np.bincount(ids)))[:-1]
    return dict(zip(map(_joined, combinations), parts, strict=True))


def _rank(value: str, edges: Sequence[float] | None) -> tuple[bool, float, str]:
    if edges:
        return False, bins.bin_index(value, edges), value
    try:
        number = float(value)
    except ValueError:
        number = math.inf
    return value == bins.MISSING, math.inf if math.isnan(number) else number, value


def sort_key(name: str, columns: Sequence[str], edges: BinEdges) -> list[Any]:
    """Orders slices column by column: numbers and bins ascending, then text, then missing."""
    values = _split(name, len(columns))
    return [_rank(value, edges.get(column)) for column, value in zip(columns, values, strict=True)]
