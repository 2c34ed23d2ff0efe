"""Converts a column to the type and shape that a model takes. Text is unchanged."""

import contextlib
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.arrow import Shape, cast_to_text, decode_values, is_text, unchunk
from estrata.prediction.predictor import RowError

_UNEVEN = "holds uneven lists or an object."


class Values(NamedTuple):
    """All rows' values, concatenated. A missing cell has no values, and the shape (0,)."""

    flat: np.ndarray
    starts: np.ndarray  # Where each row begins in `flat`, and then the end.
    shapes: list[Shape]
    shape_ids: np.ndarray  # Each row's index in `shapes`.

    def stacked(self, rows: np.ndarray) -> np.ndarray:
        """Returns rows of one shape as an array. `rows` must ascend."""
        shape = self.shapes[self.shape_ids[rows[0]]]
        if rows[-1] - rows[0] < len(rows):  # Consecutive rows need no copy.
            flat = self.flat[self.starts[rows[0]] : self.starts[rows[-1] + 1]]
        else:
            flat = self.flat[self.starts[rows, None] + np.arange(math.prod(shape))]
        return flat.reshape(len(rows), *shape)


def _starts(shapes: Sequence[Shape], shape_ids: np.ndarray) -> np.ndarray:
    sizes = np.array([math.prod(shape) for shape in shapes], np.int64)
    return np.append(0, np.cumsum(sizes[shape_ids]))


def number_distinct(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Numbers the distinct rows of columns of whole numbers from 0, in order of appearance."""
    ids = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        if column.any():
            keys = pa.array(ids * (int(column.max()) + 1) + column)
            ids = keys.dictionary_encode().indices.to_numpy().astype(np.int64)
    return ids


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


def _flattened_text(column: pa.Array, spec: InputSpec) -> tuple[pa.Array, list[Shape], np.ndarray]:
    leaves: list[Any] = []
    shapes: dict[Shape, int] = {}
    shape_ids = np.empty(len(column), np.int64)
    for row, text in enumerate(column.to_pylist()):
        cell = _parse_json_list(text, spec)
        array = np.array([] if cell is None else cell, object)
        values = array.ravel().tolist()
        if any(isinstance(value, list | dict) for value in values):
            raise spec.error(row, _UNEVEN)
        leaves += map(_as_leaf, values)
        shape_ids[row] = shapes.setdefault(array.shape, len(shapes))
    return pa.array(leaves, column.type), list(shapes), shape_ids


def _flattened_lists(column: pa.Array, spec: InputSpec) -> tuple[pa.Array, list[Shape], np.ndarray]:
    rows, axes = np.arange(len(column)), []
    counts = np.ones(len(column), np.int64)  # How many of each row's lists are at this depth.
    while hasattr(column.type, "value_type") and pa.types.is_nested(column.type):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        owners, sizes = np.repeat(rows, counts), np.zeros(len(rows), np.int64)
        sizes[owners] = lengths
        if (is_uneven := sizes[owners] != lengths).any():
            raise spec.error(int(owners[is_uneven.argmax()]), _UNEVEN)
        axes.append(sizes)
        column, counts = column.flatten(), counts * sizes
    if pa.types.is_nested(column.type):
        if column.null_count < len(column):
            first = pc.index(column.is_valid(), True).as_py()
            raise spec.error(int(np.repeat(rows, counts)[first]), _UNEVEN)
        return _flattened(pa.nulls(len(rows)), spec)
    shape_ids = number_distinct(axes)
    firsts = np.searchsorted(np.maximum.accumulate(shape_ids), range(shape_ids.max(initial=-1) + 1))
    shapes = [tuple(int(sizes[row]) for sizes in axes) for row in firsts]
    shapes = [shape[: shape.index(0) + 1] if 0 in shape else shape for shape in shapes]
    return decode_values(column), shapes, shape_ids


def _flattened(column: pa.Array, spec: InputSpec) -> tuple[pa.Array, list[Shape], np.ndarray]:
    """Returns the innermost values, the rows' shapes, and each row's index in those shapes."""
    if pa.types.is_nested(column.type):
        return _flattened_lists(column, spec)
    may_hold_lists = is_text(column.type) and (spec.shape != () or spec.dtype.kind != "O")
    if may_hold_lists and pc.match_substring(column, "[").true_count:
        return _flattened_text(column, spec)
    if not column.null_count:
        return column, [()], np.zeros(len(column), np.int64)
    return column.drop_null(), [(), (0,)], np.asarray(column.is_null()).astype(np.int64)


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


def column_values(column: pa.Array | pa.ChunkedArray, spec: InputSpec) -> Values:
    """Converts a column to the type of `spec`. Raises `RowError` for a cell that does not fit."""
    column = unchunk(column)
    column = column.storage if isinstance(column, pa.ExtensionArray) else decode_values(column)
    leaves, shapes, shape_ids = _flattened(_missing_as_null(column, spec), spec)
    starts = _starts(shapes, shape_ids)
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
        starts = _starts(shapes, shape_ids)
    return Values(flat, starts, shapes, shape_ids)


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


def fitted_values(column: pa.Array, spec: InputSpec, is_required: bool = True) -> Values:
    """Converts a column, and gives each row the shape in which it is fed."""
    values = column_values(column, spec)
    fed: dict[Shape, int] = {}
    shape_ids = np.zeros(len(values.shapes), np.int64)
    for shape_id in pc.unique(pa.array(values.shape_ids)).to_pylist():
        actual = values.shapes[shape_id]
        is_missing = not math.prod(actual)
        shape = actual if is_missing and not is_required else _shape_to_feed(actual, spec.shape)
        if shape is None:
            row = int((values.shape_ids == shape_id).argmax())
            if is_missing:
                raise spec.error(row, "has no value, and the model needs one.")
            raise spec.error(row, f"has the shape {actual}, but the model takes {spec.shape}.")
        shape_ids[shape_id] = fed.setdefault(shape, len(fed))
    return values._replace(shapes=list(fed), shape_ids=shape_ids[values.shape_ids])
