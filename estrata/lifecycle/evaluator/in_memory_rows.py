"""Recognises a sample's rows in a program's memory, by their values.

A program may load a sample and yet give other rows to an input, so the input's own columns are
compared with the sample's. They may have been shuffled, rescaled or filtered.
"""

import contextlib
import csv
import functools
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
from google.protobuf.message import DecodeError

from estrata import storage
from estrata.lifecycle.training import closures
from estrata.sampling import sample_files

_MIN_ROWS = 20
_MAX_COLUMNS = 64
_MAX_IMPUTED_VALUES = 3  # Distinct values that a program may put in missing or clipped cells.
_TOLERANCE = 1e-6
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZ": "bz2", b"\xfd7": "xz", b"(\xb5": "zstd", b"PK": "zip"}


def tables_in(roots: Iterable[Any]) -> list[Any]:
    """The arrays, frames and lists of rows that the roots hold."""
    return [
        value
        for value in closures.reachable(roots)
        if isinstance(value, (*closures.TABLES, list)) and getattr(value, "ndim", None) != 0
        if len(value) >= _MIN_ROWS
    ]


def _as_text(cell: Any) -> str:
    text = cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)
    return text.rstrip("\0")  # NumPy's string arrays drop trailing NULs.


def _as_numbers(cells: pd.Series) -> np.ndarray:
    """A column's sorted values, without missing cells. Strings become their hashes."""
    if cells.dtype.kind not in "biuf":
        cells = cells.dropna().map(_as_text)
        numbers = pd.to_numeric(cells, errors="coerce")
        is_text = 2 * numbers.count() < len(cells)
        cells = cells.map(hash) if is_text else numbers
    with np.errstate(over="ignore"):
        values = cells.dropna().to_numpy(np.float32).astype(np.float64)
    return np.sort(values[np.isfinite(values)])


def _columns(table: Any) -> list[np.ndarray]:
    if isinstance(table, np.ndarray) and not table.dtype.names:
        table = table.reshape(len(table), -1)[:, :_MAX_COLUMNS]
    with contextlib.suppress(ValueError, TypeError):  # The value is not a table.
        if isinstance(table, list):
            table = [_cells(row) for row in table]
        return [_as_numbers(cells) for _, cells in pd.DataFrame(table).items()]
    return []


def _cells(row: Any) -> list[Any]:
    leaves = [np.ravel(leaf)[:_MAX_COLUMNS] for leaf in tf.nest.flatten(row)]
    return [cell for leaf in leaves for cell in leaf.tolist()]


def _record_cells(record: bytes) -> dict[Any, Any]:
    cells: dict[Any, Any] = {"record": record}
    with contextlib.suppress(DecodeError, UnicodeDecodeError):
        for name, feature in tf.train.Example.FromString(record).features.feature.items():
            values = getattr(feature, kind).value if (kind := feature.WhichOneof("kind")) else []
            cells |= {(name, index): value for index, value in enumerate(values[:4])}
    return cells


def _read(path: str) -> pd.DataFrame:
    data = storage.read_bytes(path)
    if data.startswith(b"PAR1"):
        return pd.read_parquet(io.BytesIO(data))
    for compression in ("", "GZIP", "ZLIB"):
        with contextlib.suppress(tf.errors.OpError):
            if records := list(tf.compat.v1.io.tf_record_iterator(path, compression)):
                return pd.DataFrame(map(_record_cells, records))
    return pd.read_csv(
        io.BytesIO(data),
        sep=None,
        header=None,
        dtype=str,
        engine="python",
        compression=_COMPRESSIONS.get(data[:2]),
        encoding_errors="replace",
        on_bad_lines="skip",
    )


@functools.lru_cache(16)
def _sample_columns(files: tuple[tuple[str, storage.Stat], ...]) -> list[np.ndarray]:
    frames = [_read(path) for path, _ in files]
    if frames[1:] and len({str(frame.iloc[0].tolist()) for frame in frames}) == 1:
        frames = [frame[1:] for frame in frames]  # Each begins with the header.
    return _columns(pd.concat(frames, ignore_index=True))


def _min_max_scaled(values: np.ndarray) -> np.ndarray:
    scaled: np.ndarray = (values - values[0]) / (values[-1] - values[0])
    return scaled


def _are_among(column: np.ndarray, sampled: np.ndarray, tolerance: float) -> bool:
    values, counts = np.unique(column, return_counts=True)
    firsts = np.searchsorted(sampled, values - tolerance)
    ends = np.searchsorted(sampled, values + tolerance, side="right")
    return bool(np.sum(ends - firsts < counts) <= _MAX_IMPUTED_VALUES)


def _is_same_column(column: np.ndarray, sampled: np.ndarray) -> bool:
    """Whether both have the same values, equally often, on any scale and with either sign."""
    if len(column) != len(sampled):
        return False
    column, sampled = _min_max_scaled(column), _min_max_scaled(sampled)
    return any(np.abs(each - sampled).max() <= _TOLERANCE for each in (column, 1 - column[::-1]))


def _is_subset(column: np.ndarray, sampled: np.ndarray) -> bool:
    """Whether the values are a subset of the sample's, as they are or after min-max scaling."""
    if _are_among(column, sampled, 0):
        return True
    return _are_among(_min_max_scaled(column), _min_max_scaled(sampled), _TOLERANCE)


def _varying(columns: Iterable[np.ndarray]) -> list[np.ndarray]:
    return [each for each in columns if len(each) >= _MIN_ROWS and each[0] < each[-1]]


def _seldom_repeats(column: np.ndarray) -> bool:
    return 2 * len(np.unique(column)) >= len(column)


def match_files(tables: Sequence[Any], files: Sequence[str]) -> bool:
    """Whether a column of the tables is one of these files', shuffled, rescaled or filtered."""
    if not files:
        return False
    try:
        sampled = _varying(_sample_columns(tuple((path, storage.stat(path)) for path in files)))
    except (OSError, ValueError, csv.Error):
        return False
    longest = max(map(len, sampled), default=0)
    # Any similar table has the same categories. So a column that repeats its values is evidence
    # only if the program has loaded the whole sample, and holds about as many rows.
    is_loaded = sample_files.loaded.issuperset(files)
    continuous = list(filter(_seldom_repeats, sampled))
    columns = (each for table in tables if len(table) <= longest for each in _columns(table))
    for column in _varying(columns)[:_MAX_COLUMNS]:
        if any(_is_same_column(column, each) for each in sampled):
            return True
        holds_most = is_loaded and 2 * len(column) >= longest
        comparable = sampled if holds_most else continuous if _seldom_repeats(column) else []
        if len(np.unique(column)) >= _MIN_ROWS and any(_is_subset(column, x) for x in comparable):
            return True
    return False
