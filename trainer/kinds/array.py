"""Columns in which every row holds an array of one fixed shape."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from serving.spelling import Spelling, without_sentinels
from trainer.basics import Tensor, tf
from trainer.errors import DataError
from trainer.kinds import column, number
from trainer.kinds.statistics import Channels, Statistics


def is_nested(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.BaseExtensionType) or bool(pa.types.is_nested(kind))


def _parse(text: str | None) -> Any:
    try:
        return None if text is None else np.array(json.loads(text), np.float32)
    except (ValueError, TypeError, RecursionError):
        return text


def _declared_shape(values: pa.Array) -> tuple[int, ...] | None:
    shape = getattr(values.type, "shape", None)
    return tuple(shape) if shape else None


def _first_shape(name: str, sample: pa.Array) -> tuple[int, ...]:
    if declared := _declared_shape(sample):
        return declared
    for cell in sample.drop_null()[:1].to_pylist():
        try:
            shape = np.shape(_parse(cell) if isinstance(cell, str) else np.array(cell, np.float32))
        except (ValueError, TypeError):
            break
        if shape and all(shape):
            return shape
    raise DataError(
        f"Column {name!r} does not hold arrays of numbers with one shape. List it in data.ignore."
    )


def _describe(cell: Any) -> str:
    try:
        return str(np.array(cell, np.float32).shape)
    except (ValueError, TypeError):
        return "uneven lists or text"


def _even_values(values: pa.Array, shape: tuple[int, ...]) -> pa.Array | None:
    """The innermost values, if every row nests as `shape` does or is the same array made flat."""
    found = []
    while pa.types.is_nested(values.type):
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        found.append(lengths[0] if len(lengths) == 1 else None)
        values = values.flatten()
    is_numeric = (
        pa.types.is_floating(values.type)
        or pa.types.is_integer(values.type)
        or pa.types.is_boolean(values.type)
    )
    return values if is_numeric and tuple(found) in (shape, (math.prod(shape),)) else None


def _flatten(name: str, values: pa.Array, shape: tuple[int, ...], place: column.Place) -> pa.Array:
    """Every row's values as float32. A missing array is all NaN."""

    def wrong(row: int, found: object) -> DataError:
        return DataError(f"{place(row)}: column {name!r}: expected shape {shape}, found {found}.")

    size, declared = math.prod(shape), _declared_shape(values)
    if declared not in (None, shape):
        raise wrong(0, declared)
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    flat = np.full((len(values), size), np.nan, np.float32)
    if is_nested(values.type) and (inner := _even_values(values.drop_null(), shape)) is not None:
        numbers = inner.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
        flat[np.asarray(values.is_valid())] = numbers.reshape(-1, size)
    else:
        for row, cell in enumerate(values.to_pylist()):
            cell = _parse(cell) if isinstance(cell, str) else cell
            if cell is not None and _describe(cell) not in (str(shape), str((size,))):
                raise wrong(row, _describe(cell))
            flat[row] = np.array(cell, np.float32).ravel()
    return pa.array(flat.ravel())


def from_numpy(values: np.ndarray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values, from_pandas=True)
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(values))


class Array(column.Column):
    kind: str = "array"
    form = column.ARRAYS
    served_as = np.dtype(np.float32)

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.list_(pa.float32(), self.size)

    @classmethod
    def holds(cls, sample: pa.Array, missing: Sequence[str], date_format: str | None) -> bool:
        """Lists and tensors; or text such as [1.5, 2], if it always has the same shape."""
        if not pa.types.is_string(sample.type):
            return is_nested(sample.type)
        first = sample.drop_null()[:20].to_pylist()
        shapes = {getattr(_parse(text), "shape", ()) if text[:1] == "[" else () for text in first}
        return len(shapes) == 1 and math.prod(shapes.pop()) > 2

    def described(self, sample: pa.Array) -> column.Column:
        return self.model_copy(update={"shape": _first_shape(self.name, sample)})

    def read(self, values: pa.Array, spellings: Sequence[str], place: column.Place) -> pa.Array:
        flat = _flatten(self.name, values, self.shape, place)
        known = without_sentinels(flat, Spelling(False, None, self.missing))
        return pa.FixedSizeListArray.from_arrays(known.fill_null(math.nan), self.size)

    def fit(self, values: pa.ChunkedArray, statistics: Statistics, of_its_kind: int) -> None:
        steps = self.stored(values.combine_chunks(), statistics).reshape(-1, self.shape[-1])
        known = np.ma.masked_invalid(steps.astype(np.float64))
        scale = known.std(0).filled(0)
        statistics.arrays[self.name] = Channels(
            mean=tuple(known.mean(0).filled(0)), scale=tuple(np.where(scale > 0, scale, 1))
        )

    def stored(self, values: pa.Array, statistics: Statistics) -> NDArray[np.float32]:
        return values.flatten().to_numpy(zero_copy_only=False).reshape(-1, self.size)

    def served(self, raw: Tensor, statistics: Statistics) -> Tensor:
        # A server feeds any shape, whatever the signature says; a default hides it from optimisers.
        found = tf.shape(tf.compat.v1.placeholder_with_default(raw, None))[1:]
        as_text = tf.strings.reduce_join(tf.strings.as_string(found), separator=", ")
        expected = ", ".join(map(str, self.shape))
        message = f"Column {self.name}: expected shape ({expected}), found (" + as_text + ")."
        flat = tf.reshape(
            column.checked(raw, tf.equal(as_text, expected), message), [-1, self.size]
        )
        return number.without_sentinels(flat, Spelling(False, None, self.missing))

    def from_example(self, feature: column.Feature) -> Tensor:
        spec = tf.io.FixedLenFeature(self.shape, tf.float32, tf.fill(self.shape, math.nan))
        return tf.io.parse_example(feature.records, {self.name: spec})[self.name]
