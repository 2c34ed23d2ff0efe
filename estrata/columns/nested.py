"""The fields of nested objects and structs, as columns such as `user.age`."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa


def field_paths(values: Iterable[Any]) -> list[tuple[str, ...]]:
    """Returns the path of keys to each innermost field of the dicts among these values."""
    objects = [value for value in values if isinstance(value, dict) and value]
    keys = dict.fromkeys(itertools.chain(*objects))
    # Over 100 keys, with under 10% of them in the average object, is a map and not a struct.
    if len(keys) > 100 and len(keys) * len(objects) > 10 * sum(map(len, objects)):
        return []
    paths: list[tuple[str, ...]] = []
    for key in keys:
        inner = [each.get(key) for each in objects]
        below = field_paths(inner)
        if not below or any(not isinstance(v, dict | None) for v in inner):
            paths.append((key,))
        paths += [(key, *path) for path in below]
    return paths


def field_values(values: Sequence[Any], path: Sequence[str]) -> Sequence[Any]:
    for key in path:
        values = [value.get(key) if isinstance(value, dict) else None for value in values]
    return values


def _struct_fields(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if pa.types.is_struct(column.type):
        for field, values in zip(column.type, column.flatten(), strict=True):
            yield f"{name}.{field.name}", values
            yield from _struct_fields(f"{name}.{field.name}", values)


def add_field_columns(rows: pa.RecordBatch | pa.Table) -> pa.RecordBatch | pa.Table:
    """Adds a column for each field of each struct, named like `user.age`."""
    if not any(map(pa.types.is_struct, rows.schema.types)):
        return rows
    stored, columns = rows.schema.names, []
    for name, column in zip(stored, rows.columns, strict=True):
        columns.append((name, column))
        columns += [pair for pair in _struct_fields(name, column) if pair[0] not in stored]
    names, arrays = zip(*columns, strict=True)
    return type(rows).from_arrays(list(arrays), list(names))


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def objects_as_text(values: Sequence[Any]) -> Sequence[Any]:
    """Converts non-strings to JSON if there are dicts or strings, as the JSON reader does."""
    types = {type(value) for value in values if not _is_nan(value)}
    mixes_strings = str in types and not types <= {str, type(None)}
    if dict not in types and not mixes_strings:
        return values
    return [
        json.dumps(value, default=str)
        if isinstance(value, dict | list | int | float) and not _is_nan(value)
        else value
        for value in values
    ]
