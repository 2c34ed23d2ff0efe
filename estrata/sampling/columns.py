"""The columns that strata are made from. Strata need not be exact, so an odd cell is only null."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns.arrow import is_nested
from estrata.columns.column import CODES
from estrata.columns.kinds import Column, infer_column
from estrata.data.files.reader import plain
from estrata.errors import DataError

_WIDEST_VECTOR = 32
_MOST_CATEGORIES = 500
_UNREADABLE = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


def _item(lists: pa.Array, place: int) -> pa.Array:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    items = lists.flatten()
    if place == 0 and (lengths == 1).all():
        return items
    return items.take(pa.array(np.cumsum(lengths) - lengths + place, mask=lengths <= place))


class Reading(NamedTuple):
    """A file's column, or one place in its lists, as a column of single values."""

    source: str
    place: int
    column: Column

    def values(self, found: Mapping[str, pa.Array], rows: int) -> pa.Array:
        if (values := found.get(self.source)) is not None:
            with contextlib.suppress(*_UNREADABLE):
                values = plain(_item(values, self.place) if is_nested(values.type) else values)
                try:
                    return plain(self.column.read(values, (), str))
                except DataError:
                    return plain(self.column.parse(self.column.text(values), ()))
        return pa.nulls(rows, self.column.arrow_type)


def readings_of(name: str, sample: pa.Array, missing: Sequence[str]) -> list[Reading]:
    """One for single values, several for a short vector, and none for an image or a ragged list."""
    try:
        if not is_nested(sample.type):
            places = {name: sample}
        else:
            lengths = set(pc.unique(pc.list_value_length(sample)).to_pylist()) - {0, None}
            if len(lengths) != 1 or (width := lengths.pop()) > _WIDEST_VECTOR:
                return []
            places = {f"{name}[{i}]" if width > 1 else name: _item(sample, i) for i in range(width)}
        if any(pa.types.is_nested(values.type) for values in places.values()):
            return []
        columns = [
            infer_column(each, plain(values), None, missing) for each, values in places.items()
        ]
    except _UNREADABLE:
        return []
    return [Reading(name, place, column) for place, column in enumerate(columns)]


def is_worth_learning(reading: Reading, found: Mapping[str, pa.Array]) -> bool:
    """Ids and free text would cost much and tell little."""
    if reading.column.form != CODES:
        return True
    values = reading.values(found, len(found[reading.source]))
    return len(pc.unique(values)) <= max(_MOST_CATEGORIES, len(values) // 2)


def sources(readings: Iterable[Reading]) -> list[str]:
    return list(dict.fromkeys(reading.source for reading in readings))


def read(
    readings: Sequence[Reading], found: Mapping[str, pa.Array], rows: int
) -> dict[str, pa.Array]:
    return {reading.column.name: reading.values(found, rows) for reading in readings}
