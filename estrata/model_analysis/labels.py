"""Reads a label's column as numbers or class names, whatever type its file gives it."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.arrow import cast_to_text, decode_values, is_list, is_text, unchunk
from estrata.data.files.reader import nan_as_null
from estrata.errors import DataError
from estrata.formatting import first_few
from estrata.prediction.predictor import RowError
from estrata.prediction.values import InputSpec, column_values
from estrata.types import Floats, Rows

NUMBERED_PAIR = ("0", "1")


def plain_values(rows: Rows, name: str) -> pa.Array:
    """Returns a column with no dictionary, and with bytes as text."""
    values = decode_values(unchunk(rows.column(name)))
    if not (pa.types.is_binary(values.type) or pa.types.is_large_binary(values.type)):
        return values
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:
        raise DataError(f"The column {name!r} holds bytes that are not text.") from None


def as_numbers(values: pa.Array, name: str) -> pa.Array:
    """Returns float64 values, null where one is missing. Raises `RowError` for any other cell."""
    if not is_text(values.type):
        if pa.types.is_nested(values.type) or pa.types.is_temporal(values.type):
            raise DataError(f"The column {name!r} holds {values.type}, not numbers.")
        return nan_as_null(values.cast(pa.float64(), safe=False))
    text = cells.as_text(values, cells.MISSING_VALUE)
    numbers = cells.parse_numbers(text, None)
    if numbers.null_count > text.null_count:
        row = pc.index(pc.and_(text.is_valid(), numbers.is_null()), True).as_py()
        raise RowError(row, f"column {name!r} holds {text[row].as_py()[:80]!r}, not a number.")
    return numbers


def _holds_vectors(values: pa.Array) -> bool:
    if is_text(values.type):
        return bool(pc.match_substring_regex(values[:100], r"^\s*\[\s*-?\d").true_count)
    return is_list(values.type) or isinstance(values, pa.ExtensionArray)


def _vectors(values: pa.Array, name: str) -> Floats:
    """Returns [rows, size] numbers, with NaN in a row that has no value."""
    read = column_values(values, InputSpec(name, np.dtype(np.float64), (-1,), False))
    sizes = np.diff(read.starts)
    size = sizes.max(initial=1)
    for row in np.flatnonzero((sizes > 0) & (sizes < size))[:1]:
        raise RowError(
            row, f"the label {name!r} has {sizes[row]} values here, and {size} elsewhere."
        )
    vectors = np.full((len(values), size), np.nan)
    vectors[sizes > 0] = read.flat.reshape(-1, size)
    return vectors


def _class_name(text: str, classes: Sequence[str]) -> str | None:
    """Returns the class that a cell spells. Of the classes 0 and 1, 1.0 and yes are 1."""
    if text in classes:
        return text
    cell, names = pa.array([text]), pa.array(classes)
    is_numbered_pair = tuple(classes) == NUMBERED_PAIR
    if is_numbered_pair and cells.parse_numbers(cell, None)[0].as_py() == -1:
        return classes[0]
    parsers = [lambda each: cells.parse_numbers(each, None)]
    for parse in parsers + [cells.parse_booleans] * (len(classes) == 2):
        if (value := parse(cell)[0]).is_valid and (index := parse(names).index(value).as_py()) >= 0:
            return classes[index]
    return None


@dataclasses.dataclass(frozen=True)
class Label:
    """A label's column, or one `position` in a column of vectors.

    Attributes:
        value_map: Replaces values, by their text, before anything else reads them.
        is_one_hot: Whether the column holds vectors whose largest entry marks the class.
    """

    column: str
    value_map: Mapping[str, str] = dataclasses.field(default_factory=dict)
    position: int | None = None
    is_one_hot: bool = False

    @property
    def name(self) -> str:
        return self.column if self.position is None else f"{self.column}[{self.position}]"

    def vectors(self, rows: Rows) -> Floats | None:
        """Returns the column as [rows, size], or None if it has one value in each row."""
        values = plain_values(rows, self.column)
        return _vectors(values, self.column) if _holds_vectors(values) else None

    def values(self, rows: Rows) -> pa.Array:
        if (vectors := self.vectors(rows)) is None:
            values = nan_as_null(plain_values(rows, self.column))
        elif self.is_one_hot:
            values = pa.array(vectors.argmax(1), mask=np.isnan(vectors).any(1))
        elif vectors.shape[1] > 1 and self.position is None:
            raise DataError(f"The label {self.column!r} has several values in some rows only.")
        else:
            values = pa.array(
                vectors[:, min(self.position or 0, vectors.shape[1] - 1)], from_pandas=True
            )
        if not self.value_map:
            return values
        text = cells.as_text(values, ())
        mapped = pc.index_in(text, pa.array(list(self.value_map)))
        return pc.coalesce(pa.array(list(self.value_map.values())).take(mapped), text)

    def numbers(self, rows: Rows) -> pa.Array:
        """Returns the label as float64, null where it is missing."""
        numbers = as_numbers(self.values(rows), self.name)
        if (row := pc.index(pc.is_inf(numbers), True).as_py()) >= 0:
            raise RowError(row, f"the label {self.name!r} is infinite.")
        return numbers

    def class_names(self, rows: Rows, classes: Sequence[str]) -> pa.Array:
        """Returns the label as one of `classes`, null where it is missing."""
        if (values := self.values(rows)).null_count == len(values):
            return pa.nulls(len(values), pa.string())
        encoded = values.dictionary_encode()
        names: list[str | None] = []
        for index, text in enumerate(cast_to_text(encoded.dictionary).to_pylist()):
            names.append(_class_name(text.strip(), classes))
            if names[-1] is None and text.strip() not in cells.MISSING_VALUE:
                raise RowError(
                    pc.index(encoded.indices, index).as_py(),
                    f"the label {self.name!r} is {text[:80]!r}, but the model's classes are "
                    f"{first_few(list(map(repr, classes)))}. Map it to one with --label-map or, if "
                    "it is a quantity, add --task regression.",
                )
        return pa.array(names, pa.string()).take(encoded.indices)
