"""Converts rows to a signature's inputs: named tensors or `tf.Example`s. Text is unchanged."""

import contextlib
import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.arrow import (
    Shape,
    cast_to_text,
    columns_for,
    decode_values,
    is_text,
    match_names,
    numpy_type,
    row_shape,
    unchunk,
)
from estrata.data.files.formats import RECORD
from estrata.errors import DataError
from estrata.prediction.examples import Features, serialized
from estrata.prediction.predictor import RowError
from estrata.types import Rows


class Values(NamedTuple):
    """All rows' values, concatenated. A missing cell has no values, and the shape (0,)."""

    flat: np.ndarray
    starts: np.ndarray
    shapes: list[Shape]

    def slice_rows(self, start: int, end: int) -> np.ndarray:
        return self.flat[self.starts[start] : self.starts[end]]


class InputSpec(NamedTuple):
    """The type that a model expects of one column: a named input, or a `tf.Example` feature."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None  # The shape per row. None allows any shape.
    fills_missing: bool  # Whether a missing cell becomes NaN or "". Integers cannot.

    def error(self, row: int, problem: str) -> RowError:
        return RowError(row, f"column {self.name!r} {problem}")


def _parse_json_list(cell: Any, spec: InputSpec) -> Any:
    """Parses a cell that holds a JSON list. `[1]` stays text if the input takes one string."""
    if not isinstance(cell, str) or not cell.lstrip().startswith("["):
        return cell
    try:
        parsed = json.loads(cell)
    except (ValueError, RecursionError):
        return cell
    takes_one = spec.shape is None or set(spec.shape) <= {1}
    if spec.dtype.kind == "O" and takes_one and not all(isinstance(v, str | list) for v in parsed):
        return cell
    return parsed


def _as_leaf(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int | float) else value


def _flattened(column: pa.Array, spec: InputSpec) -> tuple[pa.Array, list[Shape]]:
    """Returns the innermost values and each row's shape, with (0,) for a missing cell."""
    is_nested = pa.types.is_nested(column.type)
    may_hold_lists = is_text(column.type) and (spec.shape != () or spec.dtype.kind != "O")
    if not is_nested and not (may_hold_lists and pc.match_substring(column, "[").true_count):
        return column.drop_null(), [() if v else (0,) for v in column.is_valid().to_pylist()]
    leaves: list[Any] = []
    shapes = []
    for row, cell in enumerate(column.to_pylist()):
        cell = cell if is_nested else _parse_json_list(cell, spec)
        array = np.array([] if cell is None else cell, object)
        values = array.ravel().tolist()
        if any(isinstance(value, list | dict) for value in values):
            raise spec.error(row, "holds uneven lists or an object.")
        leaves += values if is_nested else map(_as_leaf, values)
        shapes.append(array.shape)
    leaf_type = column.type
    while pa.types.is_nested(leaf_type) and hasattr(leaf_type, "value_type"):
        leaf_type = leaf_type.value_type
    return decode_values(pa.array(leaves, leaf_type)), shapes


def _numbers(leaves: pa.Array, spec: InputSpec) -> pa.Array:
    wanted = pa.from_numpy_dtype(np.float32 if spec.dtype == np.float16 else spec.dtype)
    is_float = spec.dtype.kind == "f"
    if not is_text(leaves.type):
        if pa.types.is_temporal(leaves.type):
            raise ValueError("A time is not a number.")
        return leaves.cast(wanted, safe=not is_float)
    text = pc.utf8_trim_whitespace(leaves.cast(pa.string()))
    text = pc.replace_substring_regex(text, r"(?i)^true$", "1")
    text = pc.replace_substring_regex(text, r"(?i)^false$", "0")
    if not is_float:  # pandas writes 17 as 17.0 if another cell is empty.
        integers = pc.replace_substring_regex(text, r"^\+?(-?\d+)(\.0)?$", r"\1")
        with contextlib.suppress(pa.ArrowInvalid):
            return integers.cast(wanted)  # Parsing as float64 first would round a long id.
    numbers = cells.parse_numbers(text, None)
    if numbers.null_count > text.null_count:
        raise ValueError("Not a number.")
    return numbers.cast(wanted, safe=not is_float)


def _converted(leaves: pa.Array, spec: InputSpec) -> np.ndarray:
    if spec.dtype.kind == "O":
        is_bytes = pa.types.is_binary(leaves.type) or pa.types.is_large_binary(leaves.type)
        as_bytes = (leaves if is_bytes else cast_to_text(leaves)).cast(pa.large_binary())
        return np.asarray(as_bytes.fill_null(b"").to_numpy(zero_copy_only=False))
    numbers = _numbers(leaves, spec)
    if numbers.null_count and spec.dtype.kind != "f":
        raise ValueError("Only floats can be missing.")
    return np.asarray(numbers.to_numpy(zero_copy_only=False), spec.dtype)


def _first_unreadable(leaves: pa.Array, spec: InputSpec) -> int:
    """Finds the first value that cannot be converted, by bisection: Arrow does not name it."""
    low, high = 0, len(leaves)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _converted(leaves[low:middle], spec)
            low = middle
        except (ValueError, pa.ArrowException):
            high = middle
    return low


def _missing_as_null(column: pa.Array, spec: InputSpec) -> pa.Array:
    """Marks missing numbers as null. NaN is kept for a float input, and is missing to any other."""
    if is_text(column.type) and spec.dtype.kind != "O":
        return cells.as_text(column, cells.MISSING_VALUE)
    if pa.types.is_floating(column.type) and spec.dtype.kind != "f":
        return pc.if_else(pc.is_nan(column), None, column)
    return column


def as_examples(columns: Mapping[str, Values], rows: int) -> list[bytes]:
    return [
        serialized({name: values.slice_rows(row, row + 1) for name, values in columns.items()})
        for row in range(rows)
    ]


def column_values(column: pa.Array | pa.ChunkedArray, spec: InputSpec) -> Values:
    """Converts a column to the type of `spec`. Raises `RowError` for a cell that does not fit."""
    column = unchunk(column)
    column = column.storage if isinstance(column, pa.ExtensionArray) else decode_values(column)
    leaves, shapes = _flattened(_missing_as_null(column, spec), spec)
    starts = np.cumsum([0, *map(math.prod, shapes)])
    try:
        flat = _converted(leaves, spec) if len(leaves) else np.empty(0, spec.dtype)
    except (ValueError, pa.ArrowException):
        leaf = _first_unreadable(leaves, spec)
        row = int(np.searchsorted(starts, leaf, "right")) - 1
        cell = str(leaves[leaf].as_py())[:80]
        wanted = "text" if spec.dtype.kind == "O" else spec.dtype
        raise spec.error(row, f"holds {cell!r}, but the model takes {wanted}.") from None
    filler: Any = {"f": math.nan, "O": b""}.get(spec.dtype.kind)
    is_fixed = spec.shape is None or -1 not in spec.shape
    if spec.fills_missing and filler is not None and is_fixed and (0,) in shapes:
        shape = spec.shape or ()
        gaps = starts[:-1][np.diff(starts) == 0]
        flat = np.insert(flat, np.repeat(gaps, math.prod(shape)), filler)
        shapes = [actual if math.prod(actual) else shape for actual in shapes]
        starts = np.cumsum([0, *map(math.prod, shapes)])
    return Values(flat, starts, shapes)


def _shape_to_feed(shape: Shape, wanted: Shape | None) -> Shape | None:
    """Returns the shape to feed, or None if the cell does not fit. A flat list is reshaped."""
    if wanted is None:
        return () if shape == (1,) else shape
    if len(shape) == len(wanted) and all(w in (-1, n) for n, w in zip(shape, wanted, strict=True)):
        return shape
    if len(shape) > 1:
        return None
    try:
        return np.empty(math.prod(shape), bool).reshape(wanted).shape
    except ValueError:
        return None


def _fitted_values(column: pa.Array, spec: InputSpec, is_required: bool = True) -> Values:
    """Converts a column, and gives each row the shape in which it is fed."""
    values, fed = column_values(column, spec), {}
    for actual in dict.fromkeys(values.shapes):
        is_missing = not math.prod(actual)
        shape = actual if is_missing and not is_required else _shape_to_feed(actual, spec.shape)
        if shape is None:
            row = values.shapes.index(actual)
            if is_missing:
                raise spec.error(row, "has no value, and the model needs one.")
            raise spec.error(row, f"has the shape {actual}, but the model takes {spec.shape}.")
        fed[actual] = shape
    return values._replace(shapes=[fed[actual] for actual in values.shapes])


def _examples_from_columns(rows: Rows, features: Features) -> list[bytes]:
    """Serializes each row as a `tf.Example`. A feature with no column is missing in every row."""
    present, values = match_names(features, rows.schema.names), {}
    for name, feature in features.items():
        # Files store "" and a missing string alike, so give a required string feature "".
        fills_missing = feature.is_required and feature.dtype.kind == "O"
        spec = InputSpec(name, feature.dtype, feature.shape, fills_missing)
        column = rows.column(present[name]) if name in present else pa.nulls(rows.num_rows)
        values[name] = _fitted_values(column, spec, feature.is_required)
    return as_examples(values, rows.num_rows)


class SignatureInputs:
    """Maps a table's columns to a signature's inputs.

    Attributes:
        named: The inputs that take the column of the same name.
        record_inputs: The features of each input that takes serialized records. They are None if
            the graph does not list them.
    """

    def __init__(
        self, name: str, signature: Any, record_inputs: Mapping[str, Features | None]
    ) -> None:
        self.signature_name, self.record_inputs = name, record_inputs
        self._specs = {
            alias: InputSpec(alias, numpy_type(info), row_shape(info), fills_missing=True)
            for alias, info in sorted(signature.inputs.items())
        }
        self.named = {name: spec for name, spec in self._specs.items() if name not in record_inputs}

    def record_column(self, alias: str, names: Collection[str]) -> str | None:
        """Returns the column of serialized records for an input, or None if there is none."""
        if RECORD in names:
            return RECORD
        return alias if alias in names and alias not in (self.record_inputs[alias] or {}) else None

    def features(self, alias: str, source: str) -> Features:
        """Returns the features of an input's records. `source` names the table in errors."""
        if (features := self.record_inputs[alias]) is None:
            raise DataError(
                f"{self.signature_name} takes records, but its graph does not list their features "
                f"as parse_example does. Give it TFRecords in place of {source}."
            )
        return features

    def _records(self, rows: Rows, alias: str) -> Sequence[bytes]:
        if name := self.record_column(alias, rows.schema.names):
            return [record or b"" for record in rows.column(name).to_pylist()]
        return _examples_from_columns(rows, self.features(alias, "a table"))

    def feeds(self, rows: Rows) -> dict[str, Values]:
        """Returns each input's values. Raises `RowError` for a cell that does not fit."""
        feeds = {}
        for alias in self.record_inputs:
            shape = (1,) * len(self._specs[alias].shape or ())
            records = np.array(self._records(rows, alias), object)
            feeds[alias] = Values(records, np.arange(len(records) + 1), [shape] * len(records))
        for alias, column in columns_for(self.named, rows).items():
            feeds[alias] = _fitted_values(column, self.named[alias])
        return feeds
