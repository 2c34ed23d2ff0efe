"""Columns in which every row holds an array of one fixed shape."""

import collections
import contextlib
import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns.arrow import Shape, flatten_lists, is_nested
from estrata.columns.column import ARRAYS, Column, ExampleFeature, RowLocator, checked
from estrata.columns.parsing import CellFormat, without_sentinels
from estrata.columns.statistics import Channels, Statistics
from estrata.errors import DataError
from estrata.process.lazy import tf
from estrata.types import Tensor

_INSPECTED_ROWS = 1000
_SPACED = re.compile(r"[\d.]\s+[-\d]")  # As NumPy prints an array, which is not JSON.
_NUMERIC_TEXT = re.compile(r"(?:[\[\]\s,\d.eE+-]|null|NaN|Infinity)+")


def _numbers(cell: Any) -> NDArray[np.float32] | None:
    """Parses a list or JSON text as numbers. Returns None for ragged lists or words."""
    if isinstance(cell, str):
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    try:
        return np.array(cell, np.float32)
    except (ValueError, TypeError):
        return None


def _shape(cell: Any) -> Shape:
    return getattr(_numbers(cell), "shape", ())


def _describe(cell: Any) -> str:
    return "uneven lists or text" if _numbers(cell) is None else str(_shape(cell))


def _declared_shape(values: pa.Array) -> Shape:
    """Returns the shape of an Arrow tensor type, or () for any other type."""
    return tuple(getattr(values.type, "shape", None) or ())


def _first_shape(name: str, sample: pa.Array) -> Shape:
    if declared := _declared_shape(sample):
        return declared
    for cell in sample.drop_null()[:1].to_pylist():
        if (shape := _shape(cell)) and all(shape):
            return shape
    raise DataError(
        f"Column {name!r} does not hold arrays of numbers with one shape. List it in data.ignore."
    )


def _as_steps(cell: Any) -> NDArray[np.float32] | None:
    """Returns a cell as [steps, ...]. Each number of a flat list, or a scalar, is one step."""
    steps = _numbers(cell)
    return steps if steps is None or steps.ndim > 1 else steps.reshape(-1, 1)


def _padded_shape(sample: pa.Array) -> Shape | None:
    """Returns the shape to pad sequences to, or None if too few rows differ in length."""
    if _declared_shape(sample) or isinstance(sample, pa.ExtensionArray):
        return None

    def shapes(values: pa.Array) -> list[Shape]:
        sequences = map(_as_steps, values.to_pylist())
        return [steps.shape for steps in sequences if steps is not None and steps.size]

    sample = sample.drop_null()
    inspected = shapes(sample[:: 1 + len(sample) // _INSPECTED_ROWS])
    counts = collections.Counter(inspected)
    odd_rows = len(inspected) - max(counts.values(), default=0)
    if odd_rows <= max(1, 0.02 * len(inspected)) or len({shape[1:] for shape in counts}) > 1:
        return None
    longest = max(shape[0] for shape in shapes(sample))
    # A power of two leaves room for longer rows than the first ones.
    return (1 << (longest - 1).bit_length(), *inspected[0][1:])


def _padded(name: str, values: pa.Array, shape: Shape, locate: RowLocator) -> pa.Array:
    """Returns all the rows' values as float32, with NaN for the steps that a row lacks."""
    padded = np.full((len(values), *shape), np.nan, np.float32)
    for row, cell in enumerate(values.to_pylist()):
        steps = _as_steps(cell)
        if cell is None or (steps is not None and not steps.size):
            continue
        if steps is not None and steps.shape[1:] == (1,) and not steps.size % math.prod(shape[1:]):
            steps = steps.reshape(-1, *shape[1:])
        if steps is None or steps.shape[1:] != shape[1:]:
            raise DataError(
                f"{locate(row)}: column {name!r}: expected steps of shape {shape[1:]}, found "
                f"{_describe(cell)}."
            )
        if len(steps) > shape[0]:
            raise DataError(
                f"{locate(row)}: column {name!r} has {len(steps)} steps, and the model takes up to "
                f"{shape[0]}. Shorten it, or train with a longer shape in data.shapes, such as "
                f"{[len(steps), *shape[1:]]}."
            )
        padded[row, : len(steps)] = steps
    return pa.array(padded.ravel())


def _even_values(values: pa.Array, shape: Shape) -> pa.Array | None:
    """Returns the innermost numbers if every row has `shape`, whether nested or flat."""
    values, sizes = flatten_lists(values)
    checks = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    is_numeric = any(check(values.type) for check in checks)
    return values if is_numeric and sizes in (shape, (math.prod(shape),)) else None


def _flatten(name: str, values: pa.Array, shape: Shape, locate: RowLocator) -> pa.Array:
    """Returns all the rows' values as float32. A missing array is all NaN."""

    def wrong(row: int, found: object) -> DataError:
        return DataError(f"{locate(row)}: column {name!r}: expected shape {shape}, found {found}.")

    size, declared = math.prod(shape), _declared_shape(values)
    if declared and declared != shape:
        raise wrong(0, declared)
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    flat = np.full((len(values), size), np.nan, np.float32)
    if is_nested(values.type) and (inner := _even_values(values.drop_null(), shape)) is not None:
        numbers = inner.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
        flat[np.asarray(values.is_valid())] = numbers.reshape(-1, size)
    else:
        for row, cell in enumerate(values.to_pylist()):
            if cell is None:
                continue
            if (array := _numbers(cell)) is None or array.shape not in (shape, (size,)):
                raise wrong(row, _describe(cell))
            flat[row] = array.ravel()
    return pa.array(flat.ravel())


def from_numpy(values: np.ndarray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values, from_pandas=True)
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(values))


class Array(Column):
    kind: str = "array"
    is_padded: bool = False  # Rows may have fewer steps than the first axis.

    form = ARRAYS
    served_as = np.dtype(np.float32)

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.list_(pa.float32(), self.size)

    @classmethod
    def matches(cls, sample: pa.Array, missing: Sequence[str], date_format: str | None) -> bool:
        """Matches lists, tensors and text such as [1.5, 2, 3], but not ranges or lists of ids."""
        if not pa.types.is_string(sample.type):
            return is_nested(sample.type)
        filled = sample.drop_null()
        first = filled[:20].to_pylist()
        shapes = {_shape(text) if text[:1] == "[" else () for text in first}
        if len(shapes) == 1 and math.prod(shapes.pop()) > 2:
            return True
        filled = filled[:_INSPECTED_ROWS]
        listed = filled.filter(pc.starts_with(filled, "["))
        if 10 * len(listed) <= len(filled) or not pc.match_substring(listed, ".").true_count:
            return False
        if not all(map(_NUMERIC_TEXT.fullmatch, filled.to_pylist())):
            return False
        texts = pc.unique(listed).to_pylist()
        are_ranges = all(text.count(",") == 1 for text in texts) and 2 * len(texts) <= len(listed)
        return not are_ranges and not any(_SPACED.search(text) for text in texts)

    def infer_settings(self, sample: pa.Array) -> Column:
        """Infers the shape, unless the job gave one."""
        padded = _padded_shape(sample)
        shape = self.shape or padded or _first_shape(self.name, sample)
        if padded and len(shape) == 1:
            shape = (*shape, 1)
        return self.model_copy(update={"shape": shape, "is_padded": bool(padded)})

    def keep_kind_of(self, earlier: Column) -> Column:
        """Keeps an earlier run's padded length, whatever the new rows' lengths are."""
        is_padded = isinstance(earlier, Array) and earlier.is_padded
        return earlier if is_padded else super().keep_kind_of(earlier)

    def read(self, values: pa.Array, formats: Sequence[str], locate_row: RowLocator) -> pa.Array:
        flat = (_padded if self.is_padded else _flatten)(self.name, values, self.shape, locate_row)
        known = without_sentinels(flat, CellFormat(False, None, self.missing))
        return pa.FixedSizeListArray.from_arrays(known.fill_null(math.nan), self.size)

    def fit(self, values: pa.ChunkedArray, statistics: Statistics, same_kind_count: int) -> None:
        steps = self.encode(values.combine_chunks(), statistics).reshape(-1, self.shape[-1])
        known = np.ma.masked_invalid(steps.astype(np.float64))
        scale = known.std(0).filled(0)
        statistics.arrays[self.name] = Channels(
            mean=tuple(known.mean(0).filled(0)), scale=tuple(np.where(scale > 0, scale, 1))
        )

    def encode(self, values: pa.Array, statistics: Statistics) -> NDArray[np.float32]:
        """Moves missing steps to the front, so that an LSTM ends on the last real step."""
        flat = values.flatten().to_numpy(zero_copy_only=False).reshape(-1, self.size)
        if not self.is_padded:
            return flat
        steps = flat.reshape(-1, self.shape[0], self.size // self.shape[0])
        order = np.argsort(~np.isnan(steps).all(2), kind="stable")
        return np.take_along_axis(steps, order[..., None], 1).reshape(-1, self.size)

    def encode_in_graph(self, raw: Tensor, statistics: Statistics) -> Tensor:
        # A server ignores the signature's shape, so check it. The placeholder hides the static
        # shape, or the graph optimiser would remove the check.
        actual_shape = tf.shape(tf.compat.v1.placeholder_with_default(raw, None))[1:]
        as_text = tf.strings.reduce_join(tf.strings.as_string(actual_shape), separator=", ")
        expected = ", ".join(map(str, self.shape))
        message = f"Column {self.name}: expected shape ({expected}), found (" + as_text + ")."
        raw = checked(raw, tf.equal(as_text, expected), message)
        flat = tf.reshape(raw, [-1, self.size])
        flat = without_sentinels(flat, CellFormat(False, None, self.missing))
        if not self.is_padded:
            return flat
        length = self.shape[0]
        steps = tf.reshape(flat, [-1, length, self.size // length])
        is_real = tf.cast(~tf.reduce_all(tf.math.is_nan(steps), 2), tf.int32)
        order = tf.math.top_k(-(is_real * length + tf.range(length)), length).indices
        return tf.reshape(tf.gather(steps, order, batch_dims=1), [-1, self.size])

    def from_example(self, feature: ExampleFeature) -> Tensor:
        if self.is_padded:
            varying = tf.io.FixedLenSequenceFeature([], tf.float32, True, math.nan)
            flat = tf.io.parse_example(feature.records, {self.name: varying})[self.name]
            room = self.size - tf.shape(flat)[1]
            message = f"The feature {self.name} takes up to {self.size} numbers."
            padding = [[0, 0], [0, checked(room, room >= 0, message)]]
            return tf.reshape(tf.pad(flat, padding, constant_values=math.nan), [-1, *self.shape])
        spec = tf.io.FixedLenFeature(self.shape, tf.float32, tf.fill(self.shape, math.nan))
        return tf.io.parse_example(feature.records, {self.name: spec})[self.name]
