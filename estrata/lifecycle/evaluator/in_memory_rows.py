"""Recognises a sample's rows in a program's memory, by their values.

That a program has loaded a sample does not say which of its inputs holds those rows, if any does.
"""

import collections
import contextlib
import csv
import functools
import gc
import inspect
import io
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
from google.protobuf.message import DecodeError

from estrata import storage
from estrata.lifecycle.training.closures import is_of_a_library
from estrata.sampling import sample_files

_FEWEST_ROWS = 20
_MOST_OBJECTS = 20_000
_MOST_COLUMNS = 64
_FILLED_IN = 3  # Values that a program makes up, for missing cells and for those it clips.
_TOLERANCE = 1e-6
_TABLES = (np.ndarray, pd.DataFrame, pd.Series)
_OPAQUE = (type, types.ModuleType, types.FrameType, tf.Graph, tf.Operation, tf.Variable)
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZ": "bz2", b"\xfd7": "xz", b"(\xb5": "zstd", b"PK": "zip"}


def _used_by(code: types.CodeType, module_globals: dict[str, Any]) -> Iterator[Any]:
    yield from map(module_globals.get, code.co_names)
    for constant in code.co_consts:
        is_code = isinstance(constant, types.CodeType)
        yield from _used_by(constant, module_globals) if is_code else [constant]


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """The objects that Python code holds, nearest first."""
    pending, seen = collections.deque(roots), dict[int, Any]()
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.popleft()
        if id(value) in seen or isinstance(value, _OPAQUE):
            continue
        seen[id(value)] = value
        if isinstance(value, tf.__internal__.EagerTensor):
            pending.append(value.numpy())
        elif isinstance(value, types.FunctionType):
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            if not is_of_a_library(value):
                pending += _used_by(value.__code__, value.__globals__)
        elif isinstance(value, types.GeneratorType):
            pending += inspect.getgeneratorlocals(value).values()
        else:
            yield value
            if not isinstance(value, _TABLES):
                pending += gc.get_referents(value)[: 4 * _MOST_COLUMNS]


def tables_in(roots: Iterable[Any]) -> list[Any]:
    """The arrays, frames and lists of rows among them."""
    return [
        value
        for value in reachable(roots)
        if isinstance(value, (*_TABLES, list)) and getattr(value, "ndim", None) != 0
        if len(value) >= _FEWEST_ROWS
    ]


def _as_text(cell: Any) -> str:
    text = cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)
    return text.rstrip("\0")  # As NumPy keeps texts.


def _as_numbers(cells: pd.Series) -> np.ndarray:
    """Sorted, without missing cells. A text stands for its hash."""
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
        table = table.reshape(len(table), -1)[:, :_MOST_COLUMNS]
    with contextlib.suppress(ValueError, TypeError):  # It is no table.
        if isinstance(table, list):
            table = [_cells(row) for row in table]
        return [_as_numbers(cells) for _, cells in pd.DataFrame(table).items()]
    return []


def _cells(row: Any) -> list[Any]:
    leaves = [np.ravel(leaf)[:_MOST_COLUMNS] for leaf in tf.nest.flatten(row)]
    return [cell for leaf in leaves for cell in leaf.tolist()]


def _record_cells(record: bytes) -> dict[Any, Any]:
    cells: dict[Any, Any] = {"record": record}
    with contextlib.suppress(DecodeError, UnicodeDecodeError):
        for name, feature in tf.train.Example.FromString(record).features.feature.items():
            values = getattr(feature, kind).value if (kind := feature.WhichOneof("kind")) else []
            cells |= {(name, place): value for place, value in enumerate(values[:4])}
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


def _spanning_one(values: np.ndarray) -> np.ndarray:
    spanned: np.ndarray = (values - values[0]) / (values[-1] - values[0])
    return spanned


def _are_among(held: np.ndarray, drawn: np.ndarray, tolerance: float) -> bool:
    values, counts = np.unique(held, return_counts=True)
    firsts = np.searchsorted(drawn, values - tolerance)
    ends = np.searchsorted(drawn, values + tolerance, side="right")
    return bool(np.sum(ends - firsts < counts) <= _FILLED_IN)


def _is_all_of(held: np.ndarray, drawn: np.ndarray) -> bool:
    """The same values, as often, on any scale and in either direction."""
    if len(held) != len(drawn):
        return False
    held, drawn = _spanning_one(held), _spanning_one(drawn)
    return any(np.abs(each - drawn).max() <= _TOLERANCE for each in (held, 1 - held[::-1]))


def _is_part_of(held: np.ndarray, drawn: np.ndarray) -> bool:
    """Its values, at most as often, as they stand or on another scale with the same ends."""
    return _are_among(held, drawn, 0) or _are_among(
        _spanning_one(held), _spanning_one(drawn), _TOLERANCE
    )


def _varying(columns: Iterable[np.ndarray]) -> list[np.ndarray]:
    return [each for each in columns if len(each) >= _FEWEST_ROWS and each[0] < each[-1]]


def _seldom_repeats(column: np.ndarray) -> bool:
    return 2 * len(np.unique(column)) >= len(column)


def are_from(tables: Sequence[Any], files: Sequence[str]) -> bool:
    """Whether a column of the tables is one of these files', shuffled, rescaled or filtered."""
    if not files:
        return False
    try:
        drawn = _varying(_sample_columns(tuple((path, storage.stat(path)) for path in files)))
    except (OSError, ValueError, csv.Error):
        return False
    longest = max(map(len, drawn), default=0)
    # Any table of the kind has a category's values, so these are evidence only if the program has
    # loaded the whole sample, and holds about as many rows.
    is_loaded = sample_files.loaded.issuperset(files)
    measured = list(filter(_seldom_repeats, drawn))
    columns = (each for table in tables if len(table) <= longest for each in _columns(table))
    for held in _varying(columns)[:_MOST_COLUMNS]:
        if any(_is_all_of(held, each) for each in drawn):
            return True
        is_most = is_loaded and 2 * len(held) >= longest
        telling = drawn if is_most else measured if _seldom_repeats(held) else []
        if len(np.unique(held)) >= _FEWEST_ROWS and any(_is_part_of(held, x) for x in telling):
            return True
    return False
