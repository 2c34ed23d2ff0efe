"""Columns in which every row holds an array of one fixed shape."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.errors import DataError


def is_nested(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.BaseExtensionType) or bool(pa.types.is_nested(kind))


def _parse(text: str | None) -> Any:
    try:
        return None if text is None else np.array(json.loads(text), np.float32)
    except (ValueError, TypeError, RecursionError):
        return text


def holds_arrays(sample: pa.Array) -> bool:
    """Lists and tensors; or text such as [1.5, 2], if it always has the same shape."""
    if is_nested(sample.type):
        return True
    if not pa.types.is_string(sample.type):
        return False
    first = sample.drop_null()[:20].to_pylist()
    shapes = {getattr(_parse(text), "shape", ()) if text.startswith("[") else () for text in first}
    return len(shapes) == 1 and math.prod(shapes.pop()) > 2


def _declared_shape(values: pa.Array) -> tuple[int, ...] | None:
    shape = getattr(values.type, "shape", None)
    return tuple(shape) if shape else None


def first_shape(name: str, sample: pa.Array) -> tuple[int, ...]:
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


def flatten(
    name: str, values: pa.Array, shape: tuple[int, ...], place: Callable[[int], str]
) -> pa.Array:
    """Each row as a flat list of float32. A missing array is all NaN."""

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
    return pa.FixedSizeListArray.from_arrays(flat.ravel(), size)


def from_numpy(values: np.ndarray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values, from_pandas=True)
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(values))
