"""Helpers for Arrow columns, and their conversion to a signature's inputs."""

import collections
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns.nested import field_paths, field_values, objects_as_text
from estrata.errors import ServingError
from estrata.process.lazy import tf
from estrata.types import Rows

Shape = tuple[int, ...]
_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def match_names(wanted: Iterable[str], present: Iterable[str]) -> dict[str, str]:
    """Maps each wanted name to a present one, ignoring letter case if that is unambiguous."""
    wanted, present = dict.fromkeys(wanted), dict.fromkeys(present)
    unmatched: dict[str, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
    for side, (names, others) in enumerate([(wanted, present), (present, wanted)]):
        for name in names:
            if name not in others:
                unmatched[name.casefold()][side].append(name)
    exact = {name: name for name in wanted if name in present}
    return exact | {
        ours[0]: theirs[0] for ours, theirs in unmatched.values() if len(ours) == len(theirs) == 1
    }


def is_text(arrow_type: pa.DataType) -> bool:
    arrow_type = arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
    return bool(pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type))


def is_list(arrow_type: pa.DataType) -> bool:
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(check(arrow_type) for check in checks)


def is_nested(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.BaseExtensionType) or bool(pa.types.is_nested(arrow_type))


def unchunk(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def count_values(values: pa.ChunkedArray) -> pa.Table:
    """Returns the distinct `values` and their `counts`, commonest first."""
    counted = pa.Table.from_struct_array(pc.value_counts(values.drop_null()))
    return counted.sort_by([("counts", "descending"), ("values", "ascending")])


def flatten_lists(values: pa.Array) -> tuple[pa.Array, tuple[Any, ...]]:
    """Returns the innermost values and each level's length (or lengths, if rows differ)."""
    sizes = []
    while pa.types.is_nested(values.type):
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        sizes.append(lengths[0] if len(lengths) == 1 else lengths)
        values = values.flatten()
    return values, tuple(sizes)


def decode_values(column: pa.Array) -> pa.Array:
    """Expands a dictionary array, and converts a duration of any unit to seconds."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_duration(column.type):
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        return pc.divide(ticks, _TICKS_PER_SECOND[column.type.unit])
    return column


def cast_to_text(column: pa.Array) -> pa.Array:
    """Casts values to text. pandas holds integers with gaps as floats, so 17.0 becomes "17"."""
    if not pa.types.is_floating(column.type):
        return column if column.type == pa.string() else column.cast(pa.string())
    numbers = column.cast(pa.float64())
    # Arrow would spell 17031081500.0 as 1.70310815e+10.
    is_integer = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2.0**63))
    integers = pc.if_else(is_integer, numbers, None).cast(pa.int64()).cast(pa.string())
    return pc.coalesce(integers, pc.if_else(pc.is_nan(numbers), None, column.cast(pa.string())))


def _as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(column.type):  # As UTC, which is what Arrow stores.
        column = column.cast(pa.timestamp("us"), safe=False)
    if pa.types.is_binary(column.type):
        return column.fill_null(b"")
    return cast_to_text(column).fill_null("")


def as_input(
    name: str, column: pa.Array | pa.ChunkedArray, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> np.ndarray:
    """Converts a column to an array for a model, with NaN or "" for a missing value.

    `shape` is that of one row, with -1 for a size that the model leaves open.
    """
    column, rows = decode_values(unchunk(column)), len(column)
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    column, sizes = flatten_lists(column)
    # A flat list of the right length is the same array; nested lists must nest as it does.
    is_one_list = len(sizes) < 2 and all(isinstance(size, int) for size in sizes)
    flat = is_one_list and math.prod(sizes) == math.prod(shape)
    if rows and shape and -1 not in shape and not flat and sizes != shape:
        raise ServingError(f"Column {name!r}: expected shape {shape}, found {sizes}.")
    try:
        if dtype.kind == "O":
            values = _as_text(column).to_numpy(zero_copy_only=False)
        elif column.null_count and dtype.kind != "f":
            raise ServingError(
                f"Column {name!r} has missing values, which a {dtype} input cannot take."
            )
        else:
            typed = column.cast(pa.from_numpy_dtype(dtype), safe=dtype.kind != "f")
            values = typed.to_numpy(zero_copy_only=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise ServingError(f"Column {name!r} cannot be sent as {dtype}: {error}") from None
    if not rows:
        shape = tuple(max(size, 0) for size in shape)
    try:
        return values.reshape(rows, *shape)
    except ValueError:
        raise ServingError(f"Column {name!r}: expected shape {shape}, found {sizes}.") from None


def numpy_type(info: Any) -> np.dtype[Any]:
    """Returns the dtype of a `TensorInfo`."""
    return np.dtype(tf.as_dtype(info.dtype).as_numpy_dtype)


def declared_shape(info: Any) -> Shape | None:
    return None if info.tensor_shape.unknown_rank else tuple(d.size for d in info.tensor_shape.dim)


def row_shape(info: Any) -> Shape | None:
    return None if (shape := declared_shape(info)) is None else shape[1:]


def as_declared(name: str, column: pa.Array | pa.ChunkedArray, info: Any) -> np.ndarray:
    return as_input(name, column, numpy_type(info), row_shape(info) or ())


def columns_for(inputs: Collection[str], rows: Rows) -> dict[str, pa.Array | pa.ChunkedArray]:
    names = match_names(inputs, rows.schema.names)
    if absent := sorted(set(inputs) - set(names)):
        raise ServingError(
            f"The model needs the columns {absent}; the data has {rows.schema.names}."
        )
    return {name: rows.column(names[name]) for name in inputs}


def as_inputs(rows: Rows, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Builds a signature's inputs, given as `TensorInfo`, from the columns of the same names."""
    columns = columns_for(inputs, rows)
    return {name: as_declared(name, columns[name], info) for name, info in inputs.items()}


def _frame_cells(values: Any) -> Any:
    if values.dtype != object and not str(values.dtype).startswith("struct"):
        return values
    cells = values.to_numpy(object, na_value=None).tolist()
    if any(isinstance(cell, dict) for cell in cells):
        return objects_as_text(cells)
    # By itself, Arrow refuses cells that hold arrays of two or more axes.
    if any(getattr(cell, "ndim", 0) > 1 for cell in cells[:100]):
        return [cell if cell is None else np.asarray(cell).tolist() for cell in cells]
    return values


def from_frame(frame: Any, names: Collection[str] | None = None) -> pa.Table:
    """Converts a DataFrame to Arrow. The fields of dicts become columns such as `user.age`.

    With `names`, keeps only those columns. A named column of dicts becomes JSON text.
    """
    top_level = {str(key): frame[key] for key in frame}
    sources: dict[str, tuple[Any, tuple[str, ...]]] = {}
    for name, values in top_level.items():
        paths = field_paths(values) if values.dtype.kind in "OV" and values.dtype != "str" else []
        is_all_fields = paths and all(isinstance(cell, dict) for cell in values.dropna())
        if names is not None or not is_all_fields:
            sources[name] = (values, ())
        for path in paths:
            if (field := ".".join(map(str, (name, *path)))) not in top_level:
                sources[field] = (values, path)
    columns = {}
    for name in sources if names is None else match_names(names, sources).values():
        values, path = sources[name]
        cells = objects_as_text(field_values(values, path)) if path else _frame_cells(values)
        columns[name] = pa.array(cells, from_pandas=True)
    return pa.table(columns)
