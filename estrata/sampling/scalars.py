"""The columns that `estrata sample` makes strata from, each with one value per row.

Strata need not be exact, so a cell that cannot be read becomes null and raises no error.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.arrow import is_nested, match_names
from estrata.columns.column import CODES, NUMBERS
from estrata.columns.kinds import Column, infer_column
from estrata.data.files.formats import CopyableFormat, Split
from estrata.data.files.reader import nan_as_null
from estrata.errors import DataError, suggest

_FIRST_ROWS = 5000
_MAX_FEATURES = 200
_MAX_VECTOR_LENGTH = 32
_MAX_CATEGORIES = 500
_UNREADABLE = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


def _item(lists: pa.Array, position: int) -> pa.Array:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    items = lists.flatten()
    if position == 0 and (lengths == 1).all():
        return items
    return items.take(pa.array(np.cumsum(lengths) - lengths + position, mask=lengths <= position))


class Scalar(NamedTuple):
    """A file's column of single values, or one position in its vectors."""

    source: str
    position: int
    column: Column

    def values(self, arrays: Mapping[str, pa.Array], rows: int) -> pa.Array:
        if (values := arrays.get(self.source)) is not None:
            with contextlib.suppress(*_UNREADABLE):
                values = _item(values, self.position) if is_nested(values.type) else values
                values = nan_as_null(values)
                try:
                    return nan_as_null(self.column.read(values, (), str))
                except DataError:
                    return nan_as_null(self.column.parse(self.column.text(values), ()))
        return pa.nulls(rows, self.column.arrow_type)


def _scalars(name: str, sample: pa.Array, missing: Sequence[str]) -> list[Scalar]:
    """Returns one `Scalar` for a plain column, one per position of a short vector, or none."""
    try:
        if not is_nested(sample.type):
            arrays = {name: sample}
        else:
            lengths = set(pc.unique(pc.list_value_length(sample)).to_pylist()) - {0, None}
            if len(lengths) != 1 or (width := lengths.pop()) > _MAX_VECTOR_LENGTH:
                return []
            arrays = {f"{name}[{i}]" if width > 1 else name: _item(sample, i) for i in range(width)}
        if any(pa.types.is_nested(values.type) for values in arrays.values()):
            return []
        columns = [infer_column(each, nan_as_null(arrays[each]), None, missing) for each in arrays]
    except _UNREADABLE:
        return []
    return [Scalar(name, position, column) for position, column in enumerate(columns)]


def _is_useful(scalar: Scalar, arrays: Mapping[str, pa.Array]) -> bool:
    """False for ids and free text, which would slow the pilot and tell it little."""
    if scalar.column.form != CODES:
        return True
    values = scalar.values(arrays, len(arrays[scalar.source]))
    return len(pc.unique(values)) <= max(_MAX_CATEGORIES, len(values) // 2)


def stored_name(file: CopyableFormat, name: str) -> str:
    if not file.stored_names:
        raise DataError(f"{file.path} holds no tf.Example features, so it has no {name!r}.")
    if not (matched := match_names([name], file.stored_names)):
        raise DataError(
            f"{file.path} has no column {name!r}. {suggest(name, file.stored_names, 'columns')}"
        )
    return matched[name]


def choose_scalars(
    file: CopyableFormat, labels: Sequence[str], by: Sequence[str]
) -> tuple[list[Scalar], list[Scalar], list[Scalar]]:
    """Returns the labels, the `by` columns, and the pilots' features."""
    labels, by = (list(dict.fromkeys(stored_name(file, n) for n in each)) for each in (labels, by))
    named = [*labels, *by]
    arrays = next(file.locate(Split(), file.stored_names if labels else named)).columns
    first = {name: values[:_FIRST_ROWS] for name, values in arrays.items()}
    scalars = {name: _scalars(name, first[name], file.options.missing) for name in first}
    for name in named:
        if len(scalars.get(name, [])) != 1:
            raise DataError(
                f"{file.path}: {name!r} does not hold one number or word per row, so it cannot "
                "make strata. Name another column."
            )
    for label in labels:
        column = scalars[label][0].column
        if column.form == NUMBERS and not column.is_amount:
            raise DataError(f"The label {label!r} is a time. To stratify by it, use --by.")
    others = scalars.keys() - labels if labels else ()
    features = [each for name in others for each in scalars[name] if _is_useful(each, first)]
    features.sort(key=lambda scalar: (scalar.position, scalar.source))
    return [scalars[n][0] for n in labels], [scalars[n][0] for n in by], features[:_MAX_FEATURES]


def group_values(file: CopyableFormat, arrays: Mapping[str, pa.Array], name: str) -> pa.Array:
    """Returns each row's group. Unlike a stratum, it must be exact, or a group would be split."""
    values = arrays.get(name)
    if values is not None and is_nested(values.type):
        is_single = (pc.max(pc.list_value_length(values)).as_py() or 0) <= 1
        values = _item(values, 0) if is_single else None
    if values is None:
        raise DataError(f"{file.path}: the group {name!r} does not hold one id in every row.")
    return cells.as_text(values, file.options.missing) if file.pads_cells else values


def source_names(scalars: Iterable[Scalar]) -> list[str]:
    return list(dict.fromkeys(scalar.source for scalar in scalars))
